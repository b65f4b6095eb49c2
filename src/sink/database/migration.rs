//! How a replica's columns become those of its next step.

use itertools::Itertools;

use super::layout::{Column, Layout};
use super::target::quoted;

pub(super) struct Migration<'a> {
    pub old: &'a Layout,
    pub new: &'a Layout,
    pub dropped: Vec<&'a Column>,
    pub kept: Vec<Kept<'a>>,
    pub added: Vec<&'a Column>,
}

pub(super) struct Kept<'a> {
    pub old: &'a Column,
    pub new: &'a Column,
}

impl<'a> Migration<'a> {
    /// Matches columns by field id. A table that was created again has new ids, so there by name.
    pub fn between(old: &'a Layout, new: &'a Layout, is_same_table: bool) -> Self {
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
        Migration { old, new, dropped, kept, added }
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
    pub fn reason_to_reload(&self) -> Option<String> {
        if self.changes_key() {
            return Some("its key changed".to_owned());
        }
        if let Some(kept) = self.rewritten().next() {
            return Some(format!("the values of `{}` changed their form", kept.new.name));
        }
        let dropped = self.dropped.first().filter(|_| !self.new.has_key())?;
        Some(format!("`{}` was dropped, which changes the hash of each row", dropped.name))
    }

    /// Whether a reload can update the rows in place, which spares what refers to them.
    pub fn can_keep_rows(&self) -> bool {
        self.new.has_key()
            && !self.changes_key()
            && self.rewritten().all(|kept| kept.old.kind.is_json() && kept.new.kind.is_json())
    }

    #[cfg(feature = "postgres")]
    pub fn drops(&self, table: &str) -> Vec<String> {
        let drop =
            |column: &&Column| format!("ALTER TABLE {table} DROP COLUMN {}", quoted(&column.name));
        self.dropped.iter().map(drop).collect()
    }

    pub fn additions(&self, table: &str, definitions: fn(&[&Column]) -> String) -> Vec<String> {
        let add =
            |column: &&Column| format!("ALTER TABLE {table} ADD COLUMN {}", definitions(&[column]));
        self.added.iter().map(add).collect()
    }

    /// By way of other names, so that two columns can swap theirs.
    pub fn renames(&self, table: &str) -> Vec<String> {
        let renamed = || self.kept.iter().filter(|kept| kept.old.name != kept.new.name);
        let aside = |kept: &Kept| format!("_iceberg_changes_renaming_{}", kept.new.field_id);
        let away = renamed().map(|kept| rename(table, &kept.old.name, &aside(kept)));
        away.chain(renamed().map(|kept| rename(table, &aside(kept), &kept.new.name))).collect_vec()
    }
}

pub(super) fn rename(table: &str, from: &str, to: &str) -> String {
    format!("ALTER TABLE {table} RENAME COLUMN {} TO {}", quoted(from), quoted(to))
}
