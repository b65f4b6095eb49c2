//! Tells, for a row's key and file, which equality deletes hit it. One binary search does that,
//! however many deletes hold the key.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Int64Type, UInt32Type};
use async_trait::async_trait;
use futures::TryStreamExt;
use parking_lot::Mutex;

use super::delete_set::{DeleteSet, Reaching};
use super::deleted_rows::Deaths;
use crate::exec::compare::{BloomFilter, Key, KeyTable, Matching, Sets, Table};
use crate::model::Result;
use crate::plan::Lifetime;

/// Matches keys, which end in their delete's rank, with rows, which end in their file's index and
/// their position.
pub(super) struct Probe {
    pub key: Key,
    pub deletes: DeleteSet,
    /// For each data file.
    pub reaching: Vec<Reaching>,
    pub deaths: Arc<[Mutex<Deaths>]>,
}

/// A delete that holds a key. Its fate is that of a row which it reaches, and so which the newer
/// deletes of its scope reach too.
#[derive(Clone, Copy)]
pub(super) struct Holder {
    key: u32,
    rank: u32,
    /// The rank of the one among those deletes that is live earliest, but for removed ones.
    earliest: Option<u32>,
    any_is_removed: bool,
}

/// A table of keys that is ready to be probed.
pub(super) struct DeletedKeys {
    /// Its holders are by key and rank.
    table: Table<Vec<Holder>>,
    /// Where each key's holders start, and then where the last end.
    starts: Vec<u32>,
    filter: BloomFilter,
}

impl DeletedKeys {
    pub fn new(mut table: Table<Vec<Holder>>, set: &DeleteSet) -> Self {
        let holders = &mut table.tally;
        holders.sort_unstable_by_key(|holder| u64::from(holder.key) << 32 | u64::from(holder.rank));
        let lifetime = |rank: u32| set.deletes[rank as usize].lifetime;
        let mut starts = vec![holders.len() as u32; table.keys.len() + 1];
        let mut next: Option<Holder> = None;
        for (at, holder) in holders.iter_mut().enumerate().rev() {
            starts[holder.key as usize] = at as u32;
            let scope_end = set.scope_ends[holder.rank as usize];
            let newer = next.filter(|next| next.key == holder.key && next.rank < scope_end);
            let is_removed = lifetime(holder.rank) == Lifetime::Removed;
            let own = (!is_removed).then_some(holder.rank);
            let live = own.into_iter().chain(newer.and_then(|newer| newer.earliest));
            holder.earliest = live.min_by_key(|rank| lifetime(*rank));
            holder.any_is_removed = is_removed || newer.is_some_and(|newer| newer.any_is_removed);
            next = Some(*holder);
        }
        Self { filter: table.keys.bloom_filter(), starts, table }
    }

    pub fn keys(&self) -> &KeyTable {
        &self.table.keys
    }
}

impl Probe {
    /// Notes the hits among `rows`.
    pub fn probe(&self, deleted: &DeletedKeys, rows: &RecordBatch) -> Result<()> {
        let files = rows.column(rows.num_columns() - 2).as_primitive::<UInt32Type>();
        let positions = rows.column(rows.num_columns() - 1).as_primitive::<Int64Type>();
        let keys = self.key.encode(rows)?;
        for (row, key) in deleted.keys().find_few(&keys, &deleted.filter) {
            self.note_hit(deleted, key, files.value(row) as usize, positions.value(row) as u32);
        }
        Ok(())
    }

    /// Notes that the row at `position` of `file` has the deleted key with the number `key`.
    pub fn note_hit(&self, deleted: &DeletedKeys, key: usize, file: usize, position: u32) {
        let holders =
            &deleted.table.tally[deleted.starts[key] as usize..deleted.starts[key + 1] as usize];
        for ranks in self.reaching[file].ranges() {
            let oldest =
                holders.get(holders.partition_point(|holder| (holder.rank as usize) < ranks.start));
            let Some(holder) = oldest.filter(|holder| (holder.rank as usize) < ranks.end) else {
                continue;
            };
            let mut deaths = self.deaths[file].lock();
            if holder.any_is_removed {
                deaths.note(position, Lifetime::Removed);
            }
            if let Some(rank) = holder.earliest {
                deaths.note(position, self.deletes.deletes[rank as usize].lifetime);
            }
        }
    }
}

#[async_trait]
impl Matching for Probe {
    type Tally = Vec<Holder>;

    fn key(&self) -> &Key {
        &self.key
    }

    fn note(
        &self,
        holders: &mut Vec<Holder>,
        batch: &RecordBatch,
        numbers: &[usize],
        keys: usize,
    ) -> usize {
        let ranks = batch.column(batch.num_columns() - 1).as_primitive::<UInt32Type>().values();
        for (key, rank) in numbers.iter().zip(ranks) {
            let holder =
                Holder { key: *key as u32, rank: *rank, earliest: None, any_is_removed: false };
            if holders.last().is_none_or(|last| (last.key, last.rank) != (holder.key, holder.rank))
            {
                holders.push(holder);
            }
        }
        // Each key also gets a start, and its share of the filter.
        holders.capacity() * size_of::<Holder>() + 8 * keys
    }

    async fn finish(&self, table: Table<Vec<Holder>>, rows: &Sets) -> Result<()> {
        let deleted = DeletedKeys::new(table, &self.deletes);
        let mut batches = rows.probe.read().await;
        while let Some(batch) = batches.try_next().await? {
            self.probe(&deleted, &batch)?;
        }
        Ok(())
    }
}
