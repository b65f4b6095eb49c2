//! Partition values and defaults, as arrays of one row.

use std::sync::Arc;

use arrow::array::{ArrayRef, ListArray, MapArray, StructArray, new_empty_array, new_null_array};
use arrow::buffer::OffsetBuffer;
use arrow::compute::concat;
use arrow::datatypes::{DataType, Field, Fields};
use arrow::error::ArrowError;
use iceberg::spec::{Literal, NestedField, Type};
use itertools::Itertools;

use crate::model::{Value, arrow_type};

pub(super) fn single(field: &NestedField, value: Option<&Value>) -> Result<ArrayRef, ArrowError> {
    let data_type = arrow_type(&field.field_type);
    let Some(value) = value else { return Ok(new_null_array(&data_type, 1)) };
    let wrong = || {
        ArrowError::SchemaError(format!(
            "the partition value or default of `{}` has another type",
            field.name
        ))
    };
    Ok(value.to_scalar(&data_type).ok_or_else(wrong)?.to_array()?)
}

pub(super) fn default_value(
    field: &NestedField,
    literal: Option<&Literal>,
) -> Result<ArrayRef, ArrowError> {
    let many = |field: &NestedField, literals: Vec<Option<&Literal>>| {
        let mut arrays = vec![new_empty_array(&arrow_type(&field.field_type))];
        for literal in literals {
            arrays.push(default_value(field, literal)?);
        }
        concat(&arrays.iter().map(AsRef::as_ref).collect_vec())
    };
    Ok(match (literal, &*field.field_type, arrow_type(&field.field_type)) {
        (Some(Literal::Primitive(literal)), ..) => {
            single(field, Value::from_literal(literal).as_ref())?
        }
        (Some(Literal::Struct(values)), Type::Struct(record), DataType::Struct(fields)) => {
            let children = record.fields().iter().zip(values.iter());
            let children = children.map(|(child, value)| {
                default_value(child, value.or(child.initial_default.as_ref()))
            });
            Arc::new(StructArray::try_new_with_length(fields, children.try_collect()?, None, 1)?)
        }
        (Some(Literal::List(items)), Type::List(list), DataType::List(element)) => {
            let values = many(&list.element_field, items.iter().map(Option::as_ref).collect())?;
            Arc::new(ListArray::try_new(
                element,
                OffsetBuffer::from_lengths([items.len()]),
                values,
                None,
            )?)
        }
        (Some(Literal::Map(pairs)), Type::Map(map), DataType::Map(entry, _)) => {
            let pairs = pairs.clone().into_iter().collect_vec();
            let keys = many(&map.key_field, pairs.iter().map(|(key, _)| Some(key)).collect())?;
            let values =
                many(&map.value_field, pairs.iter().map(|(_, value)| value.as_ref()).collect())?;
            let entries = StructArray::try_new(entry_fields(&entry), vec![keys, values], None)?;
            Arc::new(MapArray::try_new(
                entry,
                OffsetBuffer::from_lengths([pairs.len()]),
                entries,
                None,
                false,
            )?)
        }
        _ => single(field, None)?,
    })
}

pub(super) fn entry_fields(entry: &Field) -> Fields {
    if let DataType::Struct(fields) = entry.data_type() { fields.clone() } else { Fields::empty() }
}
