//! An Avro schema as Arrow fields, with Iceberg's field ids.

use arrow::datatypes::{DataType, Field, Fields, TimeUnit, UnionFields, UnionMode};
use itertools::Itertools;

use crate::format::field_ids::field_with_id;
use crate::model::map_type;
use crate::table::avro::{AvroField, AvroType, Integer, Meaning, ids};

pub(super) fn arrow_fields(fields: &[AvroField]) -> Fields {
    fields.iter().map(arrow_field).collect()
}

/// `kind` without the union that makes it optional. Any other union stays.
pub(super) fn without_null(kind: &AvroType) -> &AvroType {
    let AvroType::Union(branches) = kind else { return kind };
    match branches.iter().filter(|branch| **branch != AvroType::Null).at_most_one() {
        Ok(only) => only.unwrap_or(&AvroType::Null),
        Err(_) => kind,
    }
}

fn arrow_field(field: &AvroField) -> Field {
    let id = Some(field.id).filter(|id| *id != ids::UNKNOWN);
    field_with_id(&field.name, id, data_type(&field.kind))
}

fn data_type(kind: &AvroType) -> DataType {
    match without_null(kind) {
        AvroType::Null => DataType::Null,
        AvroType::Boolean => DataType::Boolean,
        AvroType::Varint(Integer::Int) => DataType::Int32,
        AvroType::Varint(Integer::Long) => DataType::Int64,
        AvroType::Varint(Integer::Date) => DataType::Date32,
        AvroType::Varint(Integer::TimeMillis) => DataType::Time32(TimeUnit::Millisecond),
        AvroType::Varint(Integer::TimeMicros) => DataType::Time64(TimeUnit::Microsecond),
        AvroType::Varint(Integer::Timestamp(unit)) => DataType::Timestamp(*unit, None),
        AvroType::Varint(Integer::Enum(_)) => DataType::Utf8,
        AvroType::Float => DataType::Float32,
        AvroType::Double => DataType::Float64,
        AvroType::Bytes { meaning: Meaning::Decimal { precision, scale }, .. } => {
            DataType::Decimal128(*precision, *scale)
        }
        AvroType::Bytes { size: None, meaning: Meaning::Text | Meaning::Uuid } => DataType::Utf8,
        AvroType::Bytes { .. } => DataType::Binary,
        AvroType::Record(fields) => DataType::Struct(arrow_fields(fields)),
        AvroType::Array(element) => DataType::List(arrow_field(element).into()),
        AvroType::Map(entry) => map_type(arrow_field(&entry.key), arrow_field(&entry.value)),
        // No Iceberg type is read from it.
        AvroType::Union(_) => DataType::Union(UnionFields::empty(), UnionMode::Dense),
    }
}
