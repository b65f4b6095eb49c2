//! What a caller asks of a sync of many tables.

use std::time::Duration;

use datafusion::prelude::SessionContext;
use futures::FutureExt;
use futures::future::join_all;

use super::listing::no_match;
use super::member::{Member, TableOutcome};
use super::scheduler::Scheduler;
use super::spec::{PatternSpec, RunSpec, TableSpec};
use super::table_sync::TableSync;
use crate::catalog::{TablePattern, TableSource};
use crate::model::{Error, Result};
use crate::sink::database::pool::Database;
use crate::sink::database::verify::Verification;

/// Keeps many replicas in one [`Database`]. Those that foreign keys tie are written in one
/// transaction, at versions that their tables all had at one moment. One table's failure stops
/// only those that are written with it.
///
/// ```
/// use datafusion::prelude::SessionContext;
/// use datafusion_iceberg_changes::{Database, DatabaseSync, TableSource, TableSync};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let url = format!("sqlite:///{}/replica.db", folder.path().display());
/// let database = Database::new(&url)?;
/// let mut sync = DatabaseSync::new(&database).with_atomic();
/// for name in ["appends", "copy_on_write"] {
///     let table = TableSource::path(format!("tests/fixtures/tables/{name}/table"));
///     sync = sync.with_table(TableSync::new(table, &database).with_into(name));
/// }
/// for outcome in sync.run(&SessionContext::new()).await? {
///     assert_eq!(outcome.result?.transactions, 1);
/// }
/// # Ok(())
/// # }
/// ```
pub struct DatabaseSync {
    tables: Vec<Result<TableSpec>>,
    run: RunSpec,
}

impl DatabaseSync {
    /// A sync of no table yet.
    pub fn new(database: &Database) -> Self {
        DatabaseSync { tables: Vec::new(), run: RunSpec::new(database) }
    }

    /// Adds a table, with its own options and reports. It must be for a clone of the same
    /// [`Database`], and leave following and stopping to this value.
    pub fn with_table(mut self, table: TableSync) -> Self {
        self.tables.push(as_member(table, &self.run.database));
        self
    }

    /// Adds each table that matches `pattern`, as `sync_of` makes it, unless
    /// [`with_table`](Self::with_table) has it. A follower takes up new ones. One that leaves the
    /// catalog keeps its replica, with a warning.
    pub fn with_pattern(
        mut self,
        pattern: TablePattern,
        mut sync_of: impl FnMut(TableSource) -> TableSync + Send + 'static,
    ) -> Self {
        let database = self.run.database.clone();
        let spec_of = Box::new(move |table| as_member(sync_of(table), &database));
        self.run.patterns.push(PatternSpec { pattern, spec_of });
        self
    }

    /// Writes all the replicas in one transaction, as if foreign keys tied them.
    pub fn with_atomic(mut self) -> Self {
        self.run.is_atomic = true;
        self
    }

    /// As [`TableSync::with_retries`], for listing patterns and for the tables that do not say.
    pub fn with_retries(mut self, times: usize) -> Self {
        self.run.retries = Some(times);
        self
    }

    /// Never ends, but waits for commits. A table that fails is tried again, at its next commit and
    /// on a backoff. The run gives up only when every table has used its retries, or has shown at
    /// its first try a mistake in the request or the login.
    pub fn with_follow(mut self, poll_interval: Duration) -> Self {
        self.run.poll_interval = Some(poll_interval);
        self
    }

    /// Ends once `stop` is ready, and rolls back what is not committed by then.
    pub fn with_stop(mut self, stop: impl Future<Output = ()> + Send + 'static) -> Self {
        self.run.stop = Some(stop.boxed());
        self
    }

    /// Calls `report` in place of logging a warning, with the names of the tables that have failed
    /// together and their error. It is not called when that ends a run of one table.
    pub fn with_failure_reports(
        mut self,
        report: impl FnMut(&[&str], &Error) + Send + 'static,
    ) -> Self {
        self.run.report_failure = Box::new(report);
        self
    }

    /// Runs it with the stores, memory pool and caches of `ctx`. Dropping the future rolls back.
    ///
    /// Each table has an outcome of its own. The call itself fails if a pattern cannot be listed,
    /// or matches nothing in a run that does not follow.
    pub async fn run(self, ctx: &SessionContext) -> Result<Vec<TableOutcome>> {
        let members =
            self.tables.into_iter().map(|table| table.map(Member::new)).collect::<Result<_>>()?;
        Scheduler::new(self.run, members, ctx).run().await
    }

    /// As [`TableSync::verify`], for each table.
    pub async fn verify(self, ctx: &SessionContext) -> Result<Vec<TableOutcome<Verification>>> {
        let mut tables = self.tables.into_iter().collect::<Result<Vec<_>>>()?;
        let RunSpec { database, patterns, retries, .. } = self.run;
        for PatternSpec { pattern, mut spec_of } in patterns {
            let found = pattern.tables().await?;
            if found.is_empty() {
                return Err(no_match(&pattern));
            }
            for table in found {
                let name = table.full_name().ok();
                if tables.iter().all(|known| known.source.full_name().ok() != name) {
                    tables.push(spec_of(table)?);
                }
            }
        }
        let mut comparisons = Vec::new();
        for mut spec in tables {
            spec.retries = spec.retries.or(retries);
            let table = spec.source.name().to_owned();
            comparisons.push(
                spec.verify(&database, ctx).map(|result| TableOutcome { table, result }).boxed(),
            );
        }
        let outcomes = join_all(comparisons).await;
        database.close_idle().await;
        Ok(outcomes)
    }
}

fn as_member(TableSync { table, run }: TableSync, database: &Database) -> Result<TableSpec> {
    let problem = if !run.database.is_clone_of(database) {
        "its `TableSync` must have a clone of the `Database` of the `DatabaseSync`"
    } else if run.poll_interval.is_some() || run.stop.is_some() {
        "call `with_follow` and `with_stop` on the `DatabaseSync`, not on its tables"
    } else {
        return Ok(table);
    };
    Err(Error::invalid(problem).in_table(table.source.name()))
}
