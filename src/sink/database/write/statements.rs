//! The statements that apply staged changes. A key that is both removed and added is an `UPDATE`.
//!
//! `t` is a row of the replica, `a` an addition and `r` a removal. SQLite has no statistics of the
//! staging table, so `IN` and `CROSS JOIN` tell it to loop over that one.

use itertools::Itertools;

use super::staged::{PLACE, Staged, assignments};
use crate::sink::database::replica::{name_list, quoted};

impl Staged {
    pub fn is_empty(&self) -> bool {
        self.removed == 0 && self.added == 0
    }

    pub fn has_updates(&self) -> bool {
        self.schema.has_key() && self.removed > 0 && self.added > 0
    }

    /// The condition on `t` that its key is among those that `select` gives.
    pub fn has_key_in(&self, select: &str) -> String {
        let names = self.schema.identity().into_iter().map(|column| quoted(&column.name));
        format!("({}) IN ({select})", names.map(|name| format!("t.{name}")).join(", "))
    }

    pub fn removed_keys(&self) -> String {
        format!("SELECT {} FROM {} r WHERE r.{PLACE} < 0", self.key(), self.staging)
    }

    /// Whether an addition has the key of the row `alias`, and meets `and_more`.
    pub fn is_added(&self, alias: &str, and_more: &str) -> String {
        let (staging, same_key) = (&self.staging, self.same_key("a", alias));
        format!("EXISTS (SELECT 1 FROM {staging} a WHERE a.{PLACE} > 0 AND {same_key} {and_more})")
    }

    /// The condition on `t` that a removal means it. Without a key, that is as many rows of each
    /// hash as were removed.
    pub fn is_hit(&self) -> String {
        if self.schema.has_key() {
            return self.has_key_in(&self.removed_keys());
        }
        let (Staged { table, staging, .. }, hash, address) =
            (self, self.key(), self.dialect.row_address);
        format!(
            "t.{address} IN (SELECT address FROM (\
                SELECT o.{address} AS address, r.copies, row_number() OVER (PARTITION BY r.hash) AS nth \
                FROM (SELECT {hash} AS hash, count(*) AS copies FROM {staging} WHERE {PLACE} < 0 GROUP BY 1) r \
                CROSS JOIN {table} o WHERE o.{hash} = r.hash\
             ) found WHERE nth <= copies)"
        )
    }

    /// The condition on `t` that it is removed, and not updated.
    pub fn is_gone(&self) -> String {
        if !self.has_updates() {
            return self.is_hit();
        }
        self.has_key_in(&format!("{} AND NOT {}", self.removed_keys(), self.is_added("r", "")))
    }

    pub fn delete(&self) -> Option<String> {
        (self.removed > 0)
            .then(|| format!("DELETE FROM {} AS t WHERE {}", self.table, self.is_gone()))
    }

    /// It leaves out the rows whose key the table `except` has.
    pub fn update(&self, except: Option<&str>) -> Option<String> {
        if !self.has_updates() {
            return None;
        }
        // 0.0 and -0.0 are one key to the database, and two values.
        let (key, mut set) = (self.schema.identity(), self.schema.values());
        let has_values = !set.is_empty();
        set.extend(key.into_iter().filter(|column| column.kind.is_float() || !has_values));
        let except = except.map(|except| {
            format!("AND NOT EXISTS (SELECT 1 FROM {except} e WHERE {})", self.same_key("e", "t"))
        });
        Some(format!(
            "UPDATE {} AS t SET {} FROM {} a WHERE a.{PLACE} > 0 AND {} AND {} {}",
            self.table,
            assignments(&set),
            self.staging,
            self.same_key("t", "a"),
            self.is_hit(),
            except.unwrap_or_default()
        ))
    }

    pub fn insert(&self) -> Option<String> {
        let (Staged { table, staging, .. }, all) = (self, name_list(&self.schema.all()));
        let is_new = if !self.has_updates() {
            String::new()
        } else if self.has_bare_keys {
            format!(
                "AND NOT EXISTS (SELECT 1 FROM {staging} r CROSS JOIN {table} t WHERE r.{PLACE} < 0 AND {} AND {})",
                self.same_key("r", "a"),
                self.same_key("t", "r")
            )
        } else {
            format!("AND NOT {}", self.is_removed("a"))
        };
        (self.added > 0).then(|| {
            format!("INSERT INTO {table} ({all}) SELECT {all} FROM {staging} a WHERE a.{PLACE} > 0 {is_new}")
        })
    }
}
