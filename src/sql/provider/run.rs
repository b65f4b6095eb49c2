//! Tells which scans belong to one run of a query. DataFusion tells a provider nothing of that.
//!
//! The scans of a run are made in one task, with states of one session and one start time. So are
//! those of a cached plan's next run, but by then the last run's operators have started or are gone.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};

use chrono::{DateTime, Utc};
use datafusion::catalog::Session;
use datafusion::physical_plan::ExecutionPlan;
use parking_lot::Mutex;

use super::query_tables::QueryTables;

static RUNS: LazyLock<Mutex<HashMap<Key, Arc<Run>>>> = LazyLock::new(Mutex::default);

#[derive(PartialEq, Eq, Hash)]
struct Key {
    session_id: String,
    started: Option<DateTime<Utc>>,
    /// The address of what the analyzer gave the plan's providers.
    plan: Option<usize>,
    task: Option<tokio::task::Id>,
}

/// A query that may still be planning its scans.
#[derive(Default)]
pub(super) struct Run {
    pub tables: QueryTables,
    operators: Mutex<Vec<Weak<dyn ExecutionPlan>>>,
    /// Keeps the address in its key from being used again.
    _plan: Weak<QueryTables>,
}

impl Run {
    pub fn of(session: &dyn Session, plan: Option<&Arc<QueryTables>>) -> Arc<Self> {
        let started = session.execution_props().query_execution_start_time;
        // A wrapper may scan in a task of its own, so there the start time tells, if there is one.
        let task = tokio::task::try_id().filter(|_| plan.is_some() || started.is_none());
        let key = Key {
            session_id: session.session_id().to_owned(),
            started,
            plan: plan.map(|plan| Arc::as_ptr(plan).addr()),
            task,
        };
        let is_scanning = |run: &Arc<Run>| Arc::strong_count(run) > 1;
        let mut runs = RUNS.lock();
        runs.retain(|_, run| is_scanning(run) || run.has_operators());
        if let Some(run) = runs.get(&key).filter(|run| is_scanning(run) || !run.has_started()) {
            return run.clone();
        }
        let _plan = plan.map(Arc::downgrade).unwrap_or_default();
        let run = Arc::new(Run { _plan, ..Default::default() });
        runs.insert(key, run.clone());
        run
    }

    pub fn add(&self, operator: &Arc<dyn ExecutionPlan>) {
        self.operators.lock().push(Arc::downgrade(operator));
    }

    fn has_operators(&self) -> bool {
        let operators = self.operators.lock();
        !operators.is_empty() && operators.iter().all(|operator| operator.strong_count() > 0)
    }

    fn has_started(&self) -> bool {
        let operators = self.operators.lock();
        let mut metrics = operators.iter().filter_map(|operator| operator.upgrade()?.metrics());
        metrics.any(|metrics| metrics.output_rows().is_some())
    }
}
