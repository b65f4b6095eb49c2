//! What a query asks of a feed, and the work that its plan comes to.

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalSortExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{ExecutionPlan, Partitioning, PlanProperties};
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::explain::decisions;
use super::filters::column_names;
use super::resources::parallelism;
use super::schedule::{Partitions, schedule};
use super::shuffle::{self, tagged_schema};
use super::{ChangesExec, Filters};
use crate::model::{Label, Metrics, Output, Pairing, Result};
use crate::plan::{Commit, DeltaPlan, EqualityRun, Window};
use crate::read::{Layouts, Reader, row_id_field};
use crate::storage::Files;

/// A feed with one query's filters, columns and limit pushed into it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Query {
    pub output: Output,
    /// All top-level columns of the table, which the `filter` option may read.
    pub table_columns: Vec<NestedFieldRef>,
    /// Indexes into the output schema.
    pub projection: Vec<usize>,
    pub limit: Option<usize>,
    /// Expressions need a codec of their own.
    #[serde(skip)]
    pub filters: Filters,
    #[serde(skip)]
    pub props: ExecutionProps,
}

impl Query {
    /// Plans the reads of `window`.
    pub async fn plan(&self, window: &Window<'_>, context: &TaskContext) -> Result<DeltaPlan> {
        let table = window.table;
        let layouts = Arc::new(Layouts::of(&table.metadata));
        let reader = reader(table.files.clone(), layouts, context, u64::MAX);
        crate::plan::plan(window, &self.output, &self.pushdown(&window.commits())?, &reader).await
    }

    /// The output columns that are selected or filtered on, in order.
    pub(super) fn needed_columns(&self) -> Vec<usize> {
        let schema = self.output.schema();
        let names = self.filters.conjuncts.iter().flat_map(|conjunct| column_names(&conjunct.expr));
        let filtered = names.filter_map(|name| schema.index_of(name).ok());
        filtered.chain(self.projection.iter().copied()).sorted().dedup().collect()
    }

    /// The table columns that a row needs if it is not compared with others.
    pub(super) fn streamed_columns(&self) -> Vec<NestedFieldRef> {
        let needed = self.needed_columns();
        let needs = |label| self.output.position(label).is_some_and(|at| needed.contains(&at));
        if needs(Label::Before) || needs(Label::After) {
            return self.output.columns.clone();
        }
        needed.iter().filter_map(|at| self.output.table_columns().get(*at)).cloned().collect()
    }

    /// The table columns that a row needs if it is: all watched ones, whatever is selected.
    pub(super) fn compared_columns(&self) -> Vec<NestedFieldRef> {
        let row_id = (self.output.pairing == Pairing::RowId).then(row_id_field);
        self.output.columns.iter().cloned().chain(row_id).collect()
    }
}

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
pub(crate) struct Job {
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
pub(crate) struct Operators {
    pub changes: ChangesExec,
    /// The groups that are too large for one machine.
    shuffled: Option<Arc<dyn ExecutionPlan>>,
}

impl Operators {
    /// In one process all cores share a large group; `is_distributed` says that they cannot.
    pub fn new(
        query: Query,
        window: &Window,
        plan: &DeltaPlan,
        context: &TaskContext,
        is_distributed: bool,
    ) -> Result<Self> {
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
        let job = |role: Role, partitions: Partitions| Job {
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
            changes: ChangesExec::new(Arc::new(job(Role::Everything, whole)), files.clone())?,
            shuffled: (!shuffled.is_empty())
                .then(|| shuffle::plan(job(Role::Read, shuffled), uncounted, count))
                .transpose()?,
        })
    }

    pub fn into_plan(self) -> Result<Arc<dyn ExecutionPlan>> {
        let changes: Arc<dyn ExecutionPlan> = Arc::new(self.changes);
        Ok(UnionExec::try_new([changes].into_iter().chain(self.shuffled).collect())?)
    }
}

impl Job {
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
) -> Reader {
    let consumer = MemoryConsumer::new("ChangesExec[pages]");
    let memory = Arc::new(consumer.register(context.memory_pool()));
    Reader {
        files,
        layouts,
        batch_size: context.session_config().batch_size().max(1),
        max_window_bytes,
        memory,
    }
}
