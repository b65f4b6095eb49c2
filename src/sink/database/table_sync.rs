//! What a caller asks of a sync.

use std::sync::Arc;
use std::time::Duration;

use datafusion::prelude::SessionContext;
use futures::FutureExt;
use futures::future::{BoxFuture, pending};
use parking_lot::Mutex;

use super::address::{Database, IfMissing};
use super::position::Request;
use super::replica::Replica;
use super::target::{POSITIONS, TargetName};
use super::verify::{Verification, verify};
use crate::catalog::TableSource;
use crate::feed::{ChangeFeed, ReplicaFeed};
use crate::model::{Bound, Compactions, Error, Result, default_retries};
use crate::sink::delivery::{CommitReport, Delivery, Ending};

/// Keeps a table of a [`Database`] equal to an Iceberg table. At every moment, a reader of the
/// database sees exactly some committed state of the table.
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
    source: TableSource,
    database: Database,
    into: Option<String>,
    request: Request,
    compactions: Compactions,
    to: Bound,
    poll_interval: Option<Duration>,
    retries: Option<usize>,
    may_adopt: bool,
    must_reload: bool,
    stop: BoxFuture<'static, ()>,
    report: Box<dyn FnMut(&CommitReport) + Send>,
    report_idle: Box<dyn FnMut() + Send>,
}

/// What one run of a [`TableSync`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SyncReport {
    /// The replica's name.
    pub target: String,
    /// The snapshot that it now equals; `None` for the empty table.
    pub snapshot_id: Option<i64>,
    /// How many transactions changed it.
    pub transactions: u64,
    /// How many rows they removed or added. An update counts as both.
    pub rows: u64,
    /// Whether it reached `to`, or was stopped.
    pub ending: Ending,
}

#[derive(Default)]
struct Totals {
    transactions: u64,
    rows: u64,
}

impl TableSync {
    /// A sync to the current snapshot, into a table that is named like `source`. Its primary key
    /// is the table's identifier fields, if there are any.
    pub fn new(source: impl Into<TableSource>, database: &Database) -> Self {
        TableSync {
            source: source.into(),
            database: database.clone(),
            into: None,
            request: Request::default(),
            compactions: Compactions::default(),
            to: Bound::Open,
            poll_interval: None,
            retries: None,
            may_adopt: false,
            must_reload: false,
            stop: pending().boxed(),
            report: Box::new(|_| {}),
            report_idle: Box::new(|| {}),
        }
    }

    /// Names the replica, as `NAME` or `SCHEMA.NAME`. Letter case is kept.
    pub fn with_into(mut self, name: impl Into<String>) -> Self {
        self.into = Some(name.into());
        self
    }

    /// Makes these columns the primary key.
    pub fn with_key(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.request.key = Some(columns.into_iter().map(Into::into).collect());
        self.request.ignores_identifier_fields = false;
        self
    }

    /// Gives the replica no primary key, whatever the table's identifier fields.
    pub fn without_key(mut self) -> Self {
        self.request.key = None;
        self.request.ignores_identifier_fields = true;
        self
    }

    /// Copies only these columns.
    pub fn with_columns(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.request.columns = Some(columns.into_iter().map(Into::into).collect());
        self
    }

    /// Copies only the rows where this SQL predicate is true.
    pub fn with_filter(mut self, predicate: impl Into<String>) -> Self {
        self.request.filter = Some(predicate.into());
        self
    }

    /// Sets whether commits that are labelled as compactions are read.
    pub fn with_compactions(mut self, compactions: Compactions) -> Self {
        self.compactions = compactions;
        self
    }

    /// Ends at `to`, or follows it.
    pub fn with_to(mut self, to: impl Into<Bound>) -> Self {
        self.to = to.into();
        self
    }

    /// Never ends, but waits for commits.
    pub fn with_follow(mut self, poll_interval: Duration) -> Self {
        self.poll_interval = Some(poll_interval);
        self
    }

    /// Retries a failure of a store, a catalog or the database up to `times` in a row. The default
    /// is 5, or 20 for a follower.
    pub fn with_retries(mut self, times: usize) -> Self {
        self.retries = Some(times);
        self
    }

