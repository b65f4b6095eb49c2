//! Iceberg's field ids as Arrow metadata, where Parquet writers and PyIceberg look for them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, RecordBatch, StructArray};
use arrow::datatypes::{DataType, Field, Fields, SchemaRef};
use iceberg::spec::{NestedField, NestedFieldRef, Type};
use itertools::Itertools;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use super::error::Result;
use super::types::batch_of;

/// The positions that lead from `fields` to the one with this id, through structs alone.
pub(crate) fn path_to_field(fields: &[NestedFieldRef], id: i32) -> Option<Vec<usize>> {
    fields.iter().enumerate().find_map(|(at, field)| match &*field.field_type {
        _ if field.id == id => Some(vec![at]),
        Type::Struct(record) => Some([vec![at], path_to_field(record.fields(), id)?].concat()),
        _ => None,
    })
}

/// The fields directly inside a struct, list or map.
pub(crate) fn child_fields(parent: &Type) -> Vec<NestedFieldRef> {
    match parent {
        Type::Struct(fields) => fields.fields().to_vec(),
        Type::List(list) => vec![list.element_field.clone()],
        Type::Map(map) => vec![map.key_field.clone(), map.value_field.clone()],
        _ => Vec::new(),
    }
}

/// `field`, which is `source` in Arrow, with the ids of `source` at every depth.
pub(crate) fn field_with_ids(field: &Field, source: &NestedField) -> Field {
    let data_type = match (field.data_type(), &*source.field_type) {
        (DataType::Struct(_), Type::Struct(record)) => struct_with_ids(field, record.fields()),
        (DataType::List(element), Type::List(list)) => {
            DataType::List(field_with_ids(element, &list.element_field).into())
        }
        (DataType::Map(entries, is_sorted), Type::Map(_)) => {
            let pair = struct_with_ids(entries, &child_fields(&source.field_type));
            DataType::Map(entries.as_ref().clone().with_data_type(pair).into(), *is_sorted)
        }
        (other, _) => other.clone(),
    };
    let mut field = field.clone().with_data_type(data_type);
    field.metadata_mut().insert(PARQUET_FIELD_ID_META_KEY.to_owned(), source.id.to_string());
    field
}

/// The type of `record`, a struct of the fields `sources`, with their ids.
pub(crate) fn struct_with_ids(record: &Field, sources: &[NestedFieldRef]) -> DataType {
    let DataType::Struct(fields) = record.data_type() else { return record.data_type().clone() };
    let fields = fields.iter().zip(sources).map(|(field, source)| field_with_ids(field, source));
    DataType::Struct(fields.collect())
}

/// `batch` in `schema`, which differs from its own in metadata alone. No value is copied.
pub fn relabelled(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    batch_of(schema, relabel_all(batch.columns(), schema.fields())?, batch.num_rows())
}

fn relabel_all(arrays: &[ArrayRef], fields: &Fields) -> Result<Vec<ArrayRef>> {
    arrays.iter().zip(fields).map(|(array, field)| relabel(array, field.data_type())).try_collect()
}

fn relabel(array: &ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    let nulls = array.nulls().cloned();
    Ok(match data_type {
        DataType::Struct(fields) if let Some(record) = array.as_struct_opt() => {
            let columns = relabel_all(record.columns(), fields)?;
            Arc::new(StructArray::try_new_with_length(fields.clone(), columns, nulls, array.len())?)
        }
        DataType::List(element) if let Some(list) = array.as_list_opt::<i32>() => {
            let values = relabel(list.values(), element.data_type())?;
            Arc::new(ListArray::try_new(element.clone(), list.offsets().clone(), values, nulls)?)
        }
        DataType::Map(entry, is_sorted) if let Some(map) = array.as_map_opt() => {
            let entries: ArrayRef = Arc::new(map.entries().clone());
            let entries = relabel(&entries, entry.data_type())?.as_struct().clone();
            let offsets = map.offsets().clone();
            Arc::new(MapArray::try_new(entry.clone(), offsets, entries, nulls, *is_sorted)?)
        }
        _ => array.clone(),
    })
}
