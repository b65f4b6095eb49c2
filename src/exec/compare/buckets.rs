//! Partitions rows once, as they are read, so that each bucket can be cancelled and paired in
//! memory. Rows that are equal, or that share a key, meet in one bucket.

use arrow::array::RecordBatch;

use super::grace_hash::{MAX_FANOUT, table_budget};
use super::keys::{ComparedColumns, Key};
use crate::exec::runtime::{Resources, Scatter, SpillBuffer, SpillBuffers};
use crate::model::{Result, Side, Sides};

/// Unlike those of the grace hash, which may split a bucket again.
const SEED: u64 = u64::MAX;

pub(crate) struct Buckets {
    key: Key,
    buckets: Vec<Sides<SpillBuffer>>,
    scatters: Sides<Scatter>,
}

impl Buckets {
    /// Enough buckets for about `bytes` of rows.
    pub fn new(resources: &Resources, layout: &ComparedColumns, bytes: usize) -> Self {
        // Equal rows may have different ids, and rows of one id differ: no one key joins both.
        let most = if layout.has_row_id { 1 } else { MAX_FANOUT };
        let count = (2 * bytes).div_ceil(table_budget(resources)).clamp(1, most);
        let buckets = SpillBuffers::pairs(resources, count);
        let targets = |side| buckets.iter().map(|bucket| bucket[side].clone()).collect();
        let scatters = Sides::from_fn(|side| Scatter::new(resources, targets(side)));
        Self { key: layout.key.clone().unwrap_or_else(|| layout.values()), buckets, scatters }
    }

    pub async fn push(&self, side: Side, rows: RecordBatch) -> Result<()> {
        if let [only] = &self.buckets[..] {
            return only[side].push(rows).await;
        }
        let buckets = self.key.buckets(&rows, SEED, self.buckets.len())?;
        self.scatters[side].push(rows, buckets).await
    }

    pub async fn finish(&self) -> Result<Vec<Sides<SpillBuffer>>> {
        self.scatters.deletes.finish().await?;
        self.scatters.inserts.finish().await?;
        Ok(self.buckets.clone())
    }
}
