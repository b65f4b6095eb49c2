//! The operator of `history()`.
//!
//! It first reads the window's changes, which it holds or spills. Then each partition streams its
//! share of the rows at the start, and the last to finish gives the versions that were held.

use std::fmt;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, BooleanArray, Int32Array, RecordBatch, StringArray, new_null_array};
use arrow::compute::kernels::cmp::eq;
use arrow::compute::{filter_record_batch, is_null, not};
use arrow::datatypes::SchemaRef;
use async_stream::try_stream;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties, execute_stream,
};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, Stream, TryStreamExt};

use super::ends::Ends;
use crate::exec::compare::{BloomFilter, Key, Sets, match_all};
use crate::exec::runtime::{Cores, Resources, SpillBuffer, SpillBuffers};
use crate::model::{ChangeType, Dialect, Error, Metrics, Output, Pairing, Result, batch_of, spawn};

/// Gives the table's columns, then when each version began and ended, by which snapshots, and
/// whether it is current.
#[derive(Debug)]
pub(crate) struct VersionsExec {
    /// The unpaired feed of the window, and then that of the rows at its start, if there are any.
    inputs: Vec<Arc<dyn ExecutionPlan>>,
    columns: Arc<Columns>,
    properties: Arc<PlanProperties>,
    held: OnceLock<Shared<BoxFuture<'static, Result<Arc<Held>>>>>,
    metrics: ExecutionPlanMetricsSet,
}

#[derive(Debug)]
struct Columns {
    /// How many the table has.
    width: usize,
    /// Those that are cheap to look at, and tell most rows apart.
    key: Key,
    projection: Vec<usize>,
    schema: SchemaRef,
}

/// The window's changes, and the rows that they may end.
struct Held {
    resources: Resources,
    deletes: SpillBuffer,
    inserts: SpillBuffer,
    may_have_ended: SpillBuffer,
    deleted_keys: BloomFilter,
    hasher: foldhash::fast::RandomState,
    partitions_left: AtomicUsize,
    _filter_memory: MemoryReservation,
}

impl VersionsExec {
    /// `output` is that of the feed with its key. `projection` picks columns of `schema`.
    pub fn new(
        inputs: Vec<Arc<dyn ExecutionPlan>>,
        output: &Output,
        schema: &SchemaRef,
        projection: Vec<usize>,
    ) -> Result<Self> {
        let width = output.columns.len();
        let key = match &output.pairing {
            Pairing::Key(ids) => Key::fields(&output.columns, ids)?,
            Pairing::None | Pairing::RowId => Key::columns(0..width),
        };
        let schema = Arc::new(schema.project(&projection)?);
        Ok(Self::of(inputs, Arc::new(Columns { width, key, projection, schema })))
    }

    fn of(inputs: Vec<Arc<dyn ExecutionPlan>>, columns: Arc<Columns>) -> Self {
        let partitions =
            inputs.get(1).map_or(1, |start| start.output_partitioning().partition_count());
        let properties = PlanProperties::new(
            EquivalenceProperties::new(columns.schema.clone()),
            Partitioning::UnknownPartitioning(partitions.max(1)),
            EmissionType::Both,
            Boundedness::Bounded,
        );
        let (held, metrics) = Default::default();
        Self { inputs, columns, properties: Arc::new(properties), held, metrics }
    }

    fn versions(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> impl Stream<Item = Result<RecordBatch>> + use<> {
        let held = self.held.get_or_init(|| {
            let metrics = Metrics::default();
            metrics.publish_spills(&self.metrics);
            let resources = Resources::new(context.clone(), Cores::new(&context), metrics);
            let partitions = self.properties.partitioning.partition_count();
            let read =
                Held::read(self.inputs[0].clone(), self.columns.clone(), resources, partitions);
            async move { spawn(read).await }.boxed().shared()
        });
        let (held, columns, start) =
            (held.clone(), self.columns.clone(), self.inputs.get(1).cloned());
        try_stream! {
            let held = held.await?;
            if let Some(start) = start {
                let mut batches = start.execute(partition, context)?;
                while let Some(feed) = batches.try_next().await? {
                    let before_all_steps = Arc::new(Int32Array::from_value(-1, feed.num_rows()));
                    let rows = columns.without_change_type(&feed, before_all_steps)?;
                    yield columns.current(&held.set_aside(&columns.key, rows).await?)?;
                }
            }
            if held.partitions_left.fetch_sub(1, Ordering::AcqRel) == 1 {
                let mut inserts = held.inserts.drain().await;
                while let Some(rows) = inserts.try_next().await? {
                    yield columns.current(&held.set_aside(&columns.key, rows).await?)?;
                }
                drop(inserts);
                let mut matched = held.match_ends(columns.width).await?.drain().await;
                while let Some(rows) = matched.try_next().await? {
                    yield columns.output(rows.columns(), rows.num_rows())?;
                }
            }
        }
    }
}

impl Columns {
    /// The table's columns of a `feed`, then `steps`, then each row's snapshot and its time.
    fn without_change_type(&self, feed: &RecordBatch, steps: ArrayRef) -> Result<RecordBatch> {
        let (table, labels) = feed.columns().split_at(self.width);
        let columns = table.iter().chain([&steps]).chain(&labels[2..]);
        Ok(RecordBatch::try_from_iter_with_nullable(columns.map(|at| ("", at.clone(), true)))?)
    }

