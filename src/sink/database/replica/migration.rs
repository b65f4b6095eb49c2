//! How a replica's columns become those of its next step.

use iceberg::spec::{Literal, MappedField, NameMapping, NestedFieldRef};
use itertools::Itertools;

use super::rows::ColumnValues;
use super::schema::{Column, ReplicaSchema};
use super::target::quoted;
use crate::feed::FeedStep;
use crate::model::{SchemaChangeKind, Value, arrow_type};

pub(crate) struct Migration<'a> {
    pub old: &'a ReplicaSchema,
    pub new: &'a ReplicaSchema,
    pub dropped: Vec<&'a Column>,
    pub kept: Vec<Kept<'a>>,
    pub added: Vec<&'a Column>,
    /// The step that follows.
    step: &'a FeedStep,
}

pub(crate) struct Kept<'a> {
    pub old: &'a Column,
    pub new: &'a Column,
}

impl<'a> Migration<'a> {
    /// Matches columns by field id. A table that was created again has new ids, so there by name.
    pub fn between(
        old: &'a ReplicaSchema,
        new: &'a ReplicaSchema,
        step: &'a FeedStep,
        is_same_table: bool,
    ) -> Self {
        let is_same = |one: &Column, other: &Column| {
            if is_same_table { one.field_id == other.field_id } else { one.name == other.name }
        };
        let (mut kept, mut added) = (Vec::new(), Vec::new());
        for column in &new.columns {
            match old.columns.iter().find(|old| is_same(old, column)) {
                Some(old) => kept.push(Kept { old, new: column }),
                None => added.push(column),
            }
        }
        let is_dropped = |old: &&Column| !new.columns.iter().any(|new| is_same(old, new));
        let dropped = old.columns.iter().filter(is_dropped).collect();
        Migration { old, new, dropped, kept, added, step }
    }

    pub fn is_reload(&self) -> bool {
        self.step.is_reload
    }

    pub fn changes_key(&self) -> bool {
        let successor = |old: &Column| {
            self.kept.iter().find(|kept| kept.old == old).map(|kept| kept.new.field_id)
        };
        let new_ids = self.new.identity().into_iter().map(|column| Some(column.field_id));
        self.old.has_key() != self.new.has_key()
            || !self.old.identity().into_iter().map(successor).eq(new_ids)
    }

    fn rewritten(&self) -> impl Iterator<Item = &Kept<'a>> {
        self.kept.iter().filter(|kept| !kept.old.kind.widens_to(&kept.new.kind))
    }

    /// Why the rows that the replica holds cannot be brought along by SQL, if they cannot.
    pub fn reason_to_reload(&self, name_mapping: Option<&str>) -> Option<String> {
        if self.changes_key() {
            return Some("its key changed".to_owned());
        }
        if let Some(kept) = self.rewritten().next() {
            return Some(format!("the values of `{}` changed their form", kept.new.name));
        }
        if let Some(dropped) = self.dropped.first().filter(|_| !self.new.has_key()) {
            return Some(format!(
                "`{}` was dropped, which changes the hash of each row",
                dropped.name
            ));
        }
        let mut changes = self.step.schema_changes.iter();
        if let Some(change) = changes.find(|change| change.kind == SchemaChangeKind::DefaultChanged)
        {
            return Some(change.to_string());
        }
        let mapping = name_mapping.filter(|_| !self.added.is_empty());
        let mapping = mapping.and_then(|json| serde_json::from_str::<NameMapping>(json).ok());
        let is_mapped = |column: &Column| {
            let has_id = |field: &MappedField| field.field_id() == Some(column.field_id);
            mapping.as_ref().is_some_and(|mapping| mapping.fields().iter().any(has_id))
        };
        self.added.iter().find_map(|column| {
            // Without a key, the value is part of each row's hash.
            let can_fill = |field| self.new.has_key() && primitive_default(column, field).is_some();
            if self.field_with_default(column).is_some_and(|field| !can_fill(field)) {
                return Some(format!("`{}` was added with a default", column.name));
            }
            is_mapped(column).then(|| {
                format!(
                    "`{}` was added, and by the name mapping older files may hold it",
                    column.name
                )
            })
        })
    }

    fn field_with_default(&self, column: &Column) -> Option<&'a NestedFieldRef> {
        let field = self.step.columns.iter().find(|field| field.id == column.field_id);
        field.filter(|field| field.initial_default.is_some())
    }

    /// The value of an added column in the rows that stay, unless that is NULL or a reload gives it.
    pub fn default_of(&self, column: &Column) -> Option<ColumnValues> {
        primitive_default(column, self.field_with_default(column).filter(|_| !self.is_reload())?)
    }

    /// Whether a reload must remove every row first, since it cannot compare them with its own.
    pub fn empties(&self) -> bool {
        self.changes_key()
            || !self.rewritten().all(|kept| kept.old.kind.is_json() && kept.new.kind.is_json())
    }

    pub fn drops(&self, table: &str) -> Vec<String> {
        let drop =
            |column: &&Column| format!("ALTER TABLE {table} DROP COLUMN {}", quoted(&column.name));
        self.dropped.iter().map(drop).collect()
    }

    /// By way of other names, so that two columns can swap theirs.
    pub fn renames(&self, table: &str) -> Vec<String> {
        let renamed = || self.kept.iter().filter(|kept| kept.old.name != kept.new.name);
        let aside = |kept: &Kept| format!("_iceberg_changes_renaming_{}", kept.new.field_id);
        let away = renamed().map(|kept| rename(table, &kept.old.name, &aside(kept)));
        away.chain(renamed().map(|kept| rename(table, &aside(kept), &kept.new.name))).collect_vec()
    }
}

pub(crate) fn rename(table: &str, from: &str, to: &str) -> String {
    format!("ALTER TABLE {table} RENAME COLUMN {} TO {}", quoted(from), quoted(to))
}

fn primitive_default(column: &Column, field: &NestedFieldRef) -> Option<ColumnValues> {
    let Some(Literal::Primitive(literal)) = &field.initial_default else { return None };
    let value = Value::from_literal(literal)?.to_scalar(&arrow_type(&field.field_type))?;
    Some(ColumnValues::new(column, value.to_array().ok()?))
}
