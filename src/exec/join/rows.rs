//! Rows of one side of a join, with the memory that a hash table of them would take.

use std::hash::BuildHasher;

use arrow::array::RecordBatch;
use async_stream::try_stream;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::physical_expr::PhysicalExprRef;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use crate::exec::runtime::{Resources, Scatter, SpillBuffer, SpillBuffers, compacted, memory_of};
use crate::format::Batches;
use crate::model::Result;

/// Under this weight, rows are joined in memory even if the pool is full.
pub(super) const LEAST_ROOM: usize = 1 << 20;
const TABLE_BYTES_PER_ROW: usize = 40;

/// What DataFusion takes to build on `batch`. It copies all batches into one.
pub(super) fn weight_of(batch: &RecordBatch) -> usize {
    2 * memory_of(batch) + TABLE_BYTES_PER_ROW * batch.num_rows()
}

pub(super) fn streamed(batches: Vec<RecordBatch>) -> Batches {
    stream::iter(batches).map(Ok).boxed()
}

#[derive(Clone)]
pub(super) struct Bucket {
    pub rows: SpillBuffer,
    pub weight: usize,
}

impl Bucket {
    /// Deals `batches` into `count` buckets by their `keys`. Each `depth` deals differently.
    pub async fn deal(
        resources: &Resources,
        mut batches: Batches,
        keys: &[PhysicalExprRef],
        (count, depth): (usize, u64),
    ) -> Result<Vec<Self>> {
        let (buffers, mut weights) = (SpillBuffers::new(resources, count), vec![0; count]);
        let scatter = Scatter::new(resources, (0..count).map(|at| buffers.buffer(at)).collect());
        let mixer = foldhash::quality::FixedState::with_seed(depth);
        while let Some(batch) = batches.try_next().await? {
            let (batch, rows) = (compacted(&batch)?, batch.num_rows());
            let values = keys.iter().map(|key| key.evaluate(&batch)?.into_array(rows));
            let (values, mut hashes) = (values.collect::<Result<Vec<_>, _>>()?, vec![0; rows]);
            // The join's own kind of hash, so that all rows that it would match meet.
            create_hashes(&values, &RandomState::with_seed(depth), &mut hashes)?;
            let place = |hash: u64| (((mixer.hash_one(hash) >> 32) * count as u64) >> 32) as u32;
            let places: Vec<u32> = hashes.into_iter().map(place).collect();
            let weight = weight_of(&batch).div_ceil(rows.max(1));
            places.iter().for_each(|at| weights[*at as usize] += weight);
            scatter.push(batch, places).await?;
        }
        scatter.finish().await?;
        let bucket = |(at, weight)| Self { rows: buffers.buffer(at), weight };
        Ok(weights.into_iter().enumerate().map(bucket).collect())
    }

    /// Its rows, in parts that each weigh about `room`.
    pub async fn parts(&self, room: usize) -> BoxStream<'static, Result<Batches>> {
        let mut batches = self.rows.read().await;
        Box::pin(try_stream! {
            let (mut part, mut weight) = (Vec::new(), 0);
            while let Some(batch) = batches.try_next().await? {
                weight += weight_of(&batch);
                part.push(batch);
                if weight >= room {
                    weight = 0;
                    yield streamed(std::mem::take(&mut part));
                }
            }
            if !part.is_empty() {
                yield streamed(part);
            }
        })
    }
}
