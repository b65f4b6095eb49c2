//! What a caller asks of a sync.

use std::time::Duration;

use datafusion::prelude::SessionContext;
use futures::FutureExt;

use super::member::{Member, SyncReport};
use super::scheduler::Scheduler;
use super::spec::{RunSpec, TableSpec};
use crate::catalog::TableSource;
use crate::model::{Bound, Compactions, Error, Result};
use crate::sink::database::pool::Database;
use crate::sink::database::verify::Verification;
use crate::sink::delivery::CommitReport;

/// Keeps a table of a [`Database`] equal to an Iceberg table. At every moment, a reader of the
/// database sees exactly some committed state of the table. For several tables, and wherever
/// foreign keys tie replicas, give these to a [`DatabaseSync`](crate::DatabaseSync).
///
/// ```
/// use datafusion::prelude::SessionContext;
/// use datafusion_iceberg_changes::{Database, TableSource, TableSync};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let url = format!("sqlite:///{}/replica.db", folder.path().display());
/// let table = TableSource::path("tests/fixtures/tables/copy_on_write/table");
/// let sync = TableSync::new(table, &Database::new(&url)?).with_into("people").with_key(["id"]);
/// let report = sync.run(&SessionContext::new()).await?;
/// assert_eq!((report.target.as_str(), report.transactions), ("people", 1));
/// # Ok(())
/// # }
/// ```
pub struct TableSync {
    pub(super) table: TableSpec,
    pub(super) run: RunSpec,
}

impl TableSync {
    /// A sync to the current snapshot, into a table that is named like `source`. Its primary key
    /// is the table's identifier fields, if there are any.
    pub fn new(source: impl Into<TableSource>, database: &Database) -> Self {
        TableSync { table: TableSpec::new(source.into()), run: RunSpec::new(database) }
    }

    /// Puts the replica in this schema, unless its name has one. A missing schema is created.
    pub fn with_schema(mut self, schema: impl Into<String>) -> Self {
        self.table.schema = Some(schema.into());
        self
    }

    /// Names the replica, as `NAME` or `SCHEMA.NAME`. Letter case is kept.
    pub fn with_into(mut self, name: impl Into<String>) -> Self {
        self.table.into = Some(name.into());
        self
    }

    /// Makes these columns the primary key.
    pub fn with_key(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.table.request.key = Some(columns.into_iter().map(Into::into).collect());
        self.table.request.ignores_identifier_fields = false;
        self
    }

    /// Gives the replica no primary key, whatever the table's identifier fields.
    pub fn without_key(mut self) -> Self {
        self.table.request.key = None;
        self.table.request.ignores_identifier_fields = true;
        self
    }

    /// Copies only these columns.
    pub fn with_columns(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.table.request.columns = Some(columns.into_iter().map(Into::into).collect());
        self
    }

    /// Copies only the rows where this SQL predicate is true.
    pub fn with_filter(mut self, predicate: impl Into<String>) -> Self {
        self.table.request.filter = Some(predicate.into());
        self
    }

    /// Sets whether commits that are labelled as compactions are read.
    pub fn with_compactions(mut self, compactions: Compactions) -> Self {
        self.table.compactions = compactions;
        self
    }

    /// Ends at `to`, or follows it.
    pub fn with_to(mut self, to: impl Into<Bound>) -> Self {
        self.table.to = to.into();
        self
    }

    /// Never ends, but waits for commits. After a failure it logs a warning and tries again, unless
    /// the retries are used up, or the first try shows a mistake in the request or the login.
    pub fn with_follow(mut self, poll_interval: Duration) -> Self {
        self.run.poll_interval = Some(poll_interval);
        self
    }

    /// Retries a failure of a store, a catalog or the database up to `times` in a row. The default
    /// is 5, or 20 for a follower.
    pub fn with_retries(mut self, times: usize) -> Self {
        self.table.retries = Some(times);
        self
    }

    /// Takes over a replica whose table had another name or place.
    pub fn with_adopt(mut self) -> Self {
        self.table.may_adopt = true;
        self
    }

    /// Starts by loading every row again, which also allows another key, columns or filter.
    pub fn with_reload(mut self) -> Self {
        self.table.must_reload = true;
        self
    }

    /// Ends once `stop` is ready, and rolls back what is not committed by then.
    pub fn with_stop(mut self, stop: impl Future<Output = ()> + Send + 'static) -> Self {
        self.run.stop = Some(stop.boxed());
        self
    }

    /// Calls `report` after each transaction.
    pub fn with_reports(mut self, report: impl FnMut(&CommitReport) + Send + 'static) -> Self {
        self.table.report = Box::new(report);
        self
    }

    /// Calls `report` after each poll that finds nothing new.
    pub fn with_idle_reports(mut self, report: impl FnMut() + Send + 'static) -> Self {
        self.table.report_idle = Box::new(report);
        self
    }

    /// Runs it with the stores, memory pool and caches of `ctx`. Dropping the future rolls back.
    pub async fn run(self, ctx: &SessionContext) -> Result<SyncReport> {
        let mut outcomes =
            Scheduler::new(self.run, vec![Member::new(self.table)], ctx).run().await?;
        outcomes.pop().ok_or_else(|| Error::bug("a table has no outcome"))?.result
    }

    /// Changes nothing, but compares the replica with the table at the replica's position. The
    /// key, columns and filter are those that the replica was synced with.
    pub async fn verify(self, ctx: &SessionContext) -> Result<Verification> {
        let outcome = self.table.verify(&self.run.database, ctx).await;
        self.run.database.close_idle().await;
        outcome
    }
}
