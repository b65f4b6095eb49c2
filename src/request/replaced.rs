//! Finds the names that have passed from one column to another.

use iceberg::spec::{NestedFieldRef, Schema, Type};

/// A field whose name another field had before.
pub(super) struct ReplacedField {
    /// Its dotted name.
    pub name: String,
    pub id: i32,
    pub old_id: i32,
    /// The top-level column that it is, or lies in.
    pub column_id: i32,
}

/// The fields of `now`, at any depth, whose names had other ids `then`. Outer ones come first.
pub(super) fn replaced_fields(then: &Schema, now: &Schema) -> Vec<ReplacedField> {
    replaced_among(then.as_struct().fields(), now.as_struct().fields())
}

fn replaced_among(then: &[NestedFieldRef], now: &[NestedFieldRef]) -> Vec<ReplacedField> {
    let mut replaced = Vec::new();
    for field in now {
        let (name, id) = (&field.name, field.id);
        let namesake = then.iter().find(|old| old.name == *name);
        if let Some(old) = namesake.filter(|old| old.id != id) {
            replaced.push(ReplacedField { name: name.clone(), id, old_id: old.id, column_id: id });
        }
        let Some(old) = namesake.or(then.iter().find(|old| old.id == id)) else { continue };
        let inner = replaced_among(&children(&old.field_type), &children(&field.field_type));
        replaced.extend(inner.into_iter().map(|inner| ReplacedField {
            name: format!("{name}.{}", inner.name),
            column_id: id,
            ..inner
        }));
    }
    replaced
}

fn children(parent: &Type) -> Vec<NestedFieldRef> {
    match parent {
        Type::Struct(fields) => fields.fields().to_vec(),
        Type::List(list) => vec![list.element_field.clone()],
        Type::Map(map) => vec![map.key_field.clone(), map.value_field.clone()],
        _ => Vec::new(),
    }
}
