//! A replica's changes in a temporary table, and their reduction to what must be written.
//!
//! Each row has a place in the order of changes, which is negative for a removal. Step `n` has
//! `3n + 1` for a row that it removes, `3n + 2` for a bare key, and `3n + 3` for a row that it adds.
//! A bare key removes every row that has it, of which there may be none.

use std::sync::Arc;

use arrow::array::{Array, Int32Array, RecordBatch};
use itertools::Itertools;

use crate::feed::FeedStep;
use crate::model::{Error, Result};
use crate::sink::database::connection::{Attachments, Connection, SqlDialect};
use crate::sink::database::replica::{
    Column, ColumnValues, ReplicaSchema, Rows, Target, ValueKind, duplicate_key, events_with,
    name_list, quoted, shown,
};

pub(super) const PLACE: &str = "_iceberg_changes_place";

pub(super) struct Staged {
    pub target: Target,
    pub schema: ReplicaSchema,
    pub dialect: &'static SqlDialect,
    /// The SQL names of the replica and of the temporary table.
    pub table: String,
    pub staging: String,
    pub removed: u64,
    pub added: u64,
    /// Whether a removal need not match a row.
    pub has_bare_keys: bool,
    pub attachments: Attachments,
    /// Which of the transaction's tasks it is of.
    pub task: usize,
}

fn place_column() -> Column {
    Column { field_id: i32::MIN, name: PLACE.to_owned(), kind: ValueKind::Int }
}

impl Staged {
    pub async fn create(
        connection: &mut dyn Connection,
        target: &Target,
        schema: &ReplicaSchema,
        task: usize,
    ) -> Result<Self> {
        let place = place_column();
        let columns = [schema.all(), vec![&place]].concat();
        Ok(Staged {
            staging: connection.create_staging(&columns, &schema.identity()).await?,
            table: target.sql(),
            target: target.clone(),
            schema: schema.clone(),
            dialect: connection.dialect(),
            removed: 0,
            added: 0,
            has_bare_keys: false,
            attachments: Attachments::default(),
            task,
        })
    }

    /// Stages the removals among `events`, which are of the step `number`, counted from 0.
    pub async fn remove(
        &mut self,
        connection: &mut dyn Connection,
        events: &RecordBatch,
        (number, step): (i32, &FeedStep),
    ) -> Result<()> {
        let Some((events, before)) = events_with("before", events)? else {
            return Ok(());
        };
        let bare_keys = events.column_by_name("_delete_key");
        let is_bare = |row| bare_keys.is_some_and(|keys| keys.is_valid(row));
        self.has_bare_keys |= (0..before.len()).any(is_bare);
        self.removed += before.len() as u64;
        let mut rows =
            Rows::new(&before, &step.columns, &self.schema.identity(), &self.schema.key)?;
        // Rows of one shape need one statement, however many steps there are.
        if number > 0 || step.steps_left > 0 {
            rows = rows.padded_to(&self.schema.all());
        }
        let places = (0..before.len()).map(|row| -(3 * number + 1 + i32::from(is_bare(row))));
        self.stage(connection, rows, Int32Array::from_iter_values(places)).await
    }

    pub async fn add(
        &mut self,
        connection: &mut dyn Connection,
        rows: Rows,
        number: i32,
    ) -> Result<()> {
        self.added += rows.count as u64;
        let places = Int32Array::from_value(3 * number + 3, rows.count);
        self.stage(connection, rows, places).await
    }

    async fn stage(
        &self,
        connection: &mut dyn Connection,
        mut rows: Rows,
        places: Int32Array,
    ) -> Result<()> {
        rows.columns.push(ColumnValues::new(&place_column(), Arc::new(places)));
        connection.insert(&self.staging, rows).await
    }

    pub async fn analyze(&self, connection: &mut dyn Connection) -> Result<()> {
        let place = place_column();
        connection
            .analyze_staging(&self.staging, &[self.schema.identity(), vec![&place]].concat())
            .await
    }

    /// Leaves only what several steps amount to.
    pub async fn net(&mut self, connection: &mut dyn Connection) -> Result<()> {
        if self.removed == 0 {
            return Ok(());
        }
        if self.schema.has_key() {
            self.keep_last_of_each_key(connection).await?;
        } else {
            self.cancel_equal_rows(connection).await?;
        }
        self.recount(connection).await
    }

    async fn keep_last_of_each_key(&mut self, connection: &mut dyn Connection) -> Result<()> {
        let Staged { table, staging, dialect, .. } = &*self;
        let (key, address) = (self.key(), dialect.row_address);
        let names =
            self.schema.identity().into_iter().map(|column| quoted(&column.name)).collect_vec();
        let aliased =
            names.iter().enumerate().map(|(at, name)| format!("{name} AS k{at}")).join(", ");
        let aliases = (0..names.len()).map(|at| format!("k{at}")).join(", ");
        let is_held =
            names.iter().enumerate().map(|(at, name)| format!("t.{name} = k.k{at}")).join(" AND ");
        let changes = format!(
            "SELECT {address} AS address, {aliased}, {PLACE} AS place, \
                max(-{PLACE}) OVER same AS last_removal, \
                max(CASE WHEN -{PLACE} % 3 = 2 THEN -{PLACE} ELSE 0 END) OVER same AS last_bare \
             FROM {staging} WINDOW same AS (PARTITION BY {key})"
        );
        // A key's last removal must leave no row with it, or else an earlier one would be lost.
        let unsettled = format!(
            "(SELECT {aliases}, max(last_bare) AS last_bare, sum(CASE \
                WHEN abs(place) <= last_bare OR abs(place) > last_removal THEN 0 \
                WHEN place > 0 THEN 1 ELSE -1 END) AS balance \
              FROM ({changes}) c WHERE last_removal > 0 GROUP BY {aliases}) k \
             WHERE balance + CASE WHEN last_bare > 0 THEN 0 \
                ELSE (SELECT count(*) FROM {table} t WHERE {is_held}) END <> 0"
        );
        if connection.count(&unsettled).await? > 0 {
            let problem =
                "a key was a duplicate for a while, or something else has changed the replica";
            return Err(Error::NeedsFullReload(problem.to_owned().into()));
        }
        let undone = format!("SELECT address FROM ({changes}) c WHERE abs(place) < last_removal");
        connection.execute(&format!("DELETE FROM {staging} WHERE {address} IN ({undone})")).await?;
        self.has_bare_keys = true;
        Ok(())
    }

