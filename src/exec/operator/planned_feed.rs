//! Plans a query's window, and makes the operators that run it.

use std::sync::Arc;

use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::union::UnionExec;
use futures::stream::BoxStream;
use itertools::Itertools;

use super::changes::{ChangesExec, Ordered};
use super::dynamic_filters::Replan;
use super::exec_spec::{ExecSpec, Role};
use super::explain::decisions;
use super::shuffle;
use crate::exec::emit::wanted_sides;
use crate::exec::runtime::parallelism;
use crate::exec::schedule::{Partitions, Schedule, schedule};
use crate::exec::source::file_reader;
use crate::model::{Metrics, Result};
use crate::plan::{DeltaPlan, plan};
use crate::request::{Query, Window};
use crate::storage::Files;
use crate::table::Layouts;

/// A planned feed, ready to run.
pub(crate) struct PlannedFeed {
    pub plan: DeltaPlan,
    changes: ChangesExec,
    /// The groups that are too large for one machine.
    shuffled: Option<Arc<dyn ExecutionPlan>>,
}

impl PlannedFeed {
    /// In one process all cores share a large group; `is_distributed` says that they cannot.
    pub async fn new(
        query: Query,
        window: &Window<'_>,
        context: &TaskContext,
        is_distributed: bool,
    ) -> Result<Self> {
        let (table, commits) = (window.table, window.commits());
        let layouts = Arc::new(Layouts::of(&table.metadata));
        let reader = file_reader(table.files.clone(), layouts.clone(), context, u64::MAX);
        let pushdown = query.pushdown(wanted_sides(&query, &commits)?);
        let plan = plan(window, &query.output, &pushdown, &reader).await;
        let plan =
            plan.map_err(|error| error.concealed_if(query.is_restricted).in_table(table.name()))?;

        let count = parallelism(context);
        let shuffle_over = context.session_config().options().optimizer.repartition_file_min_size;
        let shuffle_over = (is_distributed && !query.is_restricted).then_some(shuffle_over as u64);
        let Schedule { mut whole, shuffled } =
            schedule(&plan, &commits, &query.output.columns, count, shuffle_over);
        // `EXPLAIN` shows the number of partitions, which would tell that of the files.
        if query.is_restricted {
            whole.resize(count.max(whole.len()), vec![]);
        }
        let decisions = decisions(&query, &plan);
        let spec = |role: Role, partitions: Partitions| {
            let commits = partitions.iter().flatten().map(|work| work.commit);
            let mut decisions = decisions.clone();
            decisions.extend((role == Role::Read).then(|| ("role".into(), "Read".into())));
            ExecSpec {
                table: plan.table.clone(),
                query: query.clone(),
                role,
                layouts: layouts.clone(),
                commits: commits.sorted_by_key(|commit| commit.ordinal).dedup().collect(),
                equality_runs: plan.equality_runs.clone(),
                partitions,
                decisions,
            }
        };
        let changes =
            ChangesExec::new(Arc::new(spec(Role::Everything, whole)), table.files.clone())?;
        let uncounted = Files { metrics: Metrics::default(), ..table.files.clone() };
        let shuffled = (!shuffled.is_empty())
            .then(|| shuffle::plan(spec(Role::Read, shuffled), uncounted, count))
            .transpose()?;
        Ok(Self { plan, changes, shuffled })
    }

    /// Its plan, and its rows as one stream in apply order, computed on all cores.
    pub fn in_apply_order(
        self,
        context: Arc<TaskContext>,
    ) -> Result<(DeltaPlan, BoxStream<'static, Result<Ordered>>)> {
        let rows = self.changes.in_apply_order(self.plan.steps.len(), context)?;
        Ok((self.plan, rows))
    }

    /// What its partitions have to do, unless it is distributed.
    pub fn into_spec(self) -> Arc<ExecSpec> {
        self.changes.spec
    }

    /// Lets its operator take dynamic filters.
    pub fn with_replan(self, replan: Replan) -> Self {
        Self { changes: self.changes.with_replan(replan), ..self }
    }

    pub fn into_operator(self) -> Result<Arc<dyn ExecutionPlan>> {
        let changes: Arc<dyn ExecutionPlan> = Arc::new(self.changes);
        Ok(UnionExec::try_new([changes].into_iter().chain(self.shuffled).collect())?)
    }
}
