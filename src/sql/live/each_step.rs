//! `EachStepExec`, which runs one operator anew for the rows that a live feed has just given.
//!
//! Those rows become a small table, and the operator's other tables are loaded after they arrived.
//! So a join sees all that was committed before them, and reads only the files that their keys reach.
//! The output keeps the feed's order.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, UInt64Array};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use async_stream::try_stream;
use datafusion::common::{DFSchema, TableReference};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{
    SendableRecordBatchStream, SessionState, SessionStateBuilder, TaskContext,
};
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, Projection, TableSource, ident,
};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::projection::ProjectionMapping;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, ExecutionPlanProperties,
    Partitioning, PlanProperties, execute_stream,
};
use futures::stream::{BoxStream, Fuse};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use tokio::time::{sleep, timeout};

use crate::model::{Error, FIRST_RETRY_DELAY, default_retries, printable, retry_delays};
use crate::sql::marks::Mark;

/// A row's place among those of one run.
const PLACE: &str = "__iceberg_changes_place";
/// A run starts once the feed pauses for this long, or has given this many bytes, or for this long.
const PAUSE: Duration = Duration::from_millis(20);
const MOST_BYTES: usize = 64 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// An optimized join, filter or projection, and which of its inputs is live.
#[derive(Debug)]
pub(super) struct StepPlan {
    node: LogicalPlan,
    side: usize,
    /// The live input's columns, and then [`PLACE`].
    columns: DFSchema,
    /// Those of a step's table. It is one of ours, so the run gets the workarounds.
    table: Arc<Mark>,
}

impl StepPlan {
    pub fn new(node: LogicalPlan, side: usize) -> Result<Self> {
        let place = Schema::new(vec![Field::new(PLACE, DataType::UInt64, false)]);
        let columns = node.inputs()[side].schema().join(&DFSchema::try_from(place)?)?;
        let table = Mark::of_table(&numbered(columns.as_arrow()));
        Ok(Self { node, side, columns, table })
    }

    fn live_input(&self) -> &LogicalPlan {
        self.node.inputs()[self.side]
    }

    /// The operator over `rows` in place of its live input, with their places as a last column.
    fn over(&self, rows: &[RecordBatch]) -> Result<LogicalPlan> {
        let (schema, mut next) = (&self.table.schema, 0);
        let with_places = |batch: &RecordBatch| {
            let places = next..next + batch.num_rows() as u64;
            next = places.end;
            let places: ArrayRef = Arc::new(UInt64Array::from_iter_values(places));
            RecordBatch::try_new(schema.clone(), [batch.columns(), &[places]].concat())
        };
        let batches = rows.iter().map(with_places).try_collect()?;
        let table = Arc::new(MemTable::try_new(schema.clone(), vec![batches])?);
        let mut inputs = self.node.inputs().into_iter().cloned().collect_vec();
        inputs[self.side] = scan_as("step", provider_as_source(table), &self.columns)?;
        let node = match &self.node {
            LogicalPlan::Projection(projection) => {
                let exprs = projection.expr.iter().cloned().chain([ident(PLACE)]).collect();
                LogicalPlan::Projection(Projection::try_new(exprs, Arc::new(inputs.remove(0)))?)
            }
            node => node.with_new_exprs(node.expressions(), inputs)?,
        };
        let output = self.node.schema().columns().into_iter().map(Expr::Column);
        LogicalPlanBuilder::from(node)
            .sort([ident(PLACE).sort(true, false)])?
            .project(output)?
            .build()
    }

    /// The live input's column that the output's column `at` repeats.
    fn source_of(&self, at: usize) -> Option<usize> {
        let column = match &self.node {
            LogicalPlan::Projection(projection) => {
                projection.expr[at].clone().unalias().try_as_col()?.clone()
            }
            node => node.schema().qualified_field(at).into(),
        };
        self.live_input().schema().maybe_index_of_column(&column)
    }
}

/// `schema` with a number before each name, since a table's columns cannot share one.
pub(super) fn numbered(schema: &Schema) -> Schema {
    let fields = schema.fields().iter().enumerate();
    let numbered =
        fields.map(|(at, field)| Field::clone(field).with_name(format!("{at}:{}", field.name())));
    Schema::new(numbered.collect::<Fields>())
}

/// A scan of `source`, whose columns get the names that they have in `schema`.
pub(super) fn scan_as(
    name: &str,
    source: Arc<dyn TableSource>,
    schema: &DFSchema,
) -> Result<LogicalPlan> {
    let scan = LogicalPlanBuilder::scan(TableReference::bare(name), source, None)?.build()?;
    let named = scan.schema().columns().into_iter().zip(schema.iter());
    let named = named.map(|(column, (table, field))| {
        Expr::Column(column).alias_qualified(table.cloned(), field.name())
    });
    Projection::try_new(named.collect(), Arc::new(scan)).map(LogicalPlan::Projection)
}

/// The query's own state, for an `EachStepExec` in the input of another.
struct WithRules(SessionState);

#[derive(Clone)]
pub(super) struct EachStepExec {
    input: Arc<dyn ExecutionPlan>,
    plan: Arc<StepPlan>,
    state: SessionState,
    projection: Vec<usize>,
    properties: Arc<PlanProperties>,
}

