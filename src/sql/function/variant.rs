//! `variant_get`, `try_variant_get` and `variant_to_json`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};
use iceberg::spec::{NestedField, PrimitiveType, Type};
use parquet_variant::VariantPath;
use parquet_variant_compute::{GetOptions, variant_get};

use crate::format::canonical_variants;
use crate::model::{Error, arrow_field, is_variant, variant_to_json};

pub(crate) fn variant_functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    [Kind::Get, Kind::TryGet, Kind::ToJson].into_iter().map(|kind| {
        let signature = Signature::variadic_any(Volatility::Immutable);
        Arc::new(VariantFunction { kind, signature }.into())
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Get,
    /// Gives NULL for a value that is not of the type asked for.
    TryGet,
    ToJson,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct VariantFunction {
    kind: Kind,
    signature: Signature,
}

impl VariantFunction {
    fn misused(&self) -> Error {
        let (name, rest) = match self.kind {
            Kind::ToJson => (self.name(), ""),
            Kind::Get | Kind::TryGet => (self.name(), ", '$.path' [, 'type']"),
        };
        Error::invalid(format!("wrong arguments; call it as {name}(variant{rest})"))
    }

    fn text<'a>(&self, literal: Option<&'a ScalarValue>) -> Result<&'a str, Error> {
        literal.and_then(|literal| literal.try_as_str()?).ok_or_else(|| self.misused())
    }

    fn get(&self, variants: &ArrayRef, path: &str, to: &DataType) -> Result<ArrayRef> {
        let options = GetOptions::new_with_path(parse_path(path)?);
        let found = catch_unwind(AssertUnwindSafe(|| variant_get(variants, options)));
        let found = found.map_err(|_| Error::invalid("a variant is malformed"))??;
        if is_variant(to) {
            return Ok(Arc::new(canonical_variants(found.as_struct())?));
        }
        let json = variant_to_json(&found)?;
        let texts: StringArray = json.iter().map(|json| bare_text(json?)).collect();
        let options = CastOptions { safe: self.kind == Kind::TryGet, ..Default::default() };
        cast_with_options(&texts, to, &options).map_err(|error| {
            let problem =
                format!("`{path}` has another type ({error}); try_variant_get gives NULL");
            Error::invalid(problem).caused_by(error).into()
        })
    }
}

impl ScalarUDFImpl for VariantFunction {
    fn name(&self) -> &str {
        match self.kind {
            Kind::Get => "variant_get",
            Kind::TryGet => "try_variant_get",
            Kind::ToJson => "variant_to_json",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Err(Error::bug("a variant function's type depends on its arguments' values").into())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        if !args.arg_fields.first().is_some_and(|first| is_variant(first.data_type())) {
            return Err(self.misused().into());
        }
        let kind = match (self.kind, args.scalar_arguments) {
            (Kind::ToJson, [_]) => PrimitiveType::String.into(),
            (Kind::Get | Kind::TryGet, [_, path, name @ ..]) if name.len() <= 1 => {
                parse_path(self.text(*path)?)?;
                parse_type(name.first().map_or(Ok("variant"), |name| self.text(*name))?)?
            }
            _ => return Err(self.misused().into()),
        };
        Ok(Arc::new(arrow_field(&NestedField::optional(0, self.name(), kind))))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let array = match &args.args[..] {
            [variants] => Arc::new(variant_to_json(&variants.to_array(args.number_rows)?)?),
            [variants, ColumnarValue::Scalar(path), ..] => {
                let variants = variants.to_array(args.number_rows)?;
                self.get(&variants, self.text(Some(path))?, args.return_field.data_type())?
            }
            _ => return Err(self.misused().into()),
        };
        Ok(ColumnarValue::Array(array))
    }
}

/// A path such as `$.a[0]['b.c']`, whose `$.` may be left out.
fn parse_path(text: &str) -> Result<VariantPath<'_>, Error> {
    let steps = match text.strip_prefix('$') {
        Some(rest) if rest.is_empty() || rest.starts_with('[') => rest,
        _ => text.strip_prefix("$.").unwrap_or(text),
    };
    let invalid = || Error::invalid(format!("`{text}` is not a path like `$.a[0]['b.c']`"));
    // The library would take a wildcard, or the quotes round a name, for a name that is not there.
    let dotted = steps.split('[').next().unwrap_or_default();
    if dotted.split('.').any(|name| name == "*" || name.starts_with(['"', '\''])) {
        return Err(invalid());
    }
    VariantPath::try_from(steps).map_err(|error| invalid().caused_by(error))
}

/// A type by its name in Iceberg, or its usual one in SQL.
fn parse_type(text: &str) -> Result<Type, Error> {
    let name = text.trim().to_lowercase();
    let name = match name.as_str() {
        "bigint" => "long",
        "integer" => "int",
        "real" => "float",
        "text" | "varchar" => "string",
        other => other,
    };
    let has_text = |kind: &Type| match kind.as_primitive_type() {
        Some(PrimitiveType::Binary | PrimitiveType::Fixed(_) | PrimitiveType::Uuid) => false,
        Some(PrimitiveType::Decimal { precision, scale }) => {
            (1..=38).contains(precision) && scale <= precision
        }
        _ => true,
    };
    serde_json::from_value(name.into()).ok().filter(has_text).ok_or_else(|| {
        Error::invalid(format!(
            "a variant cannot be read as `{text}`; use string, boolean, int, bigint, float, double, \
             decimal(P, S), date, time, timestamp or timestamptz"
        ))
    })
}

/// A string's own text, or any other value's JSON. `None` for null.
fn bare_text(json: &str) -> Option<String> {
    match json {
        "null" => None,
        _ if json.starts_with('"') => serde_json::from_str(json).ok(),
        _ => Some(json.to_owned()),
    }
}
