//! A view's columns in Iceberg's types, for whatever takes a table's.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use iceberg::spec::{
    ListType, MapType, NestedField, NestedFieldRef, PrimitiveType, Schema, StructType, Type,
    VariantType,
};

use crate::model::{Error, Result, is_variant};

/// The n-th column has the id n. A type that Iceberg lacks becomes a wider one, or else text.
pub(super) fn table_schema(columns: &Fields) -> Result<Schema> {
    let mut last_id = columns.len() as i32;
    let fields =
        columns.iter().zip(1..).map(|(column, id)| field(id, column.name(), column, &mut last_id));
    let schema = Schema::builder().with_fields(fields.collect::<Vec<_>>()).build();
    schema.map_err(|error| {
        Error::invalid(format!("the view's columns need other names: {}", error.message()))
    })
}

fn field(id: i32, name: &str, of: &Field, last_id: &mut i32) -> NestedFieldRef {
    use DataType as D;
    let mut inner = |name: &str, of: &Field| {
        *last_id += 1;
        field(*last_id, name, of, last_id)
    };
    let kind = match of.data_type() {
        _ if is_variant(of.data_type()) => Type::Variant(VariantType),
        D::Struct(fields) => {
            Type::Struct(StructType::new(fields.iter().map(|own| inner(own.name(), own)).collect()))
        }
        D::List(item)
        | D::LargeList(item)
        | D::FixedSizeList(item, _)
        | D::ListView(item)
        | D::LargeListView(item) => Type::List(ListType::new(inner("element", item))),
        D::Map(entry, _) if let D::Struct(pair) = entry.data_type() => {
            let key = NestedField { required: true, ..NestedField::clone(&inner("key", &pair[0])) };
            Type::Map(MapType::new(key.into(), inner("value", &pair[1])))
        }
        D::FixedSizeBinary(16) if of.extension_type_name() == Some("arrow.uuid") => {
            PrimitiveType::Uuid.into()
        }
        other => primitive(other).into(),
    };
    Arc::new(NestedField::optional(id, name, kind))
}

fn primitive(kind: &DataType) -> PrimitiveType {
    use {DataType as D, PrimitiveType as T};
    match *kind {
        D::Null => T::Fixed(0),
        D::Boolean => T::Boolean,
        D::Int8 | D::Int16 | D::Int32 | D::UInt8 | D::UInt16 => T::Int,
        D::Int64 | D::UInt32 | D::UInt64 => T::Long,
        D::Float16 | D::Float32 => T::Float,
        D::Float64 => T::Double,
        D::Decimal32(precision, scale @ 0..)
        | D::Decimal64(precision, scale @ 0..)
        | D::Decimal128(precision, scale @ 0..)
        | D::Decimal256(precision @ ..=38, scale @ 0..) => {
            T::Decimal { precision: precision.into(), scale: scale as u32 }
        }
        D::Date32 | D::Date64 => T::Date,
        D::Time32(_) | D::Time64(_) => T::Time,
        D::Timestamp(TimeUnit::Nanosecond, None) => T::TimestampNs,
        D::Timestamp(TimeUnit::Nanosecond, Some(_)) => T::TimestamptzNs,
        D::Timestamp(_, None) => T::Timestamp,
        D::Timestamp(_, Some(_)) => T::Timestamptz,
        D::FixedSizeBinary(size @ 1..) => T::Fixed(size as u64),
        D::Binary | D::LargeBinary | D::BinaryView | D::FixedSizeBinary(_) => T::Binary,
        D::Dictionary(_, ref values) => primitive(values),
        _ => T::String,
    }
}
