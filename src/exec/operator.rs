//! `ChangesExec`, the leaf of a DataFusion plan that produces a feed.

use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use arrow::compute::SortOptions;
use async_stream::try_stream;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalSortExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use futures::stream::{BoxStream, select_all};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::Query;
use super::explain::decisions;
use super::job::{Job, reader};
use super::label::Labeller;
use super::partition::{self, Phased};
use super::resources::{Cores, Resources, ahead, parallelism};
use super::rows::{RowSource, Sieve};
use super::schedule::schedule;
use crate::model::{Error, Label, Metrics, Pairing, Result, Side};
use crate::plan::{DeltaPlan, Window};
use crate::read::Layouts;
use crate::storage::{Cache, Files};

/// The most that decoded position delete files take while a query runs.
const POSITIONS_BYTES: usize = 64 << 20;

/// An item of a feed in apply order.
pub(crate) enum Ordered {
    Rows(RecordBatch),
    /// The step at this index of the plan is complete.
    End {
        step: usize,
    },
}

#[derive(Debug)]
pub(crate) struct ChangesExec {
    pub job: Arc<Job>,
    pub files: Files,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
    shared: OnceLock<(Arc<Cores>, Arc<Cache>)>,
}

impl Job {
    pub fn new(query: Query, window: &Window, plan: &DeltaPlan, context: &TaskContext) -> Self {
        Job {
            table: plan.table.clone(),
            decisions: decisions(&query, plan),
            layouts: Arc::new(Layouts::of(&window.table.metadata)),
            equality_runs: plan.equality_runs.iter().cloned().map(Arc::new).collect(),
            partitions: schedule(plan, &window.commits(), parallelism(context)),
            query,
        }
    }

    /// A leaf's properties: every partition has its steps in order, and in each deletes first.
    pub(super) fn properties(&self, partitions: usize) -> Result<Arc<PlanProperties>> {
        let Query { output, projection, .. } = &self.query;
        let schema = Arc::new(output.schema().project(projection)?);
        // Format v1 gives every commit the sequence number 0.
        let versions_differ =
            self.partitions.iter().flatten().all(|work| work.commit.sequence_number > 0);
        let step = output
            .position(Label::Ordinal)
            .or(output.position(Label::Version).filter(|_| versions_differ));
        let change_type =
            output.position(Label::ChangeType).filter(|_| output.pairing == Pairing::None);
        let ordering = [step, change_type].into_iter().map_while(|column| {
            let at = projection.iter().position(|other| Some(*other) == column)?;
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

impl ChangesExec {
    /// The counters of `files` are shown as those of planning.
    pub fn new(job: Arc<Job>, files: Files) -> Result<Self> {
        let metrics = ExecutionPlanMetricsSet::new();
        files.metrics.publish(&metrics, None);
        Ok(Self {
            properties: job.properties(job.partitions.len())?,
            job,
            files,
            metrics,
            shared: OnceLock::new(),
        })
    }

    pub(super) fn source(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<Arc<RowSource>> {
        let metrics = Metrics::default();
        metrics.publish(&self.metrics, Some(partition));
        let shared =
            || (Arc::new(Cores::new(parallelism(&context))), Arc::new(Cache::new(POSITIONS_BYTES)));
        let (cores, positions) = self.shared.get_or_init(shared).clone();
        let resources = Resources::new(context.clone(), cores, metrics.clone());
        let files = Files { metrics, ..self.files.clone() };
        let sieve = |side| Sieve::new(&self.job.query, side, false).map(Arc::new);
        Ok(Arc::new(RowSource {
            reader: reader(files, self.job.layouts.clone(), &context, resources.share as u64 / 4),
            streamed: [sieve(Some(Side::Delete))?, sieve(Some(Side::Insert))?],
            compared: sieve(None)?,
            job: self.job.clone(),
            resources,
            positions,
        }))
    }

    fn run(&self, partition: usize, context: Arc<TaskContext>) -> Result<Phased> {
        let works = self
            .job
            .partitions
            .get(partition)
            .ok_or_else(|| Error::bug("there is no such partition"))?;
        Ok(partition::run(
            &self.source(partition, context)?,
            Arc::new(Labeller::new(&self.job.query)?),
            works,
        ))
    }

    /// All partitions as one stream in apply order, with an end for each of the `steps` steps.
    pub fn in_apply_order(
        &self,
        steps: usize,
        context: Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<Ordered>>> {
        let job = self.job.clone();
        let partitions: Vec<_> =
            (0..job.partitions.len()).map(|at| self.run(at, context.clone())).try_collect()?;
        Ok(Box::pin(try_stream! {
            let partitions = partitions.into_iter().map(ahead).zip(&job.partitions);
            let mut partitions = partitions.map(|(stream, works)| (stream, works.iter().peekable())).collect_vec();
            for step in 0..steps {
                let mut busy = Vec::new();
                for (stream, works) in &mut partitions {
                    busy.extend(works.next_if(|work| work.commit.ordinal as usize == step).map(|_| stream));
                }
                for _phase in Side::BOTH {
                    let mut batches = select_all(busy.iter_mut().map(|stream| until_end_of_phase(stream)));
                    while let Some(batch) = batches.try_next().await? {
                        yield Ordered::Rows(batch);
                    }
                }
                yield Ordered::End { step };
            }
        }))
    }
}

fn until_end_of_phase(partition: &mut Phased) -> BoxStream<'_, Result<RecordBatch>> {
    Box::pin(try_stream! {
        while let Some(batch) = partition.try_next().await?.ok_or_else(|| Error::bug("a partition ended early"))? {
            yield batch;
        }
    })
}

impl ExecutionPlan for ChangesExec {
    fn name(&self) -> &str {
        "ChangesExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![]
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> DataFusionResult<SendableRecordBatchStream> {
        let mut batches = self.run(partition, context)?;
        let baseline = BaselineMetrics::new(&self.metrics, partition);
        let mut left = self.job.query.limit.unwrap_or(usize::MAX);
        let limited = try_stream! {
            while left > 0 {
                let Some(item) = batches.try_next().await? else { break };
                let Some(batch) = item else { continue };
                let batch = batch.slice(0, batch.num_rows().min(left));
                left -= batch.num_rows();
                yield batch.record_output(&baseline);
            }
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), limited.boxed())))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

impl DisplayAs for ChangesExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let pairs = self.job.decisions.iter().map(|(key, value)| format!("{key}={value}"));
        match format {
            DisplayFormatType::TreeRender => write!(f, "{}", pairs.format("\n")),
            _ => write!(f, "{}: {}", self.name(), pairs.format(", ")),
        }
    }
}
