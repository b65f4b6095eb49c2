//! Runs plans, and holds their rows for later ones. Rows that do not fit in memory spill.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::provider_as_source;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::{EmptyRelation, Expr, LogicalPlan, TableScan, TableType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use futures::future::try_join;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;

use crate::exec::{ChangesExec, Differ, SpillBuffer, compacted, with_spilling};
use crate::model::{Error, Metrics, Result, Side, Sides, batch_of};
use crate::view::node;

pub(super) type Batches = BoxStream<'static, Result<RecordBatch>>;

/// The operators that have read tables, for their metrics.
pub(super) type Reads = Arc<Mutex<Vec<Arc<dyn ExecutionPlan>>>>;

pub(super) struct Stages {
    pub state: SessionState,
    pub context: Arc<TaskContext>,
    pub differ: Differ,
    reads: Reads,
    is_distributed: bool,
}

/// The rows of a plan that has run.
#[derive(Clone)]
pub(super) struct Held {
    pub rows: SpillBuffer,
    pub schema: SchemaRef,
    /// Reads them.
    pub plan: LogicalPlan,
}

impl Stages {
    pub fn new(
        state: SessionState,
        context: Arc<TaskContext>,
        metrics: Metrics,
        reads: Reads,
        is_distributed: bool,
    ) -> Self {
        let differ = Differ::new(context.clone(), metrics);
        Self { state, differ, context, reads, is_distributed }
    }

    /// The rows of `plan`, as columns of `schema`.
    pub async fn stream(&self, plan: LogicalPlan, schema: &SchemaRef) -> Result<Batches> {
        self.stream_in(self.context.clone(), plan, schema).await
    }

    pub async fn stream_in(
        &self,
        context: Arc<TaskContext>,
        plan: LogicalPlan,
        schema: &SchemaRef,
    ) -> Result<Batches> {
        if is_empty(&plan) {
            return Ok(stream::empty().boxed());
        }
        let planner = DefaultPhysicalPlanner::default();
        let mut operator = planner.create_physical_plan(&plan, &self.state).await?;
        if !self.is_distributed {
            operator = with_spilling(operator)?;
        }
        operator.apply(|node| {
            let mut reads = self.reads.lock();
            if node.is::<ChangesExec>() && !reads.iter().any(|known| Arc::ptr_eq(known, node)) {
                reads.push(node.clone());
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        let schema = schema.clone();
        let batches = execute_stream(operator, context)?.map(move |batch| {
            // The plan owns the memory of the rows that it reads.
            let _ = &plan;
            conformed(&batch?, &schema)
        });
        Ok(batches.boxed())
    }

    /// The rows of `plan`, or the first few more than `most`.
    pub async fn fill(
        &self,
        plan: LogicalPlan,
        schema: &SchemaRef,
        most: usize,
    ) -> Result<SpillBuffer> {
        let (mut batches, rows) = (self.stream(plan, schema).await?, self.differ.buffer());
        while rows.rows() <= most
            && let Some(batch) = batches.try_next().await?
        {
            rows.push(compacted(&batch)?).await?;
        }
        Ok(rows)
    }

    pub async fn fill_both(
        &self,
        plans: Sides<LogicalPlan>,
        schema: &SchemaRef,
    ) -> Result<Sides<SpillBuffer>> {
        let fill = |plan| self.fill(plan, schema, usize::MAX);
        let (deletes, inserts) = try_join(fill(plans.deletes), fill(plans.inserts)).await?;
        Ok(Sides { deletes, inserts })
    }

    pub async fn hold(&self, plan: LogicalPlan, schema: &SchemaRef) -> Result<Held> {
        Held::new(self.fill(plan, schema, usize::MAX).await?, schema).await
    }

    /// The rows that only one of `plans` has.
    pub async fn cancel(
        &self,
        plans: Sides<LogicalPlan>,
        schema: &SchemaRef,
    ) -> Result<Sides<Held>> {
        let rows = self.fill_both(plans, schema).await?;
        Held::both(self.differ.cancel(rows, schema.fields().len()).await?, schema).await
    }

    /// The rows of `plan`, less one copy for each of `others`.
    pub async fn subtract(&self, plan: LogicalPlan, others: &Held) -> Result<Held> {
        let schema = &others.schema;
        let others = if is_empty(&plan) { no_rows(schema)? } else { others.plan.clone() };
        let left = self.cancel(Sides { deletes: others, inserts: plan }, schema).await?;
        Ok(left.take(Side::Insert))
    }
}

impl Held {
    pub async fn new(rows: SpillBuffer, schema: &SchemaRef) -> Result<Self> {
        if rows.rows() == 0 {
            return Ok(Self { rows, schema: schema.clone(), plan: no_rows(schema)? });
        }
        let source = Arc::new(Buffered { rows: rows.clone(), schema: schema.clone() });
        let operator: Arc<dyn ExecutionPlan> = match rows.in_memory().await {
            // Only this operator tells a join how small its side is.
            Some(batches) => MemorySourceConfig::try_new_exec(&[batches], schema.clone(), None)?,
            None => Arc::new(StreamingTableExec::try_new(
                schema.clone(),
                vec![source.clone()],
                None,
                [],
                false,
                None,
            )?),
        };
        let plan = Operator { operator, _rows: Some(source) }.into_plan()?;
        Ok(Self { rows, schema: schema.clone(), plan })
    }

    pub async fn both(rows: Sides<SpillBuffer>, schema: &SchemaRef) -> Result<Sides<Self>> {
        let deletes = Self::new(rows.deletes, schema).await?;
        Ok(Sides { deletes, inserts: Self::new(rows.inserts, schema).await? })
    }

    pub fn count(&self) -> usize {
        self.rows.rows()
    }
}

pub(super) fn no_rows(schema: &SchemaRef) -> Result<LogicalPlan> {
    let schema = Arc::new(DFSchema::try_from(schema.clone())?);
    Ok(LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema }))
}

/// Whether `plan` is known to have no rows.
pub(super) fn is_empty(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::EmptyRelation(empty) if !empty.produce_one_row)
}

