//! `ChangesExec`, the leaf of a DataFusion plan that produces a feed.

use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use async_stream::try_stream;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::TryStreamExt;
use futures::stream::{BoxStream, select_all};
use itertools::Itertools;

use super::output_stream::output_stream;
use super::spec::{ExecSpec, Role};
use super::tagging::read_shares;
use crate::exec::emit::{StepItem, StepStream};
use crate::exec::runtime::{Cores, Resources};
use crate::exec::source::{RowSource, StepSource, file_reader, positions_cache};
use crate::exec::step::run_steps;
use crate::model::{Error, Metrics, Result, Side};
use crate::storage::{Cache, Files};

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
    shared: Arc<Shared>,
}

/// What the partitions that run in one process share.
#[derive(Debug, Default)]
struct Shared {
    cores: OnceLock<Arc<Cores>>,
    positions: OnceLock<Arc<Cache>>,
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

    fn resources(&self, partition: usize, context: Arc<TaskContext>) -> Resources {
        let metrics = Metrics::default();
        metrics.publish(&self.metrics, Some(partition));
        let cores = self.shared.cores.get_or_init(|| Cores::new(&context)).clone();
        let mut resources = Resources::new(context, cores, metrics);
        resources.may_stop_early = self.spec.query.limit.is_some();
        resources
    }

    fn run(&self, partition: usize, resources: Resources) -> Result<StepStream> {
        let spec = &self.spec;
        let files = Files { metrics: Metrics::clone(&resources.metrics), ..self.files.clone() };
        let window_bytes = resources.share as u64 / 4;
        let reader = file_reader(files, spec.layouts.clone(), &resources.context, window_bytes);
        let positions = self.shared.positions.get_or_init(positions_cache).clone();
        let source = Arc::new(RowSource::new(spec.query.clone(), reader, resources, positions)?);
        let works = spec.partitions.get(partition).map_or(&[][..], Vec::as_slice);
        let steps = StepSource::all(&source, works, &spec.equality_runs);
        match spec.role {
            Role::Read => Ok(read_shares(spec.clone(), steps)),
            _ => run_steps(&source, steps),
        }
    }

    /// All partitions as one stream in apply order, with an end for each of the `steps` steps.
    pub fn in_apply_order(
        &self,
        steps: usize,
        context: Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<Ordered>>> {
        let spec = self.spec.clone();
        let start = |at| {
            let resources = self.resources(at, context.clone());
            Ok((self.run(at, resources.clone())?, resources))
        };
        let partitions = (0..spec.partitions.len()).map(start).collect::<Result<Vec<_>>>()?;
        Ok(Box::pin(try_stream! {
            let partitions = partitions.into_iter().map(|(items, resources)| resources.ahead(items));
            let works = spec.partitions.iter().map(|works| works.iter().peekable());
            let mut partitions = partitions.zip(works).collect_vec();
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

/// A partition's rows up to the end of its step's removals, or of its step.
fn until_end_of_phase(partition: &mut StepStream) -> BoxStream<'_, Result<RecordBatch>> {
    let ended_early = || Error::bug("a partition ended early");
    Box::pin(try_stream! {
        while let StepItem::Rows(batch) = partition.try_next().await?.ok_or_else(ended_early)? {
            if batch.num_rows() > 0 {
                yield batch;
            }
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
            self.run(partition, self.resources(partition, context))?,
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