    async fn cancel_equal_rows(&self, connection: &mut dyn Connection) -> Result<()> {
        let (staging, hash, address) = (&self.staging, self.key(), self.dialect.row_address);
        let cancel = format!(
            "DELETE FROM {staging} WHERE {address} IN (SELECT address FROM (\
                SELECT {address} AS address, row_number() OVER (PARTITION BY {hash}, {PLACE} > 0) AS nth, \
                    sum(CASE WHEN {PLACE} > 0 THEN 1 ELSE 0 END) OVER same AS added, \
                    count(*) OVER same AS total \
                FROM {staging} WINDOW same AS (PARTITION BY {hash})\
             ) counted WHERE nth <= added AND nth <= total - added)"
        );
        connection.execute(&cancel).await.map(drop)
    }

    async fn recount(&mut self, connection: &mut dyn Connection) -> Result<()> {
        let staging = &self.staging;
        self.added = connection.count(&format!("{staging} WHERE {PLACE} > 0")).await?;
        self.removed = connection.count(&format!("{staging} WHERE {PLACE} < 0")).await?;
        self.analyze(connection).await
    }

    /// Fails if a key is added twice.
    pub async fn refuse_twins(&self, connection: &mut dyn Connection) -> Result<()> {
        self.refuse_any(connection, &format!("GROUP BY {} HAVING count(*) > 1", self.key())).await
    }

    /// Fails if a key is added that the replica has, and keeps. It has not been written yet.
    pub async fn refuse_held_keys(&self, connection: &mut dyn Connection) -> Result<()> {
        let is_held =
            format!("EXISTS (SELECT 1 FROM {} t WHERE {})", self.table, self.same_key("t", "a"));
        self.refuse_any(connection, &format!("AND NOT {} AND {is_held}", self.is_removed("a")))
            .await
    }

    /// Fails with the first added key that `clause` finds.
    async fn refuse_any(&self, connection: &mut dyn Connection, clause: &str) -> Result<()> {
        if !self.schema.has_key() {
            return Ok(());
        }
        let (key, literal) = (self.schema.identity(), self.dialect.literal_function);
        let values =
            key.iter().map(|column| format!("{literal}({})", quoted(&column.name))).join(", ");
        // With a LIMIT, PostgreSQL would plan for an early match, and there is seldom any.
        let found =
            format!("SELECT {} FROM {} a WHERE {PLACE} > 0 {clause}", self.key(), self.staging);
        let select =
            format!("WITH found AS MATERIALIZED ({found}) SELECT {values} FROM found LIMIT 1");
        let Some(row) = connection.query(&select, &[]).await?.pop() else { return Ok(()) };
        let key = key.iter().zip(&row).map(|(column, value)| shown(column, value)).join(", ");
        Err(duplicate_key(&format!("({key})")))
    }

    pub fn blame_triggers(&self) -> Error {
        Error::destination(format!(
            "a trigger or rule of `{}` (`{}`) skips or changes rows, so it would not equal its \
             table; let that pass every row as it is, and keep your own values in columns that you add",
            self.target,
            self.attachments.triggers.iter().format("`, `")
        ))
    }

    /// The names of the columns by which a row is found.
    pub fn key(&self) -> String {
        name_list(&self.schema.identity())
    }

    pub fn same_key(&self, one: &str, other: &str) -> String {
        let names = self.schema.identity().into_iter().map(|column| quoted(&column.name));
        names.map(|name| format!("{one}.{name} = {other}.{name}")).join(" AND ")
    }

    pub fn same_values(&self, one: &str, other: &str, columns: &[&Column]) -> String {
        let row = |alias: &str| {
            let exact = |column: &&Column| {
                (self.dialect.exact)(&column.kind, format!("{alias}.{}", quoted(&column.name)))
            };
            columns.iter().map(exact).join(", ")
        };
        format!("(({}) IS NOT DISTINCT FROM ({}))", row(one), row(other))
    }

    pub fn same_row(&self, one: &str, other: &str) -> String {
        format!(
            "{} AND {}",
            self.same_key(one, other),
            self.same_values(one, other, &self.schema.all())
        )
    }

    /// Whether the key of the row `alias` is among the removals.
    pub fn is_removed(&self, alias: &str) -> String {
        format!(
            "EXISTS (SELECT 1 FROM {} r WHERE r.{PLACE} < 0 AND {})",
            self.staging,
            self.same_key("r", alias)
        )
    }
}

/// Sets `columns` to those of the row `a`.
pub(super) fn assignments(columns: &[&Column]) -> String {
    columns.iter().map(|column| format!("{0} = a.{0}", quoted(&column.name))).join(", ")
}
