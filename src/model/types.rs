//! Iceberg types as Arrow types: the ones `iceberg-datafusion` uses, with every field nullable.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use iceberg::arrow::{DEFAULT_MAP_FIELD_NAME, UTC_TIME_ZONE};
use iceberg::spec::{NestedField, NestedFieldRef, PrimitiveType, Type};

use super::Result;

/// A batch that keeps its length even if it has no columns.
pub(crate) fn batch_of(
    schema: &SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}

pub(crate) fn arrow_schema(fields: &[NestedFieldRef]) -> SchemaRef {
    Arc::new(Schema::new(fields.iter().map(|field| arrow_field(field)).collect::<Fields>()))
}

pub(crate) fn arrow_field(field: &NestedField) -> Field {
    let extension = match *field.field_type {
        Type::Primitive(PrimitiveType::Uuid) => Some("arrow.uuid"),
        Type::Variant(_) => Some("arrow.parquet.variant"),
        _ => None,
    };
    let metadata = extension.map(|name| ("ARROW:extension:name".to_owned(), name.to_owned()));
    Field::new(&field.name, arrow_type(&field.field_type), true)
        .with_metadata(HashMap::from_iter(metadata))
}

pub(crate) fn arrow_type(kind: &Type) -> DataType {
    match kind {
        Type::Primitive(primitive) => primitive_type(primitive),
        Type::Struct(record) => {
            DataType::Struct(record.fields().iter().map(|field| arrow_field(field)).collect())
        }
        Type::List(list) => DataType::List(Arc::new(arrow_field(&list.element_field))),
        Type::Map(map) => {
            let entry =
                [arrow_field(&map.key_field).with_nullable(false), arrow_field(&map.value_field)];
            DataType::Map(
                Arc::new(Field::new_struct(DEFAULT_MAP_FIELD_NAME, entry.to_vec(), false)),
                false,
            )
        }
        Type::Variant(_) => DataType::Struct(variant_fields()),
    }
}

/// The two parts of a variant that is not shredded.
pub(crate) fn variant_fields() -> Fields {
    ["metadata", "value"].map(|name| Field::new(name, DataType::Binary, true)).into_iter().collect()
}

fn primitive_type(kind: &PrimitiveType) -> DataType {
    let utc = || Some(UTC_TIME_ZONE.into());
    match *kind {
        PrimitiveType::Boolean => DataType::Boolean,
        PrimitiveType::Int => DataType::Int32,
        PrimitiveType::Long => DataType::Int64,
        PrimitiveType::Float => DataType::Float32,
        PrimitiveType::Double => DataType::Float64,
        // Loading a schema refuses sizes that these casts would cut.
        PrimitiveType::Decimal { precision, scale } => {
            DataType::Decimal128(precision as u8, scale as i8)
        }
        PrimitiveType::Fixed(size) => DataType::FixedSizeBinary(size as i32),
        PrimitiveType::Date => DataType::Date32,
        PrimitiveType::Time => DataType::Time64(TimeUnit::Microsecond),
        PrimitiveType::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
        PrimitiveType::Timestamptz => DataType::Timestamp(TimeUnit::Microsecond, utc()),
        PrimitiveType::TimestampNs => DataType::Timestamp(TimeUnit::Nanosecond, None),
        PrimitiveType::TimestamptzNs => DataType::Timestamp(TimeUnit::Nanosecond, utc()),
        PrimitiveType::String => DataType::Utf8,
        PrimitiveType::Uuid => DataType::FixedSizeBinary(16),
        PrimitiveType::Binary => DataType::LargeBinary,
    }
}

/// Whether every value stored as `old` can be read as `new`, at every depth.
pub(crate) fn promotes(old: &Type, new: &Type) -> bool {
    use PrimitiveType as T;
    let child = |old: &NestedField, new: &NestedField| promotes(&old.field_type, &new.field_type);
    match (old, new) {
        (Type::Primitive(old), Type::Primitive(new)) => match (old, new) {
            (T::Int, T::Long) | (T::Float, T::Double) => true,
            (T::Date, T::Timestamp | T::TimestampNs) => true,
            (T::Decimal { precision: p, scale: s }, T::Decimal { precision, scale }) => {
                p <= precision && s == scale
            }
            _ => old == new,
        },
        (Type::Struct(old), Type::Struct(new)) => {
            new.fields().iter().all(|new| old.field_by_id(new.id).is_none_or(|old| child(old, new)))
        }
        (Type::List(old), Type::List(new)) => child(&old.element_field, &new.element_field),
        (Type::Map(old), Type::Map(new)) => {
            child(&old.key_field, &new.key_field) && child(&old.value_field, &new.value_field)
        }
        (Type::Variant(_), Type::Variant(_)) => true,
        _ => false,
    }
}
