//! Encodes variants in one way, so that their bytes are equal exactly when their values are.
//!
//! The dictionary holds just the names in use, sorted, and objects store their fields in that
//! order. Values are equal within the equivalence classes of Parquet's specification: an exact
//! number takes the smallest encoding that holds it, so `1` and `1.00` are the one-byte integer 1,
//! and a timestamp is in microseconds if it can be. A float or a double stays what it is.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BinaryBuilder, StructArray};
use arrow::error::ArrowError;
use parquet_variant::{
    ObjectFieldBuilder, Variant, VariantBuilder, VariantBuilderExt, VariantDecimal4,
    VariantDecimal8, VariantDecimal16, VariantMetadata,
};

use super::tree::{Tree, bytes_of, malformed, present};
use crate::model::variant_fields;

struct Encoded {
    metadata: Vec<u8>,
    value: Vec<u8>,
}

/// The variants that `stored` holds as `metadata`, `value` and, if they are shredded,
/// `typed_value`. A malformed one is a `ParseError`.
pub(crate) fn canonical_variants(stored: &StructArray) -> Result<StructArray, ArrowError> {
    let (mut new_metadata, mut new_values) = (BinaryBuilder::new(), BinaryBuilder::new());
    for row in 0..stored.len() {
        let metadata = bytes_of(stored, "metadata", row)?.unwrap_or_default();
        // A required variant in a NULL struct has no bytes, and no NULL of its own.
        if metadata.is_empty()
            && bytes_of(stored, "value", row)?.unwrap_or_default().is_empty()
            && present(stored, "typed_value", row).is_none()
        {
            new_metadata.append_null();
            new_values.append_null();
            continue;
        }
        // The library's checked accessors recurse without a limit, and its others panic.
        let encoded = catch_unwind(AssertUnwindSafe(|| {
            let tree = Tree::assemble(&VariantMetadata::new(metadata), stored, row, 0)?;
            encode(&tree.unwrap_or(Tree::NULL))
        }));
        let encoded = encoded.map_err(|_| malformed())??;
        new_metadata.append_value(encoded.metadata);
        new_values.append_value(encoded.value);
    }
    let parts: Vec<ArrayRef> = vec![Arc::new(new_metadata.finish()), Arc::new(new_values.finish())];
    StructArray::try_new(variant_fields(), parts, stored.nulls().cloned())
}

fn encode(tree: &Tree) -> Result<Encoded, ArrowError> {
    let mut names = BTreeSet::new();
    gather_names(tree, &mut names);
    let mut builder = VariantBuilder::new().with_field_names(names);
    append(&mut builder, tree)?;
    let (metadata, value) = builder.finish();
    Ok(Encoded { metadata, value })
}

fn gather_names<'a>(tree: &Tree<'a>, names: &mut BTreeSet<&'a str>) {
    match tree {
        Tree::Object(fields) => {
            for (name, field) in fields {
                names.insert(name);
                gather_names(field, names);
            }
        }
        Tree::List(items) => items.iter().for_each(|item| gather_names(item, names)),
        Tree::Primitive(_) => {}
    }
}

fn append(builder: &mut impl VariantBuilderExt, tree: &Tree) -> Result<(), ArrowError> {
    match tree {
        Tree::Object(fields) => {
            let mut object = builder.try_new_object()?;
            for (name, field) in fields {
                append(&mut ObjectFieldBuilder::new(name, &mut object), field)?;
            }
            object.finish();
        }
        Tree::List(items) => {
            let mut list = builder.try_new_list()?;
            items.iter().try_for_each(|item| append(&mut list, item))?;
            list.finish();
        }
        Tree::Primitive(variant) => builder.append_value(smallest(variant)),
    }
    Ok(())
}

fn smallest<'a>(primitive: &Variant<'a, 'a>) -> Variant<'a, 'a> {
    match *primitive {
        // The library's conversions choose short strings and microseconds.
        Variant::String(text) => text.into(),
        Variant::TimestampNanos(time) => time.into(),
        Variant::TimestampNtzNanos(time) => time.into(),
        Variant::Float(number) if number.is_nan() => f32::NAN.into(),
        Variant::Double(number) if number.is_nan() => f64::NAN.into(),
        _ => Number::of(primitive).and_then(Number::smallest).unwrap_or_else(|| primitive.clone()),
    }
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
    use arrow::array::BinaryArray;
    use chrono::DateTime;
    use itertools::Itertools;

    use super::*;
    use crate::model::MAX_VARIANT_DEPTH as MAX_DEPTH;

    fn canonical(metadata: &[u8], value: &[u8]) -> Result<StructArray, ArrowError> {
        let part = |bytes| Arc::new(BinaryArray::from_vec(vec![bytes])) as ArrayRef;
        let parts = vec![part(metadata), part(value)];
        canonical_variants(&StructArray::new(variant_fields(), parts, None))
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
        let time = DateTime::from_timestamp_nanos;
        let classes = [
            vec![Variant::Int8(1), Variant::Int64(1), decimal(100, 2)],
            vec![Variant::Double(1.0)],
            vec![Variant::Float(1.0)],
            vec![Variant::TimestampMicros(time(1000)), Variant::TimestampNanos(time(1000))],
            vec![Variant::TimestampNanos(time(1001))],
            vec![decimal(-15, 1), decimal(-1500, 3)],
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
