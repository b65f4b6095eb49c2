//! How far a cursor is behind its table.

use std::time::Duration;

use super::belonging::{check_not_ahead, is_of_table};
use super::format::Cursor;
use crate::model::Result;
use crate::table::LoadedTable;

/// How far a [`Cursor`] is behind its table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lag {
    /// The retained commits that it has not seen. A rollback alone counts as one.
    pub commits: usize,
    /// How long the oldest of them has waited. A quiet table is never behind.
    pub time: Duration,
}

impl Lag {
    /// The lag behind `branch`, or behind `main` if the table has no such branch.
    pub async fn of(cursor: &Cursor, table: &LoadedTable, branch: Option<&str>) -> Result<Self> {
        let followed = table.refs().find(|(name, to)| Some(*name) == branch && to.is_branch());
        let head = followed.map(|(_, to)| to.snapshot_id);
        let head = head.or(table.current_snapshot().map(|snapshot| snapshot.snapshot_id));
        if is_of_table(cursor, table) {
            check_not_ahead(cursor, table).map_err(|error| error.in_table(table.name()))?;
        }
        if head == cursor.snapshot_id {
            return Ok(Lag::default());
        }
        let commits = table.commits(cursor.snapshot_id, head).await?;
        let since = commits.first().map_or(table.last_updated_ms(), |oldest| oldest.timestamp_ms);
        let waited = chrono::Utc::now().timestamp_millis().saturating_sub(since);
        Ok(Lag {
            commits: commits.len().max(1),
            time: Duration::from_millis(waited.try_into().unwrap_or(0)),
        })
    }
}
