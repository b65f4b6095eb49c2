//! Puts one variant together from its stored parts, by Parquet's rules for shredding.
//!
//! The library's `unshred_variant` would recurse without a limit into a damaged value.

use arrow::array::{Array, ArrayRef, AsArray, StructArray};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type,
    Int64Type, Time64MicrosecondType, TimeUnit, TimestampMicrosecondType, TimestampNanosecondType,
};
use arrow::error::ArrowError;
use chrono::{DateTime, NaiveDateTime};
use itertools::Itertools;
use parquet_variant::{Uuid, Variant, VariantDecimal16, VariantMetadata};

use crate::model::MAX_VARIANT_DEPTH;

pub(super) enum Tree<'a> {
    Primitive(Variant<'a, 'a>),
    /// Sorted by name.
    Object(Vec<(&'a str, Tree<'a>)>),
    List(Vec<Tree<'a>>),
}

pub(super) fn malformed() -> ArrowError {
    ArrowError::ParseError("a variant is malformed".to_owned())
}

/// The bytes at `row` of the binary field `name` of `group`, unless it is missing or NULL.
pub(super) fn bytes_of<'a>(
    group: &'a StructArray,
    name: &str,
    row: usize,
) -> Result<Option<&'a [u8]>, ArrowError> {
    let Some(part) = present(group, name, row) else { return Ok(None) };
    match part.data_type() {
        DataType::Binary => Ok(Some(part.as_binary::<i32>().value(row))),
        DataType::BinaryView => Ok(Some(part.as_binary_view().value(row))),
        other => Err(ArrowError::SchemaError(format!("a variant's `{name}` is {other}"))),
    }
}

pub(super) fn present<'a>(group: &'a StructArray, name: &str, row: usize) -> Option<&'a ArrayRef> {
    let part = group.column_by_name(name)?;
    (group.is_valid(row) && part.is_valid(row) && !part.data_type().is_null()).then_some(part)
}

impl<'a> Tree<'a> {
    pub const NULL: Self = Tree::Primitive(Variant::Null);

    /// What the `value` and `typed_value` of `group` hold at `row`. `None` if both are NULL.
    ///
    /// It panics on some malformed bytes, as the library does.
    pub fn assemble(
        metadata: &VariantMetadata<'a>,
        group: &'a StructArray,
        row: usize,
        depth: usize,
    ) -> Result<Option<Self>, ArrowError> {
        let encoded = bytes_of(group, "value", row)?.map(|bytes| {
            Self::expand(
                Variant::new_with_metadata(metadata.clone(), bytes),
                depth,
                &mut bytes.len(),
            )
        });
        let encoded = encoded.transpose()?;
        let Some(typed) = present(group, "typed_value", row) else { return Ok(encoded) };
        let inner = |group: &'a ArrayRef, row| {
            Self::assemble(metadata, group.as_struct_opt().ok_or_else(malformed)?, row, depth + 1)
        };
        let tree = match (typed.data_type(), encoded) {
            (DataType::Struct(names), rest) => {
                let mut fields = match rest {
                    None => Vec::new(),
                    Some(Tree::Object(fields)) => fields,
                    Some(_) => return Err(malformed()),
                };
                // A shredded field decides, even where it is missing.
                fields.retain(|(name, _)| names.find(name).is_none());
                let shredded = typed.as_struct();
                for (field, group) in shredded.fields().iter().zip(shredded.columns()) {
                    fields.extend(inner(group, row)?.map(|tree| (field.name().as_str(), tree)));
                }
                Self::object(fields)
            }
            (_, Some(_)) => return Err(malformed()),
            (DataType::List(_), None) => {
                let list = typed.as_list::<i32>();
                let items = list.value_offsets()[row]..list.value_offsets()[row + 1];
                let items = items.map(|item| inner(list.values(), item as usize));
                Tree::List(items.map_ok(|item| item.unwrap_or(Self::NULL)).try_collect()?)
            }
            (_, None) => Tree::Primitive(primitive(typed, row)?),
        };
        Ok(Some(tree))
    }

    /// Values that overlap in the stored bytes could make a small variant a huge one, so each is
    /// taken from `bytes_left`.
    fn expand(
        variant: Variant<'a, 'a>,
        depth: usize,
        bytes_left: &mut usize,
    ) -> Result<Self, ArrowError> {
        if depth > MAX_VARIANT_DEPTH {
            return Err(ArrowError::SchemaError(format!(
                "a variant is nested over {MAX_VARIANT_DEPTH} deep, the limit"
            )));
        }
        let payload = variant.as_string().map(str::as_bytes).or(variant.as_u8_slice());
        let bytes = 1 + payload.map_or(0, <[u8]>::len);
        *bytes_left = bytes_left.checked_sub(bytes).ok_or_else(malformed)?;
        let mut inner = |variant| Self::expand(variant, depth + 1, bytes_left);
        Ok(match variant {
            Variant::Object(object) => {
                let fields =
                    object.iter().map(|(name, field)| inner(field).map(|tree| (name, tree)));
                Self::object(fields.try_collect()?)
            }
            Variant::List(list) => Tree::List(list.iter().map(inner).try_collect()?),
            other => Tree::Primitive(other),
        })
    }

    fn object(mut fields: Vec<(&'a str, Self)>) -> Self {
        fields.sort_by_key(|(name, _)| *name);
        Tree::Object(fields)
    }
}