impl EachStepExec {
    /// `schema` is that of the columns in `projection`.
    pub async fn plan(
        plan: Arc<StepPlan>,
        state: SessionState,
        projection: Vec<usize>,
        schema: SchemaRef,
    ) -> Result<Self> {
        let outer = state.config().get_extension::<WithRules>();
        let state = outer.map_or(state, |outer| outer.0.clone());
        // What cannot run fails now, and not at the first commit.
        state.query_planner().create_physical_plan(&plan.over(&[])?, &state).await?;
        // The input is optimized with the rest of the query, and not every rule can run twice.
        let bare = SessionStateBuilder::new_from_existing(state.clone());
        let mut bare = bare.with_physical_optimizer_rules(vec![]).build();
        bare.config_mut().set_extension(Arc::new(WithRules(state.clone())));
        let input = bare.query_planner().create_physical_plan(plan.live_input(), &bare).await?;
        let properties = properties(&input, &plan, &projection, schema)?;
        Ok(Self { input, plan, state, projection, properties })
    }

    fn rows(
        self,
        input: SendableRecordBatchStream,
        memory: MemoryReservation,
    ) -> impl Stream<Item = Result<RecordBatch>> {
        let mut input = input.fuse();
        try_stream! {
            while let Some(first) = input.try_next().await? {
                let (rows, failure) = gather(first, &mut input, &memory).await;
                let mut output = self.run_with_retries(&rows).await?;
                while let Some(batch) = output.try_next().await? {
                    let (batch, count) = (batch.project(&self.projection)?, batch.num_rows());
                    let options = RecordBatchOptions::new().with_row_count(Some(count));
                    yield RecordBatch::try_new_with_options(self.schema(), batch.columns().to_vec(), &options)?;
                }
                memory.free();
                failure.map_or(Ok(()), Err)?;
            }
        }
    }

    /// The output is sorted, so all reading is done before its first batch.
    async fn run_with_retries(
        &self,
        rows: &[RecordBatch],
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let plan = self.plan.over(rows)?;
        let mut delays = retry_delays(FIRST_RETRY_DELAY, default_retries(true));
        loop {
            let mut state = self.state.clone();
            state.mark_start_execution();
            let run = async {
                let operator = state.query_planner().create_physical_plan(&plan, &state).await?;
                let mut output = execute_stream(operator, state.task_ctx())?;
                let first = output.try_next().await?;
                Ok(stream::iter(first.map(Ok)).chain(output).boxed())
            };
            let error = match run.await {
                Err(error) => error,
                started => return started,
            };
            let passing = Error::find(&error).filter(|error| error.is_retryable());
            let Some((passing, delay)) = passing.zip(delays.next()) else { return Err(error) };
            let delay = passing.retry_delay(delay);
            tracing::warn!("retrying a live query's join in {delay:.1?}: {passing}");
            sleep(delay).await;
        }
    }
}

/// `first` and the batches that follow it closely, and the error that ended them.
async fn gather(
    first: RecordBatch,
    input: &mut Fuse<SendableRecordBatchStream>,
    memory: &MemoryReservation,
) -> (Vec<RecordBatch>, Option<DataFusionError>) {
    let (start, mut bytes, mut rows) = (Instant::now(), first.get_array_memory_size(), vec![first]);
    while bytes < MOST_BYTES && memory.try_resize(bytes).is_ok() && start.elapsed() < LONGEST_WAIT {
        match timeout(PAUSE, input.next()).await {
            Ok(Some(Ok(batch))) => {
                bytes += batch.get_array_memory_size();
                rows.push(batch);
            }
            Ok(Some(Err(error))) => return (rows, Some(error)),
            Ok(None) | Err(_) => break,
        }
    }
    (rows, None)
}

/// The columns that come from `input` are sorted as they are there.
fn properties(
    input: &Arc<dyn ExecutionPlan>,
    plan: &StepPlan,
    projection: &[usize],
    schema: SchemaRef,
) -> Result<Arc<PlanProperties>> {
    let (from, mut columns) = (input.schema(), Vec::new());
    for (to, at) in projection.iter().enumerate() {
        if let Some(source) = plan.source_of(*at) {
            let source = Arc::new(Column::new(from.field(source).name(), source)) as _;
            let target = Arc::new(Column::new(schema.field(to).name(), to)) as _;
            columns.push((source, vec![(target, to)].into()));
        }
    }
    Ok(Arc::new(PlanProperties::new(
        input.equivalence_properties().project(&ProjectionMapping::from_iter(columns), schema),
        Partitioning::UnknownPartitioning(1),
        input.pipeline_behavior(),
        input.boundedness(),
    )))
}

impl ExecutionPlan for EachStepExec {
    fn name(&self) -> &str {
        "EachStepExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn required_input_distribution(&self) -> Vec<Distribution> {
        vec![Distribution::SinglePartition]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let input = children.into_iter().exactly_one();
        let input = input.map_err(|_| Error::bug("EachStepExec has one input"))?;
        let properties = properties(&input, &self.plan, &self.projection, self.schema())?;
        Ok(Arc::new(Self { input, properties, ..Arc::unwrap_or_clone(self) }))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let memory = MemoryConsumer::new(self.name()).register(context.memory_pool());
        let rows = self.clone().rows(self.input.execute(0, context)?, memory);
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }
}

impl DisplayAs for EachStepExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        if format != DisplayFormatType::TreeRender {
            write!(f, "{}: ", self.name())?;
        }
        write!(f, "runs=[{}]", printable(&self.plan.node.display().to_string()))
    }
}

/// A session's own `Debug` may hold credentials.
impl fmt::Debug for EachStepExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}
