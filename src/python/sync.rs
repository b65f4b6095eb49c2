//! A replica in a database.

use datafusion_iceberg_changes::{
    CommitReport, Compactions, Database, DatabaseSync, Result, TablePattern, TableSource, TableSync,
};
use pyo3::prelude::*;

use crate::engine::wait;
use crate::errors::invalid;
use crate::session::Session;
use crate::table::{Names, Table, poll_interval};

/// Where replicas are.
#[derive(Clone, FromPyObject)]
pub struct Destination {
    url: String,
    into: Option<String>,
    schema: Option<String>,
    retries: usize,
}

impl Destination {
    fn sync_of(&self, table: TableSource, database: &Database) -> TableSync {
        let mut sync = TableSync::new(table, database).with_retries(self.retries);
        if let Some(name) = &self.into {
            sync = sync.with_into(name);
        }
        match &self.schema {
            Some(schema) => sync.with_schema(schema),
            None => sync,
        }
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
    atomic: bool,
    connections: Option<usize>,
}

impl SyncOptions {
    /// What gives each table the options that are its own.
    fn for_tables(self) -> Result<impl Fn(TableSync) -> TableSync + Clone + Send + 'static> {
        let SyncOptions { end, key, no_key, columns, filter, compactions, adopt, reload, .. } =
            self;
        let (key, columns) =
            (key.map(Names::split).transpose()?, columns.map(Names::split).transpose()?);
        let compactions: Compactions = compactions.parse()?;
        Ok(move |sync: TableSync| {
            let mut sync = sync.with_to(end.as_deref()).with_compactions(compactions);
            if let Some(key) = &key {
                sync = sync.with_key(key);
            }
            if no_key {
                sync = sync.without_key();
            }
            if let Some(columns) = &columns {
                sync = sync.with_columns(columns);
            }
            if let Some(filter) = &filter {
                sync = sync.with_filter(filter);
            }
            if adopt {
                sync = sync.with_adopt();
            }
            if reload { sync.with_reload() } else { sync }
        })
    }
}

fn log_commits_of(table: String) -> impl FnMut(&CommitReport) + Send + 'static {
    move |commit| {
        let CommitReport { steps, rows, elapsed, lag, .. } = commit;
        let snapshot_id = commit.cursor.snapshot_id;
        tracing::info!(snapshot_id, steps, rows, ?elapsed, ?lag, %table, "committed");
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

/// Returns whether any of `tables` was a pattern, and the reports. The first failure is raised once
/// all tables have ended.
#[pyfunction]
pub fn sync(
    py: Python<'_>,
    session: &Session,
    tables: Vec<Table>,
    destination: Destination,
    options: SyncOptions,
) -> PyResult<(bool, Vec<Synced>)> {
    wait(py, async {
        let mut database = Database::new(&destination.url)?;
        if let Some(count) = options.connections {
            database = database.with_connections(count);
        }
        let mut sync = DatabaseSync::new(&database).with_retries(destination.retries);
        if let Some(seconds) = options.poll_interval {
            sync = sync.with_follow(poll_interval(seconds)?);
        }
        if options.atomic {
            sync = sync.with_atomic();
        }
        let sources = tables.into_iter().map(|table| table.source(session));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        let has_pattern = sources.iter().any(|source| TablePattern::of(source).is_some());
        if destination.into.is_some() && (has_pattern || sources.len() > 1) {
            return Err(invalid("`into` names one replica; for several tables, use `schema`"));
        }
        let with_options = options.for_tables()?;
        let sync_of = move |table: TableSource| {
            let log = log_commits_of(table.name().to_owned());
            with_options(destination.sync_of(table, &database)).with_reports(log)
        };
        for source in sources {
            sync = match TablePattern::of(&source) {
                Some(pattern) => sync.with_pattern(pattern, sync_of.clone()),
                None => sync.with_table(sync_of(source)),
            };
        }
        let mut reports = Vec::new();
        for outcome in sync.run(session.ctx.get()?).await? {
            let report = outcome.result?;
            reports.push(Synced {
                target: report.target,
                snapshot_id: report.snapshot_id,
                transactions: report.transactions,
                rows: report.rows,
            });
        }
        Ok((has_pattern, reports))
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
pub fn verify(
    py: Python<'_>,
    session: &Session,
    table: Table,
    destination: Destination,
) -> PyResult<Verified> {
    wait(py, async {
        let sync = destination.sync_of(table.source(session)?, &Database::new(&destination.url)?);
        let found = sync.verify(session.ctx.get()?).await?;
        Ok(Verified {
            target: found.target,
            snapshot_id: found.snapshot_id,
            missing_rows: found.missing_rows,
            extra_rows: found.extra_rows,
            examples: found.examples,
        })
    })
}
