//! Matches two sets of rows by key, in bounded memory and on all cores: a grace hash join.
//!
//! The distinct keys of the build set go into a table. If that grows too large, both sets
//! are scattered by hash into buckets, which are matched apart and spill as needed.
//! Only distinct keys take room, so no amount of repetition can overfill a bucket.

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use tokio::task::coop::consume_budget;

use super::key_table::KeyTable;
use super::keys::Key;
use crate::exec::runtime::{Resources, Scatter, SpillBuffer, SpillBuffers};
use crate::model::Result;

pub(super) const MAX_FANOUT: usize = 128;
/// Past this depth a table that does not fit means that the pool is too small.
const MAX_DEPTH: u64 = 4;
/// Keeps key numbers within `u32`, and a table near the processor's caches.
const MAX_TABLE_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub(crate) struct Sets {
    /// The rows whose keys go into the table.
    pub build: SpillBuffer,
    /// The rows that are looked up in it.
    pub probe: SpillBuffer,
}

/// What to do with rows that share a key.
#[async_trait]
pub(crate) trait Matching: Send + Sync + 'static {
    /// What is kept for each distinct key of the build set.
    type Tally: Default + Send + Sync;

    fn key(&self) -> &Key;

    /// Notes rows of the build set, given the number of each one's key and the count of keys.
    /// Returns the bytes that the tally needs.
    fn note(
        &self,
        tally: &mut Self::Tally,
        batch: &RecordBatch,
        numbers: &[usize],
        keys: usize,
    ) -> usize;

    /// Deals with a bucket whose build set has been noted.
    async fn finish(&self, table: Table<Self::Tally>, rows: &Sets) -> Result<()>;
}

pub(crate) struct Table<T> {
    pub keys: KeyTable,
    pub tally: T,
    _reservation: MemoryReservation,
}

pub(crate) enum Built<T> {
    Table(Table<T>),
    /// The rows must first be scattered into this many buckets.
    TooLarge {
        fanout: usize,
    },
}

pub(super) fn table_budget(resources: &Resources) -> usize {
    (2 * resources.share).clamp(1, MAX_TABLE_BYTES)
}

/// The table of `rows`, which stay in their buffer. `depth` counts the scatterings so far.
pub(crate) async fn build<M: Matching>(
    resources: &Resources,
    matching: &M,
    rows: &SpillBuffer,
    depth: u64,
) -> Result<Built<M::Tally>> {
    let budget = table_budget(resources);
    let (mut keys, mut tally, mut noted) = (KeyTable::default(), M::Tally::default(), 0);
    let reservation = resources.reservation("keys", false);
    let mut batches = rows.read().await;
    while let Some(batch) = batches.try_next().await? {
        let numbers = keys.insert(&matching.key().encode(&batch)?);
        let bytes = matching.note(&mut tally, &batch, &numbers, keys.len()) + keys.memory_size();
        noted += batch.num_rows();
        let can_split = depth < MAX_DEPTH && (keys.len() > 1 || noted < rows.rows());
        match reservation.try_resize(bytes) {
            Err(error) if !can_split => return Err(error.into()),
            Ok(()) if bytes <= budget || !can_split => consume_budget().await,
            _ => {
                let in_full = bytes.saturating_mul(rows.rows().div_ceil(noted));
                return Ok(Built::TooLarge { fanout: (2 * in_full / budget).clamp(4, MAX_FANOUT) });
            }
        }
    }
    Ok(Built::Table(Table { keys, tally, _reservation: reservation }))
}

/// Calls [`Matching::finish`] on buckets that together hold all of `rows`, and empties those.
pub(crate) async fn match_all<M: Matching>(
    resources: &Resources,
    matching: Arc<M>,
    rows: Sets,
) -> Result<()> {
    visit(resources.clone(), matching, rows, 0).await
}

fn visit<M: Matching>(
    resources: Resources,
    matching: Arc<M>,
    rows: Sets,
    depth: u64,
) -> BoxFuture<'static, Result<()>> {
    async move {
        let fanout = match build(&resources, &*matching, &rows.build, depth).await? {
            Built::TooLarge { fanout } => fanout.max(resources.cores()),
            Built::Table(table) => {
                matching.finish(table, &rows).await?;
                rows.build.clear().await;
                rows.probe.clear().await;
                return Ok(());
            }
        };
        let buffers = SpillBuffers::new(&resources, 2 * fanout);
        let bucket = |at| Sets { build: buffers.buffer(at), probe: buffers.buffer(fanout + at) };
        let scattering = [(rows.build, 0), (rows.probe, fanout)].map(|(rows, first)| {
            let targets = (first..first + fanout).map(|at| buffers.buffer(at)).collect();
            let (scatter, key) = (Scatter::new(&resources, targets), matching.key().clone());
            let piece = async move {
                let mut batches = rows.drain().await;
                while let Some(batch) = batches.try_next().await? {
                    let buckets = key.buckets(&batch, depth, fanout)?;
                    scatter.push(batch, buckets).await?;
                }
                scatter.finish().await
            };
            (u64::MAX, piece)
        });
        resources.run_all(scattering.into()).await?;
        let child = |at| visit(resources.on_one_core(), matching.clone(), bucket(at), depth + 1);
        resources.run_all((0..fanout).map(|at| (u64::MAX, child(at))).collect()).await
    }
    .boxed()
}
