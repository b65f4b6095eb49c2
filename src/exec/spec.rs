//! What a query asks of a feed, and the work that its plan comes to.

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalSortExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{ExecutionPlan, Partitioning, PlanProperties};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::ChangesExec;
use super::explain::decisions;
use super::resources::parallelism;
use super::schedule::{Partitions, schedule};
use super::shuffle::{self, tagged_schema};
use crate::format::FileReader;
use crate::model::{Label, Metrics, Pairing, Result};
use crate::plan::{DeltaPlan, EqualityRun};
use crate::request::Query;
use crate::request::{Commit, Window};
use crate::storage::Files;
use crate::table::Layouts;

/// What an operator does with a step's rows. All but the first take part in a shuffle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Role {
    Everything,
    Read,
    Cancel,
    Pair,
    CancelAndPair,
}

impl Role {
    /// Whether its output is the feed's, rather than tagged rows.
    pub fn is_last(self) -> bool {
        !matches!(self, Role::Read | Role::Cancel)
    }
}

/// Everything that a process needs to run any partition of an operator, but for access to files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ExecSpec {
    pub table: String,
    pub query: Query,
    pub(super) role: Role,
    pub(super) layouts: Arc<Layouts>,
    /// The steps that have work.
    pub(super) commits: Vec<Commit>,
    pub(super) equality_runs: Vec<Arc<EqualityRun>>,
    pub(super) partitions: Partitions,
    /// The decisions that `EXPLAIN` shows.
    pub(super) decisions: Vec<(String, String)>,
}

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
        let table = window.table;
        let layouts = Arc::new(Layouts::of(&table.metadata));
        let reader = reader(table.files.clone(), layouts, context, u64::MAX);
        let pushdown = query.pushdown(super::label::wanted_sides(&query, &window.commits())?);
        let plan = crate::plan::plan(window, &query.output, &pushdown, &reader).await;
        let plan = &plan.map_err(|error| error.in_table(table.name()))?;
        let (files, count) = (&window.table.files, parallelism(context));
        let shuffle_over =
            context.session_config().options().optimizer.repartition_file_min_size as u64;
        let [whole, shuffled] = schedule(
            plan,
            &window.commits(),
            &query.output.columns,
            count,
            is_distributed.then_some(shuffle_over),
        );
        let decisions = decisions(&query, plan);
        let spec = |role: Role, partitions: Partitions| ExecSpec {
            table: plan.table.clone(),
            query: query.clone(),
            role,
            layouts: Arc::new(Layouts::of(&window.table.metadata)),
            commits: partitions
                .iter()
                .flatten()
                .map(|work| work.commit)
                .sorted_by_key(|c| c.ordinal)
                .dedup()
                .collect(),
            equality_runs: plan.equality_runs.iter().cloned().map(Arc::new).collect(),
            partitions,
            decisions: decisions
                .iter()
                .cloned()
                .chain((role == Role::Read).then(|| ("role".into(), "Read".into())))
                .collect(),
        };
        let uncounted = Files { metrics: Metrics::default(), ..files.clone() };
        Ok(Self {
            plan: plan.clone(),
            changes: ChangesExec::new(Arc::new(spec(Role::Everything, whole)), files.clone())?,
            shuffled: (!shuffled.is_empty())
                .then(|| shuffle::plan(spec(Role::Read, shuffled), uncounted, count))
                .transpose()?,
        })
    }

    /// Its plan, and its rows as one stream in apply order, computed on all cores.
    pub fn in_apply_order(
        self,
        context: Arc<TaskContext>,
    ) -> Result<(DeltaPlan, futures::stream::BoxStream<'static, Result<super::Ordered>>)> {
        let rows = self.changes.in_apply_order(self.plan.steps.len(), context)?;
        Ok((self.plan, rows))
    }

    pub fn into_operator(self) -> Result<Arc<dyn ExecutionPlan>> {
        let changes: Arc<dyn ExecutionPlan> = Arc::new(self.changes);
        Ok(UnionExec::try_new([changes].into_iter().chain(self.shuffled).collect())?)
    }
}

impl ExecSpec {
    /// In a feed, every partition has its steps in order, and in each step deletes first.
    pub(super) fn properties(&self, partitions: usize) -> Result<Arc<PlanProperties>> {
        let Query { output, projection, .. } = &self.query;
        let schema = if self.role.is_last() {
            Arc::new(output.schema().project(projection)?)
        } else {
            tagged_schema(&self.query)
        };
        // Format v1 gives every commit the sequence number 0.
        let versions_grow = self.commits.is_sorted_by(|a, b| a.sequence_number < b.sequence_number);
        let step = output
            .position(Label::Ordinal)
            .or(output.position(Label::Version).filter(|_| versions_grow));
        let change_type =
            output.position(Label::ChangeType).filter(|_| output.pairing == Pairing::None);
        let ordering = [step, change_type].into_iter().map_while(|column| {
            let at = projection
                .iter()
                .position(|other| Some(*other) == column && self.role.is_last())?;
            let options = SortOptions { descending: false, nulls_first: false };
            Some(PhysicalSortExpr::new(Arc::new(Column::new(schema.field(at).name(), at)), options))
        });
        let ordering = ordering.collect_vec();
        Ok(Arc::new(PlanProperties::new(
            EquivalenceProperties::new_with_orderings(schema, [ordering]),
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Incremental,
            Boundedness::Bounded,
        )))
    }
}

pub(super) fn reader(
    files: Files,
    layouts: Arc<Layouts>,
    context: &TaskContext,
    max_window_bytes: u64,
) -> FileReader {
    let consumer = MemoryConsumer::new("ChangesExec[pages]");
    let memory = Arc::new(consumer.register(context.memory_pool()));
    FileReader {
        files,
        layouts,
        batch_size: context.session_config().batch_size().max(1),
        max_window_bytes,
        memory,
    }
}
