//! Encodes variants in one way, so that their bytes are equal exactly when their values are.
//!
//! The dictionary holds just the names in use, sorted, and objects store their fields in that
//! order. A number takes the smallest encoding that holds it: `1`, `1.00` and the double `1e0`
//! are all the one-byte integer 1. A double counts as the shortest decimal that reads back as it.

use std::collections::BTreeSet;
use std::panic::catch_unwind;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BinaryArray, BinaryBuilder, StructArray};
use arrow::buffer::NullBuffer;
use arrow::error::ArrowError;
use itertools::Itertools;
use parquet_variant::{
    ObjectFieldBuilder, Variant, VariantBuilder, VariantBuilderExt, VariantDecimal4,
    VariantDecimal8, VariantDecimal16,
};

use crate::model::variant_fields;

const MAX_DEPTH: usize = 128;

struct Encoded {
    metadata: Vec<u8>,
    value: Vec<u8>,
}

/// The variants made of `metadata` and `values`. A malformed one is a `ParseError`.
pub(super) fn canonical_variants(
    metadata: &BinaryArray,
    values: &BinaryArray,
    nulls: Option<NullBuffer>,
) -> Result<StructArray, ArrowError> {
    let (mut new_metadata, mut new_values) = (BinaryBuilder::new(), BinaryBuilder::new());
    for (row, (metadata, value)) in metadata.iter().zip(values).enumerate() {
        // A required variant in a NULL struct has no bytes, and no NULL of its own.
        let is_absent =
            metadata.unwrap_or_default().is_empty() && value.unwrap_or_default().is_empty();
        if is_absent || nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            new_metadata.append_null();
            new_values.append_null();
            continue;
        }
        // The library's checked accessors recurse without a limit, and its others panic.
        let encoded = catch_unwind(|| match value {
            Some(value) => encode(&Variant::new(metadata.unwrap_or_default(), value), value.len()),
            None => encode(&Variant::Null, 1),
        });
        let encoded = encoded.map_err(|_| malformed())??;
        new_metadata.append_value(encoded.metadata);
        new_values.append_value(encoded.value);
    }
    let parts: Vec<ArrayRef> = vec![Arc::new(new_metadata.finish()), Arc::new(new_values.finish())];
    StructArray::try_new_with_length(variant_fields(), parts, nulls, values.len())
}

fn malformed() -> ArrowError {
    ArrowError::ParseError("a variant is malformed".to_owned())
}

fn encode(variant: &Variant, stored_bytes: usize) -> Result<Encoded, ArrowError> {
    let mut survey = Survey { names: BTreeSet::new(), bytes_left: stored_bytes };
    survey.visit(variant, 0)?;
    let mut builder = VariantBuilder::new().with_field_names(survey.names);
    append(&mut builder, variant)?;
    let (metadata, value) = builder.finish();
    Ok(Encoded { metadata, value })
}

/// Gathers a variant's field names, and checks that it is safe to walk.
struct Survey<'m> {
    names: BTreeSet<&'m str>,
    /// Values that overlap in the stored bytes could make a small variant a huge one.
    bytes_left: usize,
}

impl<'m> Survey<'m> {
    fn visit(&mut self, variant: &Variant<'m, '_>, depth: usize) -> Result<(), ArrowError> {
        if depth > MAX_DEPTH {
            return Err(ArrowError::SchemaError(format!(
                "a variant is nested over {MAX_DEPTH} deep, the limit"
            )));
        }
        let payload = variant.as_string().map(str::as_bytes).or(variant.as_u8_slice());
        let bytes = 1 + payload.map_or(0, <[u8]>::len);
        self.bytes_left = self.bytes_left.checked_sub(bytes).ok_or_else(malformed)?;
        match variant {
            Variant::Object(object) => object.iter().try_for_each(|(name, field)| {
                self.names.insert(name);
                self.visit(&field, depth + 1)
            }),
            Variant::List(list) => list.iter().try_for_each(|item| self.visit(&item, depth + 1)),
            _ => Ok(()),
        }
    }
}

fn append(builder: &mut impl VariantBuilderExt, variant: &Variant) -> Result<(), ArrowError> {
    match variant {
        Variant::Object(object) => {
            let mut fields = builder.try_new_object()?;
            for (name, field) in object.iter().sorted_by_key(|(name, _)| *name) {
                append(&mut ObjectFieldBuilder::new(name, &mut fields), &field)?;
            }
            fields.finish();
        }
        Variant::List(list) => {
            let mut items = builder.try_new_list()?;
            list.iter().try_for_each(|item| append(&mut items, &item))?;
            items.finish();
        }
        Variant::String(text) => builder.append_value(*text),
        Variant::Float(number) if number.is_nan() => builder.append_value(f32::NAN),
        Variant::Double(number) if number.is_nan() => builder.append_value(f64::NAN),
        other => builder.append_value(
            Number::of(other).and_then(Number::smallest).unwrap_or_else(|| other.clone()),
        ),
    }
    Ok(())
}