fn primitive(typed: &ArrayRef, row: usize) -> Result<Variant<'_, '_>, ArrowError> {
    let timestamp = |time: Option<NaiveDateTime>, is_zoned: bool| {
        time.map(|time| if is_zoned { Variant::from(time.and_utc()) } else { time.into() })
    };
    let variant = match typed.data_type() {
        DataType::Boolean => Some(typed.as_boolean().value(row).into()),
        DataType::Int8 => Some(typed.as_primitive::<Int8Type>().value(row).into()),
        DataType::Int16 => Some(typed.as_primitive::<Int16Type>().value(row).into()),
        DataType::Int32 => Some(typed.as_primitive::<Int32Type>().value(row).into()),
        DataType::Int64 => Some(typed.as_primitive::<Int64Type>().value(row).into()),
        DataType::Float32 => Some(typed.as_primitive::<Float32Type>().value(row).into()),
        DataType::Float64 => Some(typed.as_primitive::<Float64Type>().value(row).into()),
        DataType::Decimal128(_, scale) => {
            let digits = typed.as_primitive::<Decimal128Type>().value(row);
            VariantDecimal16::try_new(digits, scale.cast_unsigned()).ok().map(Variant::from)
        }
        DataType::Date32 => {
            typed.as_primitive::<Date32Type>().value_as_date(row).map(Variant::Date)
        }
        DataType::Time64(TimeUnit::Microsecond) => {
            typed.as_primitive::<Time64MicrosecondType>().value_as_time(row).map(Variant::Time)
        }
        DataType::Timestamp(TimeUnit::Microsecond, zone) => {
            let time = typed.as_primitive::<TimestampMicrosecondType>().value_as_datetime(row);
            timestamp(time, zone.is_some())
        }
        DataType::Timestamp(TimeUnit::Nanosecond, zone) => {
            let nanos = typed.as_primitive::<TimestampNanosecondType>().value(row);
            timestamp(Some(DateTime::from_timestamp_nanos(nanos).naive_utc()), zone.is_some())
        }
        DataType::Utf8 => Some(typed.as_string::<i32>().value(row).into()),
        DataType::Binary => Some(Variant::Binary(typed.as_binary::<i32>().value(row))),
        DataType::FixedSizeBinary(16) => {
            Uuid::from_slice(typed.as_fixed_size_binary().value(row)).ok().map(Variant::Uuid)
        }
        other => return Err(ArrowError::SchemaError(format!("a variant is shredded as {other}"))),
    };
    variant.ok_or_else(malformed)
}
