//! The one version of each table that a query sees, however often it scans it.
//!
//! DataFusion tells a provider nothing about the query that scans it, so a query is told by:
//!
//! | When | By |
//! |---|---|
//! | [`sql`](crate::sql()) plans it | [`QueryTables::planning`]; its first run takes those tables over |
//! | it runs in a registered session | an analyzer rule, which hands its providers one `QueryTables` |
//! | it runs in another session | its [`Run`] |

use std::fmt;
use std::sync::{Arc, Weak};

use chrono::{DateTime, Utc};
use datafusion::catalog::Session;
use datafusion::physical_plan::ExecutionPlan;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::catalog::TableSource;
use crate::model::{Metrics, Result};
use crate::storage::Caches;
use crate::table::LoadedTable;

tokio::task_local! {
    static PLANNING: Arc<QueryTables>;
}

/// The tables that one query has loaded. In a session's config, those that its planning loaded.
#[derive(Default)]
pub(crate) struct QueryTables(Mutex<Vec<(TableSource, Arc<OnceCell<LoadedTable>>)>>);

impl QueryTables {
    /// Runs `planning`, and keeps the tables that it loads.
    pub async fn during<T>(self: Arc<Self>, planning: impl Future<Output = T>) -> T {
        PLANNING.scope(self, planning).await
    }

    /// Those of the query that this task plans, or else new ones.
    pub fn planning() -> Arc<Self> {
        PLANNING.try_with(Arc::clone).unwrap_or_default()
    }

    /// Takes `table` as the version of `source`, unless there is one.
    pub fn offer(&self, source: &TableSource, table: &LoadedTable) {
        self.version_of(source).set(table.clone()).ok();
    }

    /// The query's version of `source`, with counters of its own.
    pub async fn load(&self, source: &TableSource, session: &dyn Session) -> Result<LoadedTable> {
        if let Some(planned) = session.config().get_extension::<Self>() {
            self.0.lock().append(&mut planned.0.lock());
        }
        let version = self.version_of(source);
        let mut table = version.get_or_try_init(|| source.load(session)).await?.clone();
        table.name = source.name().to_owned();
        table.files.metrics = Metrics::default();
        // A catalog's table is loaded without a session while a query is planned.
        if let Some(caches) = session.config().get_extension::<Caches>() {
            table.files.caches = caches;
        }
        Ok(table)
    }

    fn version_of(&self, source: &TableSource) -> Arc<OnceCell<LoadedTable>> {
        let mut tables = self.0.lock();
        if let Some((_, version)) = tables.iter().find(|(other, _)| other.is_same_table(source)) {
            return version.clone();
        }
        let version = Arc::<OnceCell<_>>::default();
        tables.push((source.clone(), version.clone()));
        version
    }
}

impl fmt::Debug for QueryTables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("QueryTables")
    }
}

/// A query that may still be planning its scans, in a session that lacks the analyzer rule.
///
/// The scans of one query get states of one session with one start time. So do those of a kept
/// `DataFrame`'s next run, but by then the last run's operators have started or are gone.
#[derive(Default)]
pub(crate) struct Run {
    session_id: String,
    started: Option<DateTime<Utc>>,
    pub tables: Arc<QueryTables>,
    operators: Mutex<Vec<Weak<dyn ExecutionPlan>>>,
}

impl Run {
    pub fn of(session: &dyn Session) -> Arc<Self> {
        static RUNS: Mutex<Vec<Arc<Run>>> = Mutex::new(Vec::new());
        let mut runs = RUNS.lock();
        let is_scanning = |run: &Arc<Run>| Arc::strong_count(run) > 1;
        runs.retain(|run| is_scanning(run) || run.has_waiting_operators());

        let session_id = session.session_id().to_owned();
        let started = session.execution_props().query_execution_start_time;
        let is_this = |run: &&Arc<Run>| run.session_id == session_id && run.started == started;
        if let Some(run) = runs.iter().find(is_this) {
            return run.clone();
        }
        let run = Arc::new(Run { session_id, started, ..Default::default() });
        runs.push(run.clone());
        run
    }

    pub fn add(&self, operator: &Arc<dyn ExecutionPlan>) {
        self.operators.lock().push(Arc::downgrade(operator));
    }

    fn has_waiting_operators(&self) -> bool {
        let is_waiting = |operator: &Weak<dyn ExecutionPlan>| {
            let has_started = |operator: Arc<dyn ExecutionPlan>| {
                operator.metrics().and_then(|metrics| metrics.output_rows()).is_some()
            };
            operator.upgrade().is_some_and(|operator| !has_started(operator))
        };
        let operators = self.operators.lock();
        !operators.is_empty() && operators.iter().all(is_waiting)
    }
}
