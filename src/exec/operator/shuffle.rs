//! Compares one large group of files on several machines.
//!
//! Each reads a share of the files, and cancels what it can as it goes. The rest is tagged with
//! its step, side and a hash, and DataFusion's repartitioning brings rows that may cancel or pair
//! to one `DifferenceExec`. Row ids take two rounds, since equal rows may have different ids.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::compute::partition;
use arrow::datatypes::Int64Type;
use async_stream::try_stream;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, ExecutionPlanProperties,
    Partitioning, PlanProperties,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::changes::ChangesExec;
use super::exec_spec::{ExecSpec, Role};
use super::output_stream::output_stream;
use super::shuffled_rows::{tag, tagged};
use crate::exec::compare::{Changes, ComparedColumns, cancel, pair};
use crate::exec::emit::{Emitter, Labeller, StepStream};
use crate::exec::runtime::{Cores, Resources, SpillBuffer, SpillBuffers};
use crate::exec::step::cancel_and_pair;
use crate::model::{Error, Metrics, Pairing, Result, Shape, Side, Sides, arrow_schema, batch_of};
use crate::storage::Files;

/// The rounds that finish what `reading`, whose role is [`Role::Read`], starts.
pub(super) fn plan(
    reading: ExecSpec,
    files: Files,
    partitions: usize,
) -> Result<Arc<dyn ExecutionPlan>> {
    let roles = match reading.query.output.pairing {
        Pairing::RowId => &[Role::Cancel, Role::Pair][..],
        _ => &[Role::CancelAndPair],
    };
    let specs = roles
        .iter()
        .map(|role| ExecSpec {
            role: *role,
            partitions: vec![],
            equality_runs: vec![],
            ..reading.clone()
        })
        .collect_vec();
    let mut plan: Arc<dyn ExecutionPlan> = Arc::new(ChangesExec::new(Arc::new(reading), files)?);
    for spec in specs {
        let by_hash = Partitioning::Hash(hash_column(&plan), partitions);
        plan = Arc::new(DifferenceExec::new(
            Arc::new(spec),
            Arc::new(RepartitionExec::try_new(plan, by_hash)?),
        )?);
    }
    Ok(plan)
}

fn hash_column(tagged: &Arc<dyn ExecutionPlan>) -> Vec<Arc<dyn PhysicalExpr>> {
    vec![Arc::new(Column::new("hash", tagged.schema().fields().len().saturating_sub(1)))]
}

/// Cancels or pairs tagged rows that are partitioned by their hash.
#[derive(Debug)]
pub(crate) struct DifferenceExec {
    pub spec: Arc<ExecSpec>,
    input: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl DifferenceExec {
    pub fn new(spec: Arc<ExecSpec>, input: Arc<dyn ExecutionPlan>) -> Result<Self> {
        let properties = spec.properties(input.output_partitioning().partition_count())?;
        Ok(Self { spec, input, properties, metrics: ExecutionPlanMetricsSet::new() })
    }
}

/// Sorts tagged rows by step and side.
async fn receive(
    spec: &ExecSpec,
    resources: &Resources,
    mut input: SendableRecordBatchStream,
) -> Result<Vec<Sides<SpillBuffer>>> {
    let compared = arrow_schema(&spec.query.compared_columns());
    let steps = SpillBuffers::pairs(resources, spec.commits.len());
    let by_tag = spec.commits.iter().zip(&steps).flat_map(|(commit, sides)| {
        Side::BOTH.map(|side| (tag(commit.ordinal, side), &sides[side]))
    });
    let by_tag: HashMap<i64, &SpillBuffer> = by_tag.collect();
    while let Some(batch) = input.try_next().await? {
        let (columns, tags) = batch.columns().split_at(compared.fields().len());
        let rows = batch_of(&compared, columns.to_vec(), batch.num_rows())?;
        for run in partition(&tags[..1])?.ranges() {
            let buffer = by_tag.get(&tags[0].as_primitive::<Int64Type>().value(run.start));
            let buffer = buffer.ok_or_else(|| Error::bug("a shuffled row is of no step"))?;
            buffer.push(rows.slice(run.start, run.len())).await?;
        }
    }
    Ok(steps)
}

/// The streams that make up a partition's output, step by step.
fn round(
    spec: Arc<ExecSpec>,
    resources: Resources,
    input: SendableRecordBatchStream,
) -> BoxStream<'static, Result<StepStream>> {
    Box::pin(try_stream! {
        let (output, labeller) = (&spec.query.output, Arc::new(Labeller::new(&spec.query)?));
        let layout = ComparedColumns::of(output)?;
        for (commit, rows) in spec.commits.iter().zip(receive(&spec, &resources, input).await?) {
            if spec.role == Role::Cancel {
                let left = SpillBuffers::sides(&resources);
                cancel(&resources, &layout, rows, &left).await?;
                for (side, rows) in left {
                    yield tagged(&spec, commit.ordinal, side, rows.drain().await)?;
                }
                continue;
            }
            let changes = Changes::new(&resources, output.shape == Shape::Events);
            match (spec.role, &layout.key) {
                (Role::Pair, Some(key)) => pair(&resources, &layout, key, rows, &changes).await?,
                _ => cancel_and_pair(&resources, &layout, rows, &changes).await?,
            }
            let emit = Emitter::new(&labeller, *commit, &resources.metrics);
            for side in Side::BOTH {
                yield emit.changes(&changes, side).await;
            }
        }
    })
}

impl ExecutionPlan for DifferenceExec {
    fn name(&self) -> &str {
        "DifferenceExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn required_input_distribution(&self) -> Vec<Distribution> {
        vec![Distribution::HashPartitioned(hash_column(&self.input))]
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        let input = children
            .into_iter()
            .exactly_one()
            .map_err(|_| Error::bug("DifferenceExec has one input"))?;
        Ok(Arc::new(Self::new(self.spec.clone(), input)?))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> DataFusionResult<SendableRecordBatchStream> {
        let metrics = Metrics::default();
        metrics.publish(&self.metrics, Some(partition));
        let input = self.input.execute(partition, context.clone())?;
        let resources = Resources::new(context.clone(), Cores::new(&context), metrics);
        let batches = round(self.spec.clone(), resources, input).try_flatten().boxed();
        Ok(output_stream(&self.spec, self.schema(), batches, &self.metrics, partition))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

impl DisplayAs for DifferenceExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        if format != DisplayFormatType::TreeRender {
            write!(f, "{}: ", self.name())?;
        }
        write!(f, "role={:?}", self.spec.role)
    }
}
