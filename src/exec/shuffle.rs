//! Compares one large group of files on several machines.
//!
//! Each reads a share of the files, and cancels what it can as it goes. The rest is tagged with
//! its step, side and a hash, and DataFusion's repartitioning brings rows that may cancel or pair
//! to one `DifferenceExec`. Row ids take two rounds, since equal rows may have different ids.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::partition;
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef};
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
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::ChangesExec;
use super::difference::{Changes, cancel_equal, difference, pair, pairing_key, values};
use super::label::Labeller;
use super::operator::output_stream;
use super::partition::{Emitter, Phased, Task};
use super::resources::{Cores, Resources, parallelism};
use super::rewrite::read_side_by_side;
use super::shelves::{Shelf, Shelves};
use super::spec::{ExecSpec, Role};
use crate::model::{Error, Metrics, Pairing, Result, Side, arrow_schema, batch_of};
use crate::request::Query;
use crate::storage::Files;

/// The compared columns, then twice the step's ordinal plus the side, then the hash.
pub(super) fn tagged_schema(query: &Query) -> SchemaRef {
    let compared = arrow_schema(&query.compared_columns());
    // Numbers for names, since a table's column may have any name.
    let columns = compared
        .fields()
        .iter()
        .enumerate()
        .map(|(at, field)| Field::clone(field).with_name(at.to_string()));
    let tags =
        [Field::new("side", DataType::Int64, false), Field::new("hash", DataType::UInt32, false)];
    Arc::new(Schema::new(columns.chain(tags).collect_vec()))
}

/// Empties `rows` of the step at `ordinal` into the next round.
fn tagged(spec: &ExecSpec, ordinal: i32, rows: [Shelf; 2]) -> Result<Phased> {
    let output = &spec.query.output;
    let by_values = output.pairing == Pairing::RowId && spec.role == Role::Read;
    let key = pairing_key(output)?.filter(|_| !by_values).unwrap_or_else(|| values(output));
    let schema = tagged_schema(&spec.query);
    let batches = Side::BOTH
        .into_iter()
        .zip(rows)
        .flat_map(|(side, rows)| rows.drain().map(move |batch| (side, batch)));
    let tag = move |(side, batch): (Side, Result<RecordBatch>)| {
        let (batch, mut columns) = batch.map(|batch| (batch.clone(), batch.into_parts().1))?;
        // Every machine must come to the same hash, whatever its processor.
        let hashes =
            key.encode(&batch)?.iter().map(|key| crc32fast::hash(key.data())).collect_vec();
        columns.push(Arc::new(Int64Array::from_value(
            2 * i64::from(ordinal) + side as i64,
            batch.num_rows(),
        )));
        columns.push(Arc::new(UInt32Array::from(hashes)));
        batch_of(&schema, columns, batch.num_rows()).map(Some)
    };
    Ok(stream::iter(batches.map(tag)).boxed())
}

/// The first round: the rows of a partition's shares that do not cancel as they are read.
pub(super) fn read_shares(tasks: Vec<Task>) -> Phased {
    let shares: BoxStream<Result<Phased>> = Box::pin(try_stream! {
        for task in tasks {
            for share in &task.work.compared {
                let rows = Shelves::array(&task.source.resources);
                read_side_by_side(&task.source, share.guide, task.inputs(share).await?, &rows).await?;
                yield tagged(&task.source.spec, task.work.commit.ordinal, rows)?;
            }
        }
    });
    shares.try_flatten().boxed()
}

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
    let jobs = roles
        .iter()
        .map(|role| ExecSpec {
            role: *role,
            partitions: vec![],
            equality_runs: vec![],
            ..reading.clone()
        })
        .collect_vec();
    let mut plan: Arc<dyn ExecutionPlan> = Arc::new(ChangesExec::new(Arc::new(reading), files)?);
    for spec in jobs {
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

/// The streams that make up a partition's output, step by step.
fn rounds(
    spec: Arc<ExecSpec>,
    resources: Resources,
    mut input: SendableRecordBatchStream,
) -> BoxStream<'static, Result<Phased>> {
    Box::pin(try_stream! {
        let (output, compared) = (&spec.query.output, arrow_schema(&spec.query.compared_columns()));
        let places: BTreeMap<i64, usize> = spec.commits.iter().enumerate().map(|(at, c)| (c.ordinal.into(), at)).collect();
        let shelves = Shelves::new(&resources, 2 * places.len());
        while let Some(batch) = input.try_next().await? {
            let (columns, tags) = batch.columns().split_at(compared.fields().len());
            let rows = batch_of(&compared, columns.to_vec(), batch.num_rows())?;
            for run in partition(&tags[..1])?.ranges() {
                let tag = tags[0].as_primitive::<Int64Type>().value(run.start);
                let place = places.get(&(tag / 2)).ok_or_else(|| Error::bug("a shuffled row is of no step"))?;
                shelves.shelf(2 * place + (tag % 2) as usize).push(rows.slice(run.start, run.len()))?;
            }
        }
        let labeller = Arc::new(Labeller::new(&spec.query)?);
        for (place, commit) in spec.commits.iter().enumerate() {
            let rows = Side::BOTH.map(|side| shelves.shelf(2 * place + side as usize));
            if spec.role == Role::Cancel {
                let left = Shelves::array(&resources);
                cancel_equal(&resources, output, rows, &left).await?;
                yield tagged(&spec, commit.ordinal, left)?;
                continue;
            }
            let changes = Changes::new(&resources);
            match spec.role {
                Role::Pair => pair(&resources, output, rows, &changes).await?,
                _ => difference(&resources, output, rows, &changes).await?,
            }
            let emitter = Emitter { labeller: labeller.clone(), commit: *commit, metrics: resources.metrics.clone() };
            for side in Side::BOTH {
                yield emitter.changes(&changes, side);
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
        let resources =
            Resources::new(context.clone(), Arc::new(Cores::new(parallelism(&context))), metrics);
        let batches = rounds(self.spec.clone(), resources, input).try_flatten().boxed();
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
