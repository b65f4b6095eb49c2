//! Gives field ids to the columns of a file that lack them.
//!
//! A column's own id always stands. The others get theirs from the table's name mapping or, if
//! it has none, from the schema of the commit that added the file.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use iceberg::spec::{MappedField, NameMapping, NestedFieldRef, Type};
use itertools::Itertools;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;

use super::reserved::position_delete_fields;
use super::stored::StoredField;
use crate::model::{Error, Result};
use crate::table::{Content, ContentFile, Layouts};

/// A field that carries its `id` as [`StoredField::index`] expects.
pub(super) fn field_with_id(name: &str, id: Option<i32>, data_type: DataType) -> Field {
    let id = id.map(|id| (PARQUET_FIELD_ID_META_KEY.to_owned(), id.to_string()));
    Field::new(name, data_type, true).with_metadata(HashMap::from_iter(id))
}

pub(super) fn complete_ids(
    stored: &mut [StoredField],
    file: &ContentFile,
    layouts: &Layouts,
) -> Result<()> {
    if !lacks_an_id(stored) {
        return Ok(());
    }
    let refusal = |cause: &str| {
        Error::unsupported(format!(
            "{} lacks field ids, and {cause}; set a valid `schema.name-mapping.default` on the table",
            file.path
        ))
    };
    if file.content == Content::PositionDeletes {
        assign(stored, &names_of(&position_delete_fields()), false);
        return Ok(());
    }
    let has_own_ids = stored.iter().any(|field| field.id.is_some());
    if let Some(json) = &layouts.name_mapping {
        match serde_json::from_str::<NameMapping>(json) {
            Ok(mapping) => {
                assign(stored, &mapping.fields().iter().cloned().map(Arc::new).collect_vec(), true)
            }
            // The parts of variants, lists and maps need no ids.
            Err(_) if stored.iter().all(|field| field.id.is_some()) => {}
            Err(error) => return Err(refusal("the name mapping is invalid").caused_by(error)),
        }
        return Ok(());
    }

    // Once the commit has expired, any schema may have been its own, so all that fit must agree.
    let schemas = match file.schema_id.and_then(|id| layouts.schemas.get(&id)) {
        Some(schema) => vec![schema],
        None => layouts.schemas.values().collect(),
    };
    let mut readings = Vec::new();
    for schema in schemas {
        let names = names_of(schema.as_struct().fields());
        if has_own_ids || fits(stored, &names) {
            let mut reading = stored.to_vec();
            assign(&mut reading, &names, false);
            readings.push(reading);
        }
    }
    if readings.is_empty() && !has_own_ids {
        return Err(refusal("its columns are not those of its commit's schema"));
    }
    if !readings.iter().all(|reading| merge(stored, reading)) {
        return Err(refusal("a column's name has had several ids"));
    }
    Ok(())
}

fn lacks_an_id(stored: &[StoredField]) -> bool {
    stored.iter().any(|field| field.id.is_none() || lacks_an_id(&field.children))
}

fn names_of(fields: &[NestedFieldRef]) -> Vec<Arc<MappedField>> {
    fn mapped(field: &NestedFieldRef) -> MappedField {
        let children = match &*field.field_type {
            Type::Struct(record) => record.fields().iter().map(mapped).collect(),
            Type::List(list) => vec![mapped(&list.element_field)],
            Type::Map(map) => vec![mapped(&map.key_field), mapped(&map.value_field)],
            Type::Primitive(_) | Type::Variant(_) => vec![],
        };
        MappedField::new(Some(field.id), vec![field.name.clone()], children)
    }
    fields.iter().map(mapped).map(Arc::new).collect()
}

fn named<'a>(names: &'a [Arc<MappedField>], field: &StoredField) -> Option<&'a Arc<MappedField>> {
    names.iter().find(|entry| entry.names().contains(&field.name))
}

/// Whether `names` has every stored field.
fn fits(stored: &[StoredField], names: &[Arc<MappedField>]) -> bool {
    stored.iter().all(|field| {
        named(names, field)
            .is_some_and(|entry| entry.fields().is_empty() || fits(&field.children, entry.fields()))
    })
}

fn assign(stored: &mut [StoredField], names: &[Arc<MappedField>], is_mapping: bool) {
    let taken = stored.iter().filter_map(|field| field.id).collect_vec();
    for field in stored {
        let entry = match field.id {
            Some(id) => names.iter().find(|entry| entry.field_id() == Some(id)),
            None => named(names, field),
        };
        let Some(entry) = entry else { continue };
        if field.id.is_none() {
            field.id = entry.field_id().filter(|id| !taken.contains(id));
            field.is_mapped = is_mapping;
        }
        assign(&mut field.children, entry.fields(), is_mapping);
    }
}

/// Takes in the ids of another `reading` of the same fields. False if the two disagree.
fn merge(stored: &mut [StoredField], reading: &[StoredField]) -> bool {
    stored.iter_mut().zip(reading).all(|(field, other)| {
        field.id = field.id.or(other.id);
        (other.id.is_none() || other.id == field.id) && merge(&mut field.children, &other.children)
    })
}
