//! The engine's buffers, its cancelling and its labels, for rows that come from no file.

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_stream::try_stream;
use datafusion::execution::TaskContext;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::compare::{Changes, ComparedColumns, cancel};
use super::emit::{Emitter, Labeller, StepItem, StepStream};
use super::runtime::{Cores, Resources, SpillBuffer, SpillBuffers};
use super::step::settle_all;
use crate::model::{MapOrder, Metrics, Result, Shape, Side, Sides};
use crate::request::{Commit, Query};

type Batches = BoxStream<'static, Result<RecordBatch>>;

#[derive(Clone)]
pub(crate) struct Differ(pub(super) Resources);

impl Differ {
    pub fn new(context: Arc<TaskContext>, metrics: Metrics) -> Self {
        Self(Resources::new(context.clone(), Cores::new(&context), metrics))
    }

    pub fn buffer(&self) -> SpillBuffer {
        SpillBuffers::new(&self.0, 1).buffer(0)
    }

    /// Takes the `rows`, of `width` columns, and returns those that only one side has.
    /// A map's order counts, since what is made of the rows may show it.
    pub async fn cancel(
        &self,
        rows: Sides<SpillBuffer>,
        width: usize,
    ) -> Result<Sides<SpillBuffer>> {
        if rows.deletes.rows() == 0 || rows.inserts.rows() == 0 {
            return Ok(rows);
        }
        let left = SpillBuffers::sides(&self.0);
        let columns =
            ComparedColumns { width, has_row_id: false, key: None, map_order: MapOrder::Counts };
        cancel(&self.0, &columns, rows, &left).await?;
        Ok(left)
    }

    /// The output of `query`, in apply order, for a step that lost and gained `rows`.
    pub fn step(&self, query: &Query, commit: Commit, rows: Sides<SpillBuffer>) -> Result<Batches> {
        self.step_of_buckets(query, commit, vec![rows])
    }

    /// As [`Self::step`], for rows that can cancel or pair only within their bucket.
    pub(super) fn step_of_buckets(
        &self,
        query: &Query,
        commit: Commit,
        buckets: Vec<Sides<SpillBuffer>>,
    ) -> Result<Batches> {
        let (emit, resources) = (self.emitter(query, commit)?, self.0.clone());
        let layout = ComparedColumns::of(&query.output)?;
        let changes = Changes::new(&resources, query.output.shape == Shape::Events);
        let sides: BoxStream<Result<StepStream>> = Box::pin(try_stream! {
            settle_all(&resources, &layout, &buckets, &changes).await?;
            for side in Side::BOTH {
                yield emit.changes(&changes, side).await;
            }
        });
        Ok(rows_of(sides.try_flatten().boxed()))
    }

    /// The output of `query` for a step that only gained `rows`.
    pub fn inserts(&self, query: &Query, commit: Commit, rows: Batches) -> Result<Batches> {
        Ok(rows_of(self.emitter(query, commit)?.unpaired(Side::Insert, rows)))
    }

    fn emitter(&self, query: &Query, commit: Commit) -> Result<Emitter> {
        Ok(Emitter::new(&Arc::new(Labeller::new(query)?), commit, &self.0.metrics))
    }
}

fn rows_of(items: StepStream) -> Batches {
    let rows = items.try_filter_map(async |item| match item {
        StepItem::Rows(batch) if batch.num_rows() > 0 => Ok(Some(batch)),
        _ => Ok(None),
    });
    rows.boxed()
}