/// Of those of `plans` that may have rows.
pub(super) fn union(plans: impl IntoIterator<Item = LogicalPlan>) -> Result<LogicalPlan> {
    let (empty, others): (Vec<_>, Vec<_>) = plans.into_iter().partition(is_empty);
    match others.is_empty() {
        true => empty.into_iter().next().ok_or_else(|| Error::bug("a union has no inputs")),
        false => node::union(others),
    }
}

/// A plan that runs `operator`.
pub(super) fn plan_of(operator: Arc<dyn ExecutionPlan>) -> Result<LogicalPlan> {
    Operator { operator, _rows: None }.into_plan()
}

pub(super) fn conformed(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let strict = CastOptions { safe: false, ..Default::default() };
    let columns = batch.columns().iter().zip(schema.fields());
    let columns = columns.map(|(column, field)| match column.data_type() == field.data_type() {
        true => Ok(column.clone()),
        false => cast_with_options(column, field.data_type(), &strict),
    });
    batch_of(schema, columns.try_collect()?, batch.num_rows())
}

struct Buffered {
    rows: SpillBuffer,
    schema: SchemaRef,
}

impl PartitionStream for Buffered {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let rows = self.rows.clone();
        let batches = async move { rows.read().await }.flatten_stream().err_into();
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

impl fmt::Debug for Buffered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} held rows", self.rows.rows())
    }
}

#[derive(Debug)]
struct Operator {
    operator: Arc<dyn ExecutionPlan>,
    _rows: Option<Arc<Buffered>>,
}

impl Operator {
    fn into_plan(self) -> Result<LogicalPlan> {
        Ok(LogicalPlan::TableScan(TableScan {
            table_name: "rows".into(),
            projected_schema: Arc::new(DFSchema::try_from(self.schema())?),
            source: provider_as_source(Arc::new(self)),
            projection: None,
            filters: vec![],
            fetch: None,
        }))
    }
}

/// No optimizer runs, so nothing is pushed into its scan.
#[async_trait]
impl TableProvider for Operator {
    fn schema(&self) -> SchemaRef {
        self.operator.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        _: &dyn Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        Ok(self.operator.clone())
    }
}
