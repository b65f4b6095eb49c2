//! Matches two sets of rows by key, in bounded memory and on all cores.
//!
//! The distinct keys of the first set go into a table. If that grows too large, both sets
//! are scattered by hash into buckets, which are matched apart and spill as needed.
//! Only distinct keys take room, so no amount of repetition can overfill a bucket.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::interleave_record_batch;
use async_trait::async_trait;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::FutureExt;
use futures::future::BoxFuture;
use itertools::Itertools;
use tokio::task::yield_now;

use super::keys::{Key, KeyTable};
use super::resources::Resources;
use super::shelves::{Shelf, Shelves};
use crate::model::Result;

const MAX_FANOUT: usize = 128;
/// Past this depth a table that does not fit means that the pool is too small.
const MAX_DEPTH: u64 = 4;
/// Keeps key numbers within `u32`, and a table near the processor's caches.
const MAX_TABLE_BYTES: usize = 64 << 20;

/// What to do with rows that share a key.
#[async_trait]
pub(super) trait Matching: Send + Sync + 'static {
    /// What is kept for each distinct key of the first set.
    type Tally: Default + Send + Sync;

    fn key(&self) -> &Key;

    /// Notes rows of the first set, given the number of each one's key and the count of keys.
    /// Returns the bytes that the tally needs.
    fn note(
        &self,
        tally: &mut Self::Tally,
        batch: &RecordBatch,
        numbers: &[usize],
        keys: usize,
    ) -> usize;

    /// Deals with a bucket whose first set has been noted.
    async fn finish(&self, table: Table<Self::Tally>, rows: &[Shelf; 2]) -> Result<()>;
}

pub(super) struct Table<T> {
    pub keys: KeyTable,
    pub tally: T,
    _reservation: MemoryReservation,
}

/// The table of `rows`, or else into how many buckets they should be scattered.
pub(super) async fn build<M: Matching>(
    resources: &Resources,
    matching: &M,
    rows: &Shelf,
    depth: u64,
) -> Result<Result<Table<M::Tally>, usize>> {
    let budget = (2 * resources.share).min(MAX_TABLE_BYTES);
    let (mut keys, mut tally, mut noted) = (KeyTable::default(), M::Tally::default(), 0);
    let reservation = resources.reservation("keys", false);
    for batch in rows.read() {
        let batch = batch?;
        let numbers = keys.insert(&matching.key().encode(&batch)?);
        let bytes = matching.note(&mut tally, &batch, &numbers, keys.len()) + keys.memory_size();
        noted += batch.num_rows();
        let can_split = depth < MAX_DEPTH && (keys.len() > 1 || noted < rows.rows());
        match reservation.try_resize(bytes) {
            Err(error) if !can_split => return Err(error.into()),
            Ok(()) if bytes <= budget || !can_split => yield_now().await,
            _ => {
                let in_full = bytes.saturating_mul(rows.rows().div_ceil(noted));
                return Ok(Err((2 * in_full / budget.max(1)).clamp(4, MAX_FANOUT)));
            }
        }
    }
    Ok(Ok(Table { keys, tally, _reservation: reservation }))
}

/// Calls [`Matching::finish`] on buckets that together hold all of `rows`, and empties those.
pub(super) async fn match_all<M: Matching>(
    resources: &Resources,
    matching: Arc<M>,
    rows: [Shelf; 2],
) -> Result<()> {
    visit(resources.clone(), matching, rows, 0).await
}

fn visit<M: Matching>(
    resources: Resources,
    matching: Arc<M>,
    rows: [Shelf; 2],
    depth: u64,
) -> BoxFuture<'static, Result<()>> {
    async move {
        let fanout = match build(&resources, &*matching, &rows[0], depth).await? {
            Ok(table) => {
                matching.finish(table, &rows).await?;
                rows.iter().for_each(Shelf::clear);
                return Ok(());
            }
            Err(fanout) => fanout.max(resources.cores()),
        };
        let buckets = Shelves::new(&resources, 2 * fanout);
        let scattering = rows.into_iter().enumerate().map(|(set, rows)| {
            let targets = (0..fanout).map(|bucket| buckets.shelf(2 * bucket + set)).collect();
            scatter(resources.clone(), matching.key().clone(), rows, targets, depth).boxed()
        });
        let scattering = scattering.collect_vec();
        let children = (0..fanout).map(|bucket| [0, 1].map(|set| buckets.shelf(2 * bucket + set)));
        let children = children
            .map(|rows| visit(resources.clone(), matching.clone(), rows, depth + 1))
            .collect_vec();
        for stage in [scattering, children] {
            if depth == 0 {
                resources
                    .run_all(stage.into_iter().map(|piece| (u64::MAX, piece)).collect())
                    .await?;
            } else {
                for piece in stage {
                    piece.await?;
                }
            }
        }
        Ok(())
    }
    .boxed()
}

/// Moves each row to the one of `targets` that its key's hash picks.
async fn scatter(
    resources: Resources,
    key: Key,
    rows: Shelf,
    targets: Vec<Shelf>,
    depth: u64,
) -> Result<()> {
    /// Gathering from several batches at once keeps the buckets' batches long.
    const GATHERED_BYTES: usize = 8 << 20;
    let hasher = foldhash::quality::FixedState::with_seed(depth);
    let reservation = resources.reservation("rows", true);
    let (mut gathered, mut picks) = (Vec::new(), vec![Vec::new(); targets.len()]);
    let mut batches = rows.drain().peekable();
    while let Some(batch) = batches.next() {
        let batch = batch?;
        for (row, key) in key.encode(&batch)?.iter().enumerate() {
            picks[hasher.hash_one(key.data()) as usize % targets.len()].push((gathered.len(), row));
        }
        let has_room = reservation.try_grow(batch.get_array_memory_size()).is_ok()
            && reservation.size() < GATHERED_BYTES.min(resources.share / 2);
        gathered.push(batch);
        if !has_room || batches.peek().is_none() {
            let sources = gathered.iter().collect_vec();
            for (target, picks) in targets.iter().zip(&mut picks) {
                for picks in picks.chunks(resources.batch_size) {
                    target.push(interleave_record_batch(&sources, picks)?)?;
                }
                picks.clear();
            }
            gathered.clear();
            reservation.free();
        }
        yield_now().await;
    }
    Ok(())
}
