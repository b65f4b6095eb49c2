//! Iceberg types as Arrow types: the ones `iceberg-datafusion` uses, with every field nullable.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use iceberg::arrow::{DEFAULT_MAP_FIELD_NAME, UTC_TIME_ZONE};
use iceberg::spec::{NestedField, NestedFieldRef, PrimitiveType, Type};

use super::Result;
use super::stand_ins::{SpatialNotes, is_unknown};
use super::variant::variant_fields;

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
    noted_field(field, &SpatialNotes::of(field))
}

/// The parts of a list or map get spatial extension types only through [`arrow_field`].
pub(crate) fn arrow_type(kind: &Type) -> DataType {
    noted_type(kind, &SpatialNotes::default())
}

fn noted_field(field: &NestedField, notes: &SpatialNotes) -> Field {
    let name = |name: &str| ("ARROW:extension:name".to_owned(), name.to_owned());
    let extension = match (&*field.field_type, notes.0.get(&field.id)) {
        (Type::Primitive(PrimitiveType::Uuid), _) => vec![name("arrow.uuid")],
        (Type::Variant(_), _) => vec![name("arrow.parquet.variant")],
        (Type::Primitive(PrimitiveType::Binary), Some(spatial)) => {
            let metadata = ("ARROW:extension:metadata".to_owned(), spatial.geoarrow.to_string());
            vec![name("geoarrow.wkb"), metadata]
        }
        _ => vec![],
    };
    Field::new(&field.name, noted_type(&field.field_type, notes), true)
        .with_metadata(HashMap::from_iter(extension))
}

fn noted_type(kind: &Type, notes: &SpatialNotes) -> DataType {
    match kind {
        _ if is_unknown(kind) => DataType::Null,
        Type::Primitive(primitive) => primitive_type(primitive),
        Type::Struct(record) => {
            DataType::Struct(record.fields().iter().map(|field| arrow_field(field)).collect())
        }
        Type::List(list) => DataType::List(Arc::new(noted_field(&list.element_field, notes))),
        Type::Map(map) => {
            map_type(noted_field(&map.key_field, notes), noted_field(&map.value_field, notes))
        }
        Type::Variant(_) => DataType::Struct(variant_fields()),
    }
}

pub(crate) fn map_type(key: Field, value: Field) -> DataType {
    let entry = vec![key.with_nullable(false), value];
    DataType::Map(Arc::new(Field::new_struct(DEFAULT_MAP_FIELD_NAME, entry, false)), false)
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
        _ if is_unknown(old) => true,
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