    /// Versions that nothing ends, as output.
    fn current(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let commit = &rows.columns()[self.width + 1..];
        let no_end =
            commit.iter().map(|column| new_null_array(column.data_type(), rows.num_rows()));
        self.output(
            &rows.columns().iter().cloned().chain(no_end).collect::<Vec<_>>(),
            rows.num_rows(),
        )
    }

    fn output(&self, with_ends: &[ArrayRef], rows: usize) -> Result<RecordBatch> {
        let (table, [_, snapshot, time, end_snapshot, end_time]) = with_ends.split_at(self.width)
        else {
            return Err(Error::bug("a version lacks its commits"));
        };
        let is_current: ArrayRef = Arc::new(is_null(end_snapshot)?);
        let added = [time, end_time, snapshot, end_snapshot, &is_current];
        let column = |at: &usize| table.get(*at).unwrap_or_else(|| added[at - self.width]).clone();
        batch_of(&self.schema, self.projection.iter().map(column).collect(), rows)
    }
}

impl Held {
    async fn read(
        changes: Arc<dyn ExecutionPlan>,
        columns: Arc<Columns>,
        resources: Resources,
        partitions: usize,
    ) -> Result<Arc<Self>> {
        let buffers = SpillBuffers::new(&resources, 3);
        let [deletes, inserts, may_have_ended] = [0, 1, 2].map(|at| buffers.buffer(at));
        let insert = StringArray::new_scalar(ChangeType::Insert.name(Dialect::Iceberg));
        let mut batches = execute_stream(changes, resources.context.clone())?;
        while let Some(feed) = batches.try_next().await? {
            let is_insert = eq(feed.column(columns.width), &insert)?;
            let rows =
                columns.without_change_type(&feed, feed.column(columns.width + 1).clone())?;
            deletes.push(filter_record_batch(&rows, &not(&is_insert)?)?).await?;
            inserts.push(filter_record_batch(&rows, &is_insert)?).await?;
        }

        // A filter that is too small only sets more rows aside.
        let (memory, members) =
            (resources.reservation("deleted keys", false), deletes.rows().min(resources.share / 4));
        let members = if memory.try_grow(4 * members).is_ok() { members } else { 0 };
        let (mut deleted_keys, hasher) =
            (BloomFilter::with_capacity(members), foldhash::fast::RandomState::default());
        let mut batches = deletes.read().await;
        while let Some(rows) = batches.try_next().await? {
            for key in &columns.key.encode(&rows)? {
                deleted_keys.insert(hasher.hash_one(key.data()) as u32);
            }
        }
        Ok(Arc::new(Self {
            resources,
            deletes,
            inserts,
            may_have_ended,
            deleted_keys,
            hasher,
            partitions_left: AtomicUsize::new(partitions),
            _filter_memory: memory,
        }))
    }

    /// Holds those of `rows` whose `key` a delete may have, and returns the others.
    async fn set_aside(&self, key: &Key, rows: RecordBatch) -> Result<RecordBatch> {
        if self.deletes.rows() == 0 {
            return Ok(rows);
        }
        let keys = key.encode(&rows)?;
        let hashes = keys.iter().map(|key| self.hasher.hash_one(key.data()) as u32);
        let may_have_ended = hashes.map(|hash| self.deleted_keys.may_contain(hash));
        let may_have_ended = BooleanArray::new(may_have_ended.collect(), None);
        self.may_have_ended.push(filter_record_batch(&rows, &may_have_ended)?).await?;
        Ok(filter_record_batch(&rows, &not(&may_have_ended)?)?)
    }

    /// The rows that were set aside, each with its end.
    async fn match_ends(&self, width: usize) -> Result<SpillBuffer> {
        let versions = SpillBuffers::new(&self.resources, 1).buffer(0);
        let ends = Arc::new(Ends { values: Key::columns(0..width), versions: versions.clone() });
        let rows = Sets { build: self.deletes.clone(), probe: self.may_have_ended.clone() };
        match_all(&self.resources, ends, rows).await.map(|()| versions)
    }
}

impl DisplayAs for VersionsExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if format == DisplayFormatType::TreeRender { Ok(()) } else { f.write_str(self.name()) }
    }
}

impl ExecutionPlan for VersionsExec {
    fn name(&self) -> &str {
        "VersionsExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.inputs.iter().collect()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.inputs.len()]
    }

    fn with_new_children(
        self: Arc<Self>,
        inputs: Vec<Arc<dyn ExecutionPlan>>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::of(inputs, self.columns.clone())))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> DataFusionResult<SendableRecordBatchStream> {
        let rows = self.versions(partition, context);
        let rows = rows.try_filter(|rows| std::future::ready(rows.num_rows() > 0)).err_into();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }
}
