//! Builds the wanted columns from the decoded ones.
//!
//! Equal values come out with equal bytes, and a value that its column cannot hold is an error.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, FixedSizeBinaryArray, Int64Array, ListArray, MapArray,
    StructArray, UInt32Array, new_null_array,
};
use arrow::buffer::NullBuffer;
use arrow::compute::{CastOptions, cast, cast_with_options, nullif, take};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal128Type, Float32Type, Float64Type, Int64Type, TimeUnit,
};
use arrow::error::ArrowError;
use itertools::Itertools;
use uuid::Uuid;

use super::constants::entry_fields;
use super::packed_text::is_packed;
use super::variant::canonical_variants;

/// Timestamps of any range, as ORC's decoder gives them.
pub(super) const NANOSECONDS: DataType = DataType::Decimal128(38, 9);

/// Where a wanted field's values come from.
pub(super) enum Source {
    /// One value, the same for every row.
    Constant(ArrayRef),
    /// The decoded column at this index among its siblings.
    Column(usize, Conversion),
    Position,
    /// The decoded column at this index, if any, with the first row id for its NULLs.
    RowId {
        stored: Option<usize>,
        first: Option<i64>,
    },
}

pub(super) enum Conversion {
    Primitive,
    Struct(Vec<Source>),
    List(Box<Conversion>),
    Map {
        key: Box<Conversion>,
        value: Box<Conversion>,
    },
    Variant,
    /// The type `unknown`, whatever the file stores.
    Null,
}

/// Whether values decoded as `from` mean the same as `to`.
pub(super) fn is_readable(from: &DataType, to: &DataType) -> bool {
    use DataType as D;
    match (from, to) {
        (D::Null, _) | (D::Date32, D::Timestamp(_, None)) => true,
        (D::Float16, D::Float32) | (D::Float16 | D::Float32, D::Float64) => true,
        (D::Timestamp(..), D::Timestamp(..)) | (D::Time32(_) | D::Time64(_), D::Time64(_)) => true,
        (D::Utf8 | D::Binary | D::FixedSizeBinary(_), D::Utf8 | D::LargeBinary) => true,
        (D::Binary, D::FixedSizeBinary(_)) | (D::Utf8, D::FixedSizeBinary(16)) => true,
        (D::Decimal128(..) | D::Decimal256(..), D::Decimal128(..)) => true,
        // Numbers without their annotation are in the column's unit.
        (D::Int64, D::Timestamp(..) | D::Time64(_)) | (D::Int32, D::Date32) => true,
        _ => from == to || (from.is_integer() && to.is_integer()),
    }
}

/// Converts a primitive column. A value that does not fit is an error, never NULL.
pub(super) fn promote(array: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    let strictly = |array: &dyn Array, to| {
        cast_with_options(array, to, &CastOptions { safe: false, ..Default::default() })
    };
    match (array.data_type(), to) {
        (from, to) if from == to => Ok(array.clone()),
        // Every stored zone is UTC, so no value changes.
        (DataType::Timestamp(stored, _), DataType::Timestamp(wanted, _)) if stored == wanted => {
            cast(&cast(array, &DataType::Int64)?, to)
        }
        (from, DataType::Timestamp(unit, _)) if *from == NANOSECONDS => {
            let nanos = array.as_primitive::<Decimal128Type>();
            cast(&nanos.try_unary::<_, Int64Type, _>(|nanos| in_unit(nanos, *unit))?, to)
        }
        // Avro's own UUIDs are text.
        (DataType::Utf8, DataType::FixedSizeBinary(16)) => {
            let uuids =
                array.as_string::<i32>().iter().map(|text| text.map(Uuid::try_parse).transpose());
            let uuids: Vec<_> =
                uuids.try_collect().map_err(|error| ArrowError::CastError(error.to_string()))?;
            Ok(Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(
                uuids.into_iter(),
                16,
            )?))
        }
        (DataType::Date32, DataType::Timestamp(..)) => {
            strictly(&cast(array, &DataType::Timestamp(TimeUnit::Second, None))?, to)
        }
        (DataType::FixedSizeBinary(_), DataType::Utf8 | DataType::Utf8View) => {
            strictly(&cast(array, &DataType::Binary)?, to)
        }
        (
            from @ (DataType::Decimal128(_, stored) | DataType::Decimal256(_, stored)),
            DataType::Decimal128(_, wanted),
        ) if stored > wanted => {
            let rounded = strictly(array, to)?;
            if cast(&rounded, from)?.as_ref() != array.as_ref() {
                return Err(ArrowError::CastError(format!(
                    "a {from} has more digits than {to} holds"
                )));
            }
            Ok(rounded)
        }
        _ => strictly(array, to),
    }
}

/// `nanos` as a timestamp in nanoseconds or, rounded down, in microseconds.
fn in_unit(nanos: i128, unit: TimeUnit) -> Result<i64, ArrowError> {
    let value = match (i64::try_from(nanos), unit) {
        (narrow, TimeUnit::Nanosecond) => narrow,
        (Ok(narrow), _) => Ok(narrow.div_euclid(1000)),
        (Err(_), _) => nanos.div_euclid(1000).try_into(),
    };
    value.map_err(|_| ArrowError::CastError("a timestamp is out of its column's range".to_owned()))
}

