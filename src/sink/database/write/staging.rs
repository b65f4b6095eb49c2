//! Applies the rows of steps to a replica, a set at a time.
//!
//! A step's removals come first, and wait in a temporary table. With a key, its additions then
//! wait in another, so that a key in both is an `UPDATE`. All other additions go straight in.

use arrow::array::{Array, AsArray, RecordBatch, StructArray};
use arrow::compute::{filter, is_not_null};
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;

use super::engine::Engine;
use super::layout::{Column, Layout};
use super::rows::{Rows, duplicate_key, shown};
use super::target::{Target, name_list, quoted};
use crate::model::{Error, Result};

pub(super) struct StepWriter {
    pub layout: Layout,
    /// The table's columns in the steps' rows.
    fields: Vec<NestedFieldRef>,
    table: String,
    staging: Option<Staging>,
    step: Counts,
}

/// The SQL names of the temporary tables.
#[derive(Clone)]
struct Staging {
    removed: String,
    /// Only with a key.
    added: Option<String>,
    is_used: bool,
}

#[derive(Default)]
struct Counts {
    removed: u64,
    staged_additions: u64,
    direct_additions: u64,
    /// Whether some removals are keys alone, which need not match a row.
    has_bare_keys: bool,
}

/// The rows in the column `side` of events: `before` or `after`.
pub(super) fn rows_on(side: &str, events: &RecordBatch) -> Result<Option<StructArray>> {
    let rows = events.column_by_name(side).ok_or_else(|| Error::bug("a replica got no events"))?;
    Ok(match rows.null_count() {
        nulls if nulls == rows.len() => None,
        0 => Some(rows.as_struct().clone()),
        _ => Some(filter(rows, &is_not_null(rows)?)?.as_struct().clone()),
    })
}

impl StepWriter {
    pub fn new(target: &Target, layout: Layout, fields: Vec<NestedFieldRef>) -> Self {
        StepWriter { layout, fields, table: target.sql(), staging: None, step: Counts::default() }
    }

    pub async fn write(&mut self, engine: &mut dyn Engine, events: &RecordBatch) -> Result<()> {
        if let Some(before) = rows_on("before", events)? {
            if self.step.direct_additions > 0 {
                return Err(Error::bug("a step's removals came after its additions"));
            }
            let bare_keys = events.column_by_name("_delete_key");
            self.step.has_bare_keys |= bare_keys.is_some_and(|keys| keys.null_count() < keys.len());
            self.step.removed += before.len() as u64;
            let rows = Rows::new(&before, &self.fields, &self.layout.identity(), &self.layout.key)?;
            let staging = self.staging(engine).await?;
            engine.insert(&staging.removed, &rows).await?;
        }
        if let Some(after) = rows_on("after", events)? {
            let rows = Rows::new(&after, &self.fields, &self.layout.all(), &self.layout.key)?;
            rows.check_no_key_is_null()?;
            let added = self.staging.as_ref().and_then(|staging| staging.added.as_ref());
            if let Some(added) = added.filter(|_| self.step.removed > 0) {
                self.step.staged_additions += rows.count as u64;
                engine.insert(added, &rows).await?;
            } else {
                self.step.direct_additions += rows.count as u64;
                engine.insert(&self.table, &rows).await?;
            }
        }
        Ok(())
    }

    /// Makes the step remove every row that it does not add again. The replica has a key.
    pub async fn remove_all(&mut self, engine: &mut dyn Engine) -> Result<()> {
        let removed = self.staging(engine).await?.removed;
        let (table, key) = (&self.table, name_list(&self.layout.identity()));
        self.step.removed +=
            engine.execute(&format!("INSERT INTO {removed} SELECT {key} FROM {table}")).await?;
        Ok(())
    }

    /// The temporary tables, without the rows of an earlier step.
    async fn staging(&mut self, engine: &mut dyn Engine) -> Result<Staging> {
        if let Some(staging) = &mut self.staging {
            if std::mem::take(&mut staging.is_used) {
                engine.clear_staging(&staging.removed).await?;
                if let Some(added) = &staging.added {
                    engine.clear_staging(added).await?;
                }
            }
            return Ok(staging.clone());
        }
        let (key, all) = (self.layout.identity(), self.layout.all());
        let removed = engine.create_staging("_iceberg_changes_removed", &key, &key).await?;
        let mut added = None;
        if self.layout.has_key() {
            added = Some(engine.create_staging("_iceberg_changes_added", &all, &key).await?);
        }
        Ok(self.staging.insert(Staging { removed, added, is_used: false }).clone())
    }

    pub async fn finish_step(&mut self, engine: &mut dyn Engine) -> Result<()> {
        engine.flush().await?;
        let step = std::mem::take(&mut self.step);
        let Some(staging) = self.staging.as_mut().filter(|_| step.removed > 0) else {
            return Ok(());
        };
        staging.is_used = true;
        let (table, layout, removed) = (&self.table, &self.layout, &staging.removed);
        engine.analyze_staging(removed, &layout.identity()).await?;
        let found = match &staging.added {
            Some(added) => Merge { table, layout, removed, added }.run(engine, &step).await?,
            None => delete_by_hash(engine, table, layout, removed).await?,
        };
        if found != step.removed && !step.has_bare_keys {
            let problem = format!(
                "the replica lacks {} of the rows to remove, so something else has changed it",
                step.removed.saturating_sub(found)
            );
            return Err(Error::NeedsFullReload(problem.into()));
        }
        Ok(())
    }
}