    /// Takes over a replica whose table had another name or place.
    pub fn with_adopt(mut self) -> Self {
        self.may_adopt = true;
        self
    }

    /// Starts by loading every row again, which also allows another key, columns or filter.
    pub fn with_reload(mut self) -> Self {
        self.must_reload = true;
        self
    }

    /// Ends once `stop` is ready, and rolls back what is not committed by then.
    pub fn with_stop(mut self, stop: impl Future<Output = ()> + Send + 'static) -> Self {
        self.stop = stop.boxed();
        self
    }

    /// Calls `report` after each transaction.
    pub fn with_reports(mut self, report: impl FnMut(&CommitReport) + Send + 'static) -> Self {
        self.report = Box::new(report);
        self
    }

    /// Calls `report` after each poll that finds nothing new.
    pub fn with_idle_reports(mut self, report: impl FnMut() + Send + 'static) -> Self {
        self.report_idle = Box::new(report);
        self
    }

    /// Runs it with the stores, memory pool and caches of `ctx`. Dropping the future rolls back.
    pub async fn run(self, ctx: &SessionContext) -> Result<SyncReport> {
        let table = self.source.name().to_owned();
        self.deliver(ctx).await.map_err(|error| error.in_table(&table))
    }

    /// Changes nothing, but compares the replica with the table at the replica's position. The
    /// key, columns and filter are those that the replica was synced with.
    pub async fn verify(self, ctx: &SessionContext) -> Result<Verification> {
        let (table, name, retries) = (self.source.name().to_owned(), self.name(), self.retries());
        let (source, database) = (self.source, self.database);
        let comparing = async {
            let name = name?;
            let mut engine = database.connect(IfMissing::Fail).await?;
            let target = engine.resolve(&name).await?;
            let outcome =
                verify(ctx, engine.as_mut(), &target, source, &self.request, retries).await;
            engine.close().await;
            outcome
        };
        comparing.await.map_err(|error| error.in_table(&table))
    }

    fn name(&self) -> Result<TargetName> {
        let name = match &self.into {
            Some(into) => TargetName::parse(into)?,
            None => TargetName { schema: None, table: self.source.short_name()? },
        };
        if name.table.to_lowercase().starts_with(POSITIONS) {
            return Err(Error::invalid(format!(
                "a replica's name cannot start with `{POSITIONS}`"
            )));
        }
        Ok(name)
    }

    fn retries(&self) -> usize {
        self.retries.unwrap_or(default_retries(self.poll_interval.is_some()))
    }

    async fn deliver(mut self, ctx: &SessionContext) -> Result<SyncReport> {
        let (name, retries) = (self.name()?, self.retries());
        self.request.source = self.source.full_name()?;
        if let Bound::Named(branch) = &self.to {
            self.request.branch = Some(branch.clone());
        }
        let options = self.request.options().with_compactions(self.compactions);
        let mut feed = ChangeFeed::new(self.source, options).with_to(self.to);
        (feed.retries, feed.poll_interval) = (retries, self.poll_interval);
        let feed = ReplicaFeed::new(feed);
        let feed = if self.must_reload { feed.with_reload_first() } else { feed };

        let totals = Arc::new(Mutex::new(Totals::default()));
        let (counted, mut report) = (totals.clone(), self.report);
        let delivery = Delivery::new(feed)
            .with_merged_steps()
            .with_sink_retries(retries)
            .with_stop(self.stop)
            .with_idle_reports(self.report_idle)
            .with_reports(move |commit| {
                report(commit);
                let mut totals = counted.lock();
                totals.transactions += 1;
                totals.rows += commit.rows;
            });
        let mut replica = Replica::new(self.database, name.clone(), self.request, self.may_adopt);
        let ending = delivery.run(ctx, &mut replica).await?;
        let totals = totals.lock();
        Ok(SyncReport {
            target: replica.target.map_or(name.table, |target| target.to_string()),
            snapshot_id: replica.position.and_then(|position| position.cursor.snapshot_id),
            transactions: totals.transactions,
            rows: totals.rows,
            ending,
        })
    }
}
