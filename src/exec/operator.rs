//! `ChangesExec`, the leaf of a DataFusion plan that produces a feed.

use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_stream::try_stream;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::stream::{BoxStream, select_all};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::label::Labeller;
use super::partition::{self, Phased, Task};
use super::resources::{Cores, Resources, ahead, parallelism};
use super::rows::{RowSource, Sieve};
use super::shuffle::read_shares;
use super::spec::{ExecSpec, Role, reader};
use crate::model::{Error, Metrics, Result, Side};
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
    pub spec: Arc<ExecSpec>,
    pub files: Files,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
    shared: Arc<OnceLock<(Arc<Cores>, Arc<Cache>)>>,
}

impl ChangesExec {
    /// The counters of `files` are shown as those of planning.
    pub fn new(spec: Arc<ExecSpec>, files: Files) -> Result<Self> {
        let metrics = ExecutionPlanMetricsSet::new();
        files.metrics.publish(&metrics, None);
        Ok(Self {
            properties: spec.properties(spec.partitions.len().max(1))?,
            spec,
            files,
            metrics,
            shared: Arc::default(),
        })
    }

    fn source(&self, partition: usize, context: Arc<TaskContext>) -> Result<Arc<RowSource>> {
        let metrics = Metrics::default();
        metrics.publish(&self.metrics, Some(partition));
        let shared =
            || (Arc::new(Cores::new(parallelism(&context))), Arc::new(Cache::new(POSITIONS_BYTES)));
        let (cores, positions) = self.shared.get_or_init(shared).clone();
        let resources = Resources::new(context.clone(), cores, metrics.clone());
        let files = Files { metrics, ..self.files.clone() };
        let sieve = |side| Sieve::new(&self.spec.query, side, false).map(Arc::new);
        Ok(Arc::new(RowSource {
            reader: reader(files, self.spec.layouts.clone(), &context, resources.share as u64 / 4),
            streamed: [sieve(Some(Side::Delete))?, sieve(Some(Side::Insert))?],
            compared: sieve(None)?,
            aligned: Arc::new(Sieve::new(&self.spec.query, None, false)?.with_views()),
            spec: self.spec.clone(),
            resources,
            positions,
        }))
    }

    fn run(&self, partition: usize, context: Arc<TaskContext>) -> Result<Phased> {
        let works = self.spec.partitions.get(partition).map_or(&[][..], Vec::as_slice);
        let source = self.source(partition, context)?;
        Ok(match self.spec.role {
            Role::Read => read_shares(Task::all(&source, works)),
            _ => partition::run(&source, Arc::new(Labeller::new(&self.spec.query)?), works),
        })
    }

    /// All partitions as one stream in apply order, with an end for each of the `steps` steps.
    pub fn in_apply_order(
        &self,
        steps: usize,
        context: Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<Ordered>>> {
        let spec = self.spec.clone();
        let partitions: Vec<_> =
            (0..spec.partitions.len()).map(|at| self.run(at, context.clone())).try_collect()?;
        Ok(Box::pin(try_stream! {
            let partitions = partitions.into_iter().map(ahead).zip(&spec.partitions);
            let mut partitions = partitions.map(|(stream, works)| (stream, works.iter().peekable())).collect_vec();
            for step in 0..steps {
                let mut busy = Vec::new();
                for (stream, works) in &mut partitions {
                    busy.extend(works.next_if(|work| work.commit.ordinal as usize == step).map(|_| stream));
                }
                for _phase in Side::BOTH {
                    let mut batches = select_all(busy.iter_mut().map(|stream| until_end_of_phase(stream)));
                    while let Some(batch) = batches.try_next().await.map_err(|error| error.in_table(&spec.table))? {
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
            if batch.num_rows() > 0 {
                yield batch;
            }
        }
    })
}

/// A partition's `batches` as DataFusion takes them, up to the query's limit.
pub(super) fn output_stream(
    spec: &ExecSpec,
    schema: SchemaRef,
    mut batches: Phased,
    metrics: &ExecutionPlanMetricsSet,
    partition: usize,
) -> SendableRecordBatchStream {
    let (table, baseline) = (spec.table.clone(), BaselineMetrics::new(metrics, partition));
    let mut left = spec.query.limit.filter(|_| spec.role.is_last()).unwrap_or(usize::MAX);
    let limited = try_stream! {
        while left > 0 {
            let Some(item) = batches.try_next().await.map_err(|error| error.in_table(&table))? else { break };
            let Some(batch) = item.filter(|batch| batch.num_rows() > 0) else { continue };
            let batch = batch.slice(0, batch.num_rows().min(left));
            left -= batch.num_rows();
            yield batch.record_output(&baseline);
        }
    };
    Box::pin(RecordBatchStreamAdapter::new(schema, limited.boxed()))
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
        // Ballista copies a plan this way, to give each task its own metrics.
        let copy = Self::new(self.spec.clone(), self.files.clone())?;
        Ok(Arc::new(Self { shared: self.shared.clone(), ..copy }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> DataFusionResult<SendableRecordBatchStream> {
        Ok(output_stream(
            &self.spec,
            self.schema(),
            self.run(partition, context)?,
            &self.metrics,
            partition,
        ))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

impl DisplayAs for ChangesExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let pairs = self.spec.decisions.iter().map(|(key, value)| format!("{key}={value}"));
        match format {
            DisplayFormatType::TreeRender => write!(f, "{}", pairs.format("\n")),
            _ => write!(f, "{}: {}", self.name(), pairs.format(", ")),
        }
    }
}
