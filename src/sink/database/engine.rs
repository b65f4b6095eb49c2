//! What differs between databases, behind one connection.

use async_trait::async_trait;
use uuid::Uuid;

use super::layout::{Column, Layout};
use super::migration::Migration;
use super::rows::Rows;
use super::target::{Target, TargetName};
use crate::model::Result;

/// The name of the constraint that marks a table as a replica. It outlasts a dump and a restore.
pub(super) const MARK_NAME: &str = "_iceberg_changes_replica";

pub(super) const POSITION_COLUMNS: &str = "(target text PRIMARY KEY, version integer NOT NULL, \
    source text NOT NULL, snapshot_id bigint, state text NOT NULL)";

/// What a database has under a name.
#[derive(Debug, PartialEq)]
pub(super) enum Occupant {
    Nothing,
    /// Its position has the same id, which tells it from a replica that once had its name.
    Replica {
        id: Uuid,
    },
    Other,
}

impl Occupant {
    /// A table whose mark is `check`, which is empty if it has none.
    pub fn marked(check: &str) -> Self {
        let id = check.split('\'').nth(1).and_then(|id| id.parse().ok());
        id.map_or(Occupant::Other, |id| Occupant::Replica { id })
    }
}

pub(super) fn mark(id: Uuid) -> String {
    format!("CONSTRAINT {MARK_NAME} CHECK ('{id}' <> '')")
}

/// A row of a query whose columns are all text, and never NULL.
pub(super) type TextRow = Vec<String>;

/// A connection. Dropping it rolls back.
#[async_trait]
pub(super) trait Engine: Send {
    /// The hidden column that tells equal rows apart.
    fn row_address(&self) -> &'static str;

    /// The function that writes any value as a literal.
    fn literal_function(&self) -> &'static str;

    fn check_names(&self, layout: &Layout) -> Result<()>;

    async fn resolve(&mut self, name: &TargetName) -> Result<Target>;

    async fn occupant(&mut self, target: &Target) -> Result<Occupant>;

    async fn schemas_with_positions(&mut self) -> Result<Vec<String>>;

    /// Starts a transaction once no other sync has one for `target`, and sees all that they
    /// committed. If it `is_first`, the table of positions is made too.
    async fn begin_writing(&mut self, target: &Target, is_first: bool) -> Result<()>;

    /// Starts a transaction that sees one state throughout, and writes only temporary tables.
    async fn begin_reading(&mut self) -> Result<()>;

    async fn commit(&mut self) -> Result<()>;

    /// Returns how many rows the statement changed.
    async fn execute(&mut self, statement: &str) -> Result<u64>;

    async fn query(&mut self, statement: &str, parameters: &[&str]) -> Result<Vec<TextRow>>;

    async fn create(&mut self, target: &Target, layout: &Layout, id: Uuid) -> Result<()>;

    /// The table is empty unless the migration [can keep its rows](Migration::can_keep_rows) or
    /// has [no reason to reload](Migration::reason_to_reload).
    async fn migrate(&mut self, target: &Target, migration: &Migration<'_>) -> Result<()>;

    /// Follows the first rows of a new table or a new key, since building an index is faster then.
    async fn index(&mut self, target: &Target, layout: &Layout) -> Result<()>;

    /// Makes an empty table for this transaction, to be joined on `key`, and returns its SQL name.
    async fn create_staging(
        &mut self,
        name: &str,
        columns: &[&Column],
        key: &[&Column],
    ) -> Result<String>;

    /// Tells the planner what a staging table holds.
    async fn analyze_staging(&mut self, table: &str, key: &[&Column]) -> Result<()>;

    async fn clear_staging(&mut self, table: &str) -> Result<()>;

    /// It may return before the rows are in, and fail in a later call.
    async fn insert(&mut self, table: &str, rows: &Rows) -> Result<()>;

    /// Waits until all inserted rows are in.
    async fn flush(&mut self) -> Result<()>;

    async fn close(self: Box<Self>);
}