/// Makes all NaNs one. They are equal as values, but Arrow compares and sorts them by their bits.
fn with_one_nan(array: ArrayRef) -> ArrayRef {
    fn replace<T: ArrowPrimitiveType>(array: ArrayRef, nan: T::Native) -> ArrayRef {
        let is_nan = |value: T::Native| value.partial_cmp(&value).is_none();
        let floats = array.as_primitive::<T>();
        if !floats.values().iter().fold(false, |any, value| any | is_nan(*value)) {
            return array;
        }
        Arc::new(floats.unary::<_, T>(|value| if is_nan(value) { nan } else { value }))
    }
    match array.data_type() {
        DataType::Float32 => replace::<Float32Type>(array, f32::NAN),
        DataType::Float64 => replace::<Float64Type>(array, f64::NAN),
        _ => array,
    }
}

impl Source {
    pub fn needs_positions(&self) -> bool {
        matches!(self, Source::Position | Source::RowId { first: Some(_), .. })
    }

    /// The bytes that constants add to each row.
    pub fn constant_bytes(&self) -> usize {
        match self {
            Source::Constant(value) => value
                .to_data()
                .get_slice_memory_size()
                .unwrap_or_else(|_| value.get_buffer_memory_size()),
            Source::Column(_, Conversion::Struct(sources)) => {
                sources.iter().map(Self::constant_bytes).sum()
            }
            Source::Column(..) | Source::Position | Source::RowId { .. } => 0,
        }
    }

    /// The wanted column for `rows` rows, from their `decoded` columns.
    pub fn build(
        &self,
        decoded: &[ArrayRef],
        rows: usize,
        positions: &[i64],
        to: &DataType,
    ) -> Result<ArrayRef, ArrowError> {
        match self {
            Source::Constant(value) if value.is_null(0) => Ok(new_null_array(to, rows)),
            Source::Constant(value) => {
                take(&promote(value, to)?, &UInt32Array::from_value(0, rows), None)
            }
            Source::Column(at, conversion) => conversion.apply(&decoded[*at], to),
            Source::Position => Ok(Arc::new(Int64Array::from(positions.to_vec()))),
            Source::RowId { stored: at, first } => {
                let stored = at
                    .map_or_else(|| Ok(new_null_array(to, rows)), |at| promote(&decoded[at], to))?;
                let Some(first) = first.filter(|_| stored.null_count() > 0) else {
                    return Ok(stored);
                };
                let ids = stored.as_primitive::<Int64Type>().iter().zip(positions);
                let ids = ids.map(|(id, position)| id.unwrap_or(first.wrapping_add(*position)));
                Ok(Arc::new(Int64Array::from_iter_values(ids)))
            }
        }
    }
}

/// `field`, NULL at every depth wherever its struct is. DataFusion reads a struct's field without
/// looking at the struct, so a default would show through.
fn null_under(field: ArrayRef, parent: Option<&NullBuffer>) -> Result<ArrayRef, ArrowError> {
    let Some(parent) = parent.filter(|parent| parent.null_count() > 0) else { return Ok(field) };
    if field.data_type().is_null() || field.nulls().is_some_and(|nulls| nulls.contains(parent)) {
        return Ok(field);
    }
    let Some(record) = field.as_struct_opt() else {
        return nullif(&field, &BooleanArray::new(!parent.inner(), None));
    };
    let (fields, children, nulls) = record.clone().into_parts();
    let children =
        children.into_iter().map(|child| null_under(child, Some(parent))).try_collect()?;
    let nulls = NullBuffer::union(nulls.as_ref(), Some(parent));
    Ok(Arc::new(StructArray::try_new_with_length(fields, children, nulls, field.len())?))
}

impl Conversion {
    fn apply(&self, array: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
        let nulls = array.nulls().cloned();
        Ok(match (self, to) {
            (Conversion::Struct(sources), DataType::Struct(fields)) => {
                let (decoded, rows) = (array.as_struct().columns(), array.len());
                let children = sources.iter().zip(fields);
                let children = children.map(|(source, field)| {
                    null_under(source.build(decoded, rows, &[], field.data_type())?, nulls.as_ref())
                });
                let children = children.try_collect()?;
                Arc::new(StructArray::try_new_with_length(fields.clone(), children, nulls, rows)?)
            }
            (Conversion::List(inner), DataType::List(element)) => {
                let list = array.as_list::<i32>();
                let values = inner.apply(list.values(), element.data_type())?;
                Arc::new(ListArray::try_new(
                    element.clone(),
                    list.offsets().clone(),
                    values,
                    nulls,
                )?)
            }
            (Conversion::Map { key, value }, DataType::Map(entry, _)) => {
                let (map, fields) = (array.as_map(), entry_fields(entry));
                let parts = [key, value].into_iter().zip(map.entries().columns()).zip(&fields);
                let parts = parts
                    .map(|((part, array), field)| part.apply(array, field.data_type()))
                    .try_collect()?;
                let entries = StructArray::try_new(fields, parts, None)?;
                Arc::new(MapArray::try_new(
                    entry.clone(),
                    map.offsets().clone(),
                    entries,
                    nulls,
                    false,
                )?)
            }
            (Conversion::Variant, _) => Arc::new(canonical_variants(array.as_struct())?),
            (Conversion::Null, _) => new_null_array(to, array.len()),
            _ if is_packed(array) => array.clone(),
            _ => with_one_nan(promote(array, to)?),
        })
    }
}
