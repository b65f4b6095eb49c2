//! A replica in a database.

use datafusion_iceberg_changes::{CommitReport, Database, Result, TableSync};
use pyo3::prelude::*;

use crate::engine::wait;
use crate::session::Session;
use crate::table::{Names, Table, poll_interval};

/// The table, and where its replica is.
#[derive(FromPyObject)]
pub struct Replica {
    table: Table,
    destination: String,
    into: Option<String>,
    retries: usize,
}

impl Replica {
    fn into_sync(self, session: &Session) -> Result<TableSync> {
        let database = Database::new(&self.destination)?;
        let sync =
            TableSync::new(self.table.source(session)?, &database).with_retries(self.retries);
        Ok(match self.into {
            Some(name) => sync.with_into(name),
            None => sync,
        })
    }
}

#[derive(FromPyObject)]
pub struct SyncOptions {
    end: Option<String>,
    key: Option<Names>,
    no_key: bool,
    columns: Option<Names>,
    filter: Option<String>,
    compactions: String,
    /// In seconds. Without one, it ends when it has caught up.
    poll_interval: Option<f64>,
    adopt: bool,
    reload: bool,
}

impl SyncOptions {
    fn apply(self, sync: TableSync) -> Result<TableSync> {
        let mut sync =
            sync.with_to(self.end.as_deref()).with_compactions(self.compactions.parse()?);
        if let Some(key) = self.key {
            sync = sync.with_key(key.split()?);
        }
        if self.no_key {
            sync = sync.without_key();
        }
        if let Some(columns) = self.columns {
            sync = sync.with_columns(columns.split()?);
        }
        if let Some(filter) = self.filter {
            sync = sync.with_filter(filter);
        }
        if let Some(seconds) = self.poll_interval {
            sync = sync.with_follow(poll_interval(seconds)?);
        }
        if self.adopt {
            sync = sync.with_adopt();
        }
        Ok(if self.reload { sync.with_reload() } else { sync })
    }
}

/// Crosses as a dict.
#[derive(IntoPyObject)]
pub struct Synced {
    target: String,
    snapshot_id: Option<i64>,
    transactions: u64,
    rows: u64,
}

#[pyfunction]
pub fn sync(
    py: Python<'_>,
    session: &Session,
    replica: Replica,
    options: SyncOptions,
) -> PyResult<Synced> {
    let log = |commit: &CommitReport| {
        let CommitReport { steps, rows, elapsed, lag, .. } = commit;
        tracing::info!(
            snapshot_id = commit.cursor.snapshot_id,
            steps,
            rows,
            ?elapsed,
            ?lag,
            "committed"
        );
    };
    wait(py, async {
        let sync = options.apply(replica.into_sync(session)?)?.with_reports(log);
        let report = sync.run(session.ctx.get()?).await?;
        Ok(Synced {
            target: report.target,
            snapshot_id: report.snapshot_id,
            transactions: report.transactions,
            rows: report.rows,
        })
    })
}

/// Crosses as a dict.
#[derive(IntoPyObject)]
pub struct Verified {
    target: String,
    snapshot_id: Option<i64>,
    missing_rows: u64,
    extra_rows: u64,
    examples: Vec<String>,
}

#[pyfunction]
pub fn verify(py: Python<'_>, session: &Session, replica: Replica) -> PyResult<Verified> {
    wait(py, async {
        let found = replica.into_sync(session)?.verify(session.ctx.get()?).await?;
        Ok(Verified {
            target: found.target,
            snapshot_id: found.snapshot_id,
            missing_rows: found.missing_rows,
            extra_rows: found.extra_rows,
            examples: found.examples,
        })
    })
}