/// Deletes as many rows of each hash as were removed.
async fn delete_by_hash(
    engine: &mut dyn Engine,
    table: &str,
    layout: &Layout,
    removed: &str,
) -> Result<u64> {
    let (address, hash) = (engine.row_address(), name_list(&layout.identity()));
    // To SQLite, CROSS JOIN says which side to loop over.
    let statement = format!(
        "DELETE FROM {table} WHERE {address} IN (SELECT address FROM (\
            SELECT t.{address} AS address, r.copies, row_number() OVER (PARTITION BY r.hash) AS nth \
            FROM (SELECT {hash} AS hash, count(*) AS copies FROM {removed} GROUP BY 1) r \
            CROSS JOIN {table} t WHERE t.{hash} = r.hash\
         ) found WHERE nth <= copies)"
    );
    engine.execute(&statement).await
}

/// The staged rows of one step, for a replica with a key.
struct Merge<'a> {
    table: &'a str,
    layout: &'a Layout,
    removed: &'a str,
    added: &'a str,
}

impl Merge<'_> {
    /// Returns how many of the removed keys the replica had.
    async fn run(&self, engine: &mut dyn Engine, step: &Counts) -> Result<u64> {
        let Merge { table, layout, removed, added } = *self;
        let (key, all) = (name_list(&layout.identity()), name_list(&layout.all()));
        if step.staged_additions == 0 {
            let delete =
                format!("DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {removed})");
            return engine.execute(&delete).await;
        }
        engine.analyze_staging(added, &layout.identity()).await?;
        let is_gone = format!("NOT {}", self.exists(added, "r"));
        let gone = format!("SELECT {key} FROM {removed} r WHERE {is_gone}");
        let deleted =
            engine.execute(&format!("DELETE FROM {table} WHERE ({key}) IN ({gone})")).await?;
        let updated = engine.execute(&self.update()).await?;
        // If each addition updated a row of its own, none is new or a duplicate.
        if updated < step.staged_additions {
            self.refuse_any(engine, &format!("GROUP BY {key} HAVING count(*) > 1")).await?;
            let (was_removed, is_held) = (self.exists(removed, "a"), self.exists(table, "a"));
            self.refuse_any(engine, &format!("WHERE NOT {was_removed} AND {is_held}")).await?;
            let new = format!("SELECT {all} FROM {added} a WHERE NOT {is_held}");
            engine.execute(&format!("INSERT INTO {table} ({all}) {new}")).await?;
        }
        Ok(deleted + updated)
    }

    fn update(&self) -> String {
        let Merge { table, layout, removed, added } = *self;
        let key = layout.identity();
        let values = layout.all().into_iter().filter(|column| !key.contains(column)).collect_vec();
        let assign = |column: &&Column| format!("{0} = a.{0}", quoted(&column.name));
        let set = if values.is_empty() { &key } else { &values }.iter().map(assign).join(", ");
        let own_key = key.iter().map(|column| format!("t.{}", quoted(&column.name))).join(", ");
        format!(
            "UPDATE {table} AS t SET {set} FROM {added} a \
             WHERE {} AND ({own_key}) IN (SELECT {} FROM {removed})",
            self.same_key("t", "a"),
            name_list(&key)
        )
    }

    fn same_key(&self, one: &str, other: &str) -> String {
        let names = self.layout.identity().into_iter().map(|column| quoted(&column.name));
        names.map(|name| format!("{one}.{name} = {other}.{name}")).join(" AND ")
    }

    /// Whether `table` has the key of the row `alias`.
    fn exists(&self, table: &str, alias: &str) -> String {
        format!("EXISTS (SELECT 1 FROM {table} o WHERE {})", self.same_key("o", alias))
    }

    /// Fails with the first added key that `clause` finds.
    async fn refuse_any(&self, engine: &mut dyn Engine, clause: &str) -> Result<()> {
        let (key, literal) = (self.layout.identity(), engine.literal_function());
        let values =
            key.iter().map(|column| format!("{literal}({})", quoted(&column.name))).join(", ");
        // With a LIMIT, PostgreSQL would plan for an early match, and there is seldom any.
        let found = format!("SELECT {} FROM {} a {clause}", name_list(&key), self.added);
        let select =
            format!("WITH found AS MATERIALIZED ({found}) SELECT {values} FROM found LIMIT 1");
        let Some(row) = engine.query(&select, &[]).await?.pop() else { return Ok(()) };
        let key = key.iter().zip(&row).map(|(column, value)| shown(column, value)).join(", ");
        Err(duplicate_key(&format!("({key})")))
    }
}
