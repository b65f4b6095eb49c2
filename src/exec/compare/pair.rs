//! Pairs a step's deletes and inserts into updates.
//!
//! A key with exactly one delete and one insert is an update; all other rows stay as they are.

use std::sync::Arc;

use arrow::array::{Array, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{filter_record_batch, interleave_record_batch};
use arrow::datatypes::Schema;
use async_trait::async_trait;
use futures::TryStreamExt;
use itertools::Itertools;

use super::grace_hash::{Matching, Sets, Table, match_all};
use super::keys::{ComparedColumns, Key};
use crate::exec::runtime::{Resources, SpillBuffer, SpillBuffers, memory_of};
use crate::model::{Result, Side, Sides, batch_of};

/// A step's finished rows, waiting for their turn in the output.
#[derive(Clone)]
pub(crate) struct Changes {
    pub unpaired: Sides<SpillBuffer>,
    /// The old and new rows of updates.
    pub paired: Sides<SpillBuffer>,
    /// For events, and in place of `paired`: updates with the old row's columns, then the new's.
    pub joined: Option<SpillBuffer>,
}

impl Changes {
    pub fn new(resources: &Resources, joins_updates: bool) -> Self {
        let buffers = SpillBuffers::new(resources, 5);
        let joined = joins_updates.then(|| buffers.buffer(4));
        Self { unpaired: buffers.pair(0), paired: buffers.pair(1), joined }
    }
}

/// Moves `rows` to `changes`, paired by `key`.
pub(crate) async fn pair(
    resources: &Resources,
    layout: &ComparedColumns,
    key: &Key,
    rows: Sides<SpillBuffer>,
    changes: &Changes,
) -> Result<()> {
    let pair = Pair { key: key.clone(), by_row_id: layout.has_row_id, changes: changes.clone() };
    match_all(resources, Arc::new(pair), Sets { build: rows.deletes, probe: rows.inserts }).await
}

struct Pair {
    key: Key,
    /// NULL row ids never pair, though NULL keys do.
    by_row_id: bool,
    changes: Changes,
}

#[derive(Default)]
struct Counts {
    /// For each key, its rows on each side, counted up to 255.
    rows: Vec<Sides<u8>>,
    /// Of the old rows that wait to be joined to their new ones.
    held_bytes: usize,
}

impl Counts {
    fn add(&mut self, number: usize, side: Side) {
        self.rows[number][side] = self.rows[number][side].saturating_add(1);
    }

    fn is_update(&self, number: usize) -> bool {
        self.rows[number] == Sides { deletes: 1, inserts: 1 }
    }
}

#[async_trait]
impl Matching for Pair {
    type Tally = Counts;

    fn key(&self) -> &Key {
        &self.key
    }

    fn note(
        &self,
        counts: &mut Counts,
        batch: &RecordBatch,
        numbers: &[usize],
        keys: usize,
    ) -> usize {
        if self.changes.joined.is_some() {
            let row_bytes = memory_of(batch) / batch.num_rows() + size_of::<(usize, usize)>();
            counts.held_bytes += row_bytes * (keys - counts.rows.len());
        }
        counts.rows.resize(keys, Sides::default());
        let row_ids = batch.columns().last().filter(|_| self.by_row_id);
        for (row, number) in numbers.iter().enumerate() {
            if row_ids.is_none_or(|ids| ids.is_valid(row)) {
                counts.add(*number, Side::Delete);
            }
        }
        2 * counts.rows.capacity() + counts.held_bytes
    }

    async fn finish(&self, mut table: Table<Counts>, rows: &Sets) -> Result<()> {
        let mut inserts = rows.probe.read().await;
        while let Some(batch) = inserts.try_next().await? {
            let keys = self.key.encode(&batch)?;
            table
                .keys
                .find(&keys)
                .flatten()
                .for_each(|number| table.tally.add(number, Side::Insert));
        }
        let is_update = |number| table.tally.is_update(number);
        let updates = (0..table.keys.len()).filter(|number| is_update(*number)).count();
        for (side, buffer) in [(Side::Delete, &rows.build), (Side::Insert, &rows.probe)] {
            let halves = match buffer.rows() {
                all if updates == 0 => BooleanBuffer::new_unset(all),
                all if updates == all => BooleanBuffer::new_set(all),
                _ => table.keys.choose(&self.key, buffer, is_update).await?,
            };
            self.changes.unpaired[side].push_picked(buffer, &!&halves).await?;
            if self.changes.joined.is_none() {
                self.changes.paired[side].push_picked(buffer, &halves).await?;
            }
        }
        match &self.changes.joined {
            Some(joined) if updates > 0 => self.join(&table, rows, joined).await,
            _ => Ok(()),
        }
    }
}

impl Pair {
    /// Puts the two halves of each update side by side.
    async fn join(&self, table: &Table<Counts>, rows: &Sets, joined: &SpillBuffer) -> Result<()> {
        let mut old_rows = OldRows::default();
        for (side, buffer) in [(Side::Delete, &rows.build), (Side::Insert, &rows.probe)] {
            let mut batches = buffer.read().await;
            while let Some(batch) = batches.try_next().await? {
                let keys = self.key.encode(&batch)?;
                let is_update = |number: &usize| table.tally.is_update(*number);
                let numbers = table.keys.find(&keys).map(|at| at.filter(is_update)).collect_vec();
                let is_half =
                    BooleanArray::new(numbers.iter().map(Option::is_some).collect(), None);
                let halves = filter_record_batch(&batch, &is_half)?;
                let updated = numbers.into_iter().flatten().collect_vec();
                match side {
                    _ if updated.is_empty() => {}
                    Side::Delete => old_rows.hold(halves, &updated, table.keys.len()),
                    Side::Insert => joined.push(old_rows.beside(&halves, &updated)?).await?,
                }
            }
        }
        Ok(())
    }
}

/// The old halves of updates, by the number of their key.
#[derive(Default)]
struct OldRows {
    batches: Vec<RecordBatch>,
    places: Vec<(usize, usize)>,
}

impl OldRows {
    fn hold(&mut self, rows: RecordBatch, numbers: &[usize], keys: usize) {
        self.places.resize(keys, (0, 0));
        for (row, number) in numbers.iter().enumerate() {
            self.places[*number] = (self.batches.len(), row);
        }
        self.batches.push(rows);
    }

    /// The old rows of the keys `numbers`, with the columns of `new` after theirs.
    fn beside(&self, new: &RecordBatch, numbers: &[usize]) -> Result<RecordBatch> {
        let picks = numbers.iter().map(|number| self.places[*number]).collect_vec();
        let old = interleave_record_batch(&self.batches.iter().collect_vec(), &picks)?;
        let fields = old.schema_ref().fields().iter().chain(new.schema_ref().fields());
        let schema = Arc::new(Schema::new(fields.cloned().collect_vec()));
        batch_of(&schema, [old.columns(), new.columns()].concat(), new.num_rows())
    }
}

#[cfg(test)]
mod tests {
    use super::super::test_rows::{buffers, contents, keyed_by_id, text};
    use super::*;

    async fn paired(lost: &str, gained: &str, joins_updates: bool) -> Changes {
        let resources = Resources::for_tests();
        let rows = buffers(&resources, lost, gained).await;
        let changes = Changes::new(&resources, joins_updates);
        pair(&resources, &keyed_by_id(), &Key::columns([0]), rows, &changes).await.unwrap();
        changes
    }

    #[tokio::test]
    async fn only_a_key_with_one_row_on_each_side_is_an_update() {
        let changes = paired("1a 2b 2c", "1x 2y 3z", false).await;
        assert_eq!(contents(&changes.paired.deletes).await, "1a");
        assert_eq!(contents(&changes.paired.inserts).await, "1x");
        assert_eq!(contents(&changes.unpaired.deletes).await, "2b 2c");
        assert_eq!(contents(&changes.unpaired.inserts).await, "2y 3z");
    }

    #[tokio::test]
    async fn an_event_holds_both_halves() {
        let joined = paired("1a 2b", "2y", true).await.joined.unwrap();
        let event = joined.read().await.try_next().await.unwrap().unwrap();
        let half = |columns| text(&[event.project(columns).unwrap()]);
        assert_eq!((half(&[0, 1]), half(&[2, 3])), ("2b".into(), "2y".into()));
    }
}