/// `digits` × 10^-`scale`.
struct Number {
    digits: i128,
    scale: u8,
}

impl Number {
    fn of(variant: &Variant) -> Option<Self> {
        let (digits, scale) = match *variant {
            Variant::Int8(integer) => (integer.into(), 0),
            Variant::Int16(integer) => (integer.into(), 0),
            Variant::Int32(integer) => (integer.into(), 0),
            Variant::Int64(integer) => (integer.into(), 0),
            Variant::Decimal4(decimal) => (decimal.integer().into(), decimal.scale()),
            Variant::Decimal8(decimal) => (decimal.integer().into(), decimal.scale()),
            Variant::Decimal16(decimal) => (decimal.integer(), decimal.scale()),
            Variant::Double(double) => {
                let text = double.to_string();
                let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
                (format!("{whole}{fraction}").parse().ok()?, fraction.len().try_into().ok()?)
            }
            _ => return None,
        };
        Some(Self { digits, scale })
    }

    /// `None` if it has more digits than a decimal holds.
    fn smallest<'m, 'v>(self) -> Option<Variant<'m, 'v>> {
        let Self { mut digits, mut scale } = self;
        while scale > 0 && digits % 10 == 0 {
            (digits, scale) = (digits / 10, scale - 1);
        }
        let integer = || {
            let narrow =
                digits.try_into().map(Variant::Int8).or(digits.try_into().map(Variant::Int16));
            narrow
                .or(digits.try_into().map(Variant::Int32))
                .or(digits.try_into().map(Variant::Int64))
                .ok()
        };
        integer()
            .filter(|_| scale == 0)
            .or_else(|| {
                VariantDecimal4::try_new(digits.try_into().ok()?, scale).ok().map(Variant::from)
            })
            .or_else(|| {
                VariantDecimal8::try_new(digits.try_into().ok()?, scale).ok().map(Variant::from)
            })
            .or_else(|| VariantDecimal16::try_new(digits, scale).ok().map(Variant::from))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn canonical(metadata: &[u8], value: &[u8]) -> Result<StructArray, ArrowError> {
        canonical_variants(&vec![metadata].into(), &vec![value].into(), None)
    }

    fn object(unused_name: &str, fields: &[(&str, Variant)]) -> StructArray {
        let mut builder = VariantBuilder::new().with_field_names([unused_name]);
        let mut object = builder.new_object();
        fields.iter().for_each(|(name, value)| object.insert(name, value.clone()));
        object.finish();
        let (metadata, value) = builder.finish();
        canonical(&metadata, &value).unwrap()
    }

    #[test]
    fn bytes_are_equal_exactly_when_values_are() {
        let decimal =
            |digits, scale| Variant::from(VariantDecimal16::try_new(digits, scale).unwrap());
        let classes = [
            vec![Variant::Int8(1), Variant::Int64(1), decimal(100, 2), Variant::Double(1.0)],
            vec![decimal(-15, 1), decimal(-1500, 3), Variant::Double(-1.5)],
            vec![Variant::Double(1e300)],
            vec![Variant::Double(1e-300)],
            vec![Variant::Int8(0), decimal(0, 5)],
            vec![Variant::from("1"), Variant::String("1")],
            vec![Variant::Null],
        ];
        let values = classes
            .iter()
            .enumerate()
            .flat_map(|(class, values)| values.iter().map(move |value| (class, value)));
        for ((class, value), (other_class, other)) in values.clone().cartesian_product(values) {
            let one = object("x", &[("a", value.clone()), ("b", Variant::BooleanTrue)]);
            let two = object("y", &[("b", Variant::BooleanTrue), ("a", other.clone())]);
            assert_eq!(one == two, class == other_class, "{value:?} and {other:?}");
        }
    }

    #[test]
    fn a_variant_without_bytes_is_absent() {
        assert!(canonical(&[], &[]).unwrap().column(0).is_null(0));
    }

    #[test]
    fn malformed_and_endless_variants_are_errors() {
        const NO_NAMES: [u8; 3] = [1, 0, 0];
        assert!(matches!(canonical(&NO_NAMES, &[2, 9]), Err(ArrowError::ParseError(_))));
        let in_a_list = |item: Vec<u8>, _| {
            [&[0b0111, 1, 0, 0][..], &(item.len() as u16).to_le_bytes(), &item].concat()
        };
        assert!(canonical(&NO_NAMES, &(0..MAX_DEPTH).fold(vec![0], in_a_list)).is_ok());
        assert!(matches!(
            canonical(&NO_NAMES, &(0..9_000).fold(vec![0], in_a_list)),
            Err(ArrowError::SchemaError(_))
        ));
    }
}
