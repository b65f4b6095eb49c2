//! Cancels rows that a step both lost and gained, and pairs what is left into updates.
//!
//! Lost {a, a, b} and gained {a, c}: delete a and b, insert c. Equal rows count separately.
//! A key with exactly one delete and one insert left is an update.

use std::sync::Arc;

use arrow::array::{Array, BooleanArray, RecordBatch};
use arrow::compute::{filter_record_batch, interleave_record_batch, not};
use arrow::datatypes::Schema;
use async_trait::async_trait;
use itertools::Itertools;
use tokio::task::yield_now;

use super::buckets::{Matching, Table, match_all};
use super::keys::{Key, KeyTable};
use super::resources::Resources;
use super::shelves::{Shelf, Shelves};
use crate::model::{Metrics, Output, Pairing, Result, Shape, Side, batch_of};

/// A step's finished rows, waiting for their turn in the output.
#[derive(Clone)]
pub(super) struct Changes {
    /// Deletes and inserts, by [`Side`].
    pub unpaired: [Shelf; 2],
    /// The old and new rows of updates, by [`Side`].
    pub paired: [Shelf; 2],
    /// For events, updates with the old row's columns and then the new row's.
    pub updates: Shelf,
}

impl Changes {
    pub fn new(resources: &Resources) -> Self {
        let [deletes, inserts, befores, afters, updates] = Shelves::array(resources);
        Self { unpaired: [deletes, inserts], paired: [befores, afters], updates }
    }
}

/// Moves what differs between `rows`, which are by [`Side`], to `changes`. The rows have the
/// output's columns, and then their row id if they pair by it.
pub(super) async fn difference(
    resources: &Resources,
    output: &Output,
    rows: [Shelf; 2],
    changes: &Changes,
) -> Result<()> {
    if output.pairing == Pairing::None {
        return cancel_equal(resources, output, rows, &changes.unpaired).await;
    }
    let left = Shelves::array(resources);
    cancel_equal(resources, output, rows, &left).await?;
    pair(resources, output, left, changes).await
}

/// The fields on which rows must agree to cancel.
pub(super) fn values(output: &Output) -> Key {
    Key::columns(0..output.columns.len())
}

/// The fields on which rows must agree to pair, if they do.
pub(super) fn pairing_key(output: &Output) -> Result<Option<Key>> {
    Ok(match &output.pairing {
        Pairing::None => None,
        Pairing::Key(ids) => Some(Key::fields(&output.columns, ids)?),
        Pairing::RowId => Some(Key::columns([output.columns.len()])),
    })
}

/// Moves `rows` to `left`, less those that are equal on both sides.
pub(super) async fn cancel_equal(
    resources: &Resources,
    output: &Output,
    mut rows: [Shelf; 2],
    left: &[Shelf; 2],
) -> Result<()> {
    if output.pairing == Pairing::RowId {
        // Of equal rows, those with the same id go first, so that the right ones are left to pair.
        let other_ids = Shelves::array(resources);
        cancel(resources, Key::columns(0..=output.columns.len()), rows, other_ids.clone()).await?;
        rows = other_ids;
    }
    cancel(resources, values(output), rows, left.clone()).await
}

async fn cancel(
    resources: &Resources,
    key: Key,
    mut rows: [Shelf; 2],
    mut left: [Shelf; 2],
) -> Result<()> {
    if rows[0].rows() > rows[1].rows() {
        rows.reverse();
        left.reverse();
    }
    match_all(resources, Arc::new(Cancel { key, left, metrics: resources.metrics.clone() }), rows)
        .await
}

pub(super) async fn pair(
    resources: &Resources,
    output: &Output,
    rows: [Shelf; 2],
    changes: &Changes,
) -> Result<()> {
    let pair = Pair {
        key: pairing_key(output)?.unwrap_or_else(|| values(output)),
        pairs_nulls: output.pairing != Pairing::RowId,
        joins: output.shape == Shape::Events,
        changes: changes.clone(),
    };
    match_all(resources, Arc::new(pair), rows).await
}

/// Whether each row of `batch` has a key in `table` that `choose` accepts.
fn choose(
    table: &KeyTable,
    key: &Key,
    batch: &RecordBatch,
    mut choose: impl FnMut(usize) -> bool,
) -> Result<BooleanArray> {
    if table.len() == 0 {
        return Ok(vec![false; batch.num_rows()].into());
    }
    Ok(table
        .find(&key.encode(batch)?)
        .map(|number| number.is_some_and(&mut choose))
        .collect_vec()
        .into())
}

struct Cancel {
    key: Key,
    left: [Shelf; 2],
    metrics: Metrics,
}

#[async_trait]
impl Matching for Cancel {
    /// The copies of each row in the first set that are not cancelled yet.
    type Tally = Vec<u64>;

    fn key(&self) -> &Key {
        &self.key
    }

    fn note(
        &self,
        copies: &mut Vec<u64>,
        _: &RecordBatch,
        numbers: &[usize],
        keys: usize,
    ) -> usize {
        copies.resize(keys, 0);
        numbers.iter().for_each(|number| copies[*number] += 1);
        copies.capacity() * size_of::<u64>()
    }

    async fn finish(&self, mut table: Table<Vec<u64>>, rows: &[Shelf; 2]) -> Result<()> {
        let mut take_copy = |number: usize| {
            let had_one = table.tally[number] > 0;
            table.tally[number] -= u64::from(had_one);
            had_one
        };
        let mut cancelled = 0;
        for batch in rows[1].read() {
            let batch = batch?;
            let matched = choose(&table.keys, &self.key, &batch, &mut take_copy)?;
            cancelled += matched.true_count();
            self.left[1].push(filter_record_batch(&batch, &not(&matched)?)?)?;
            yield_now().await;
        }
        self.metrics.rows_cancelled.add(2 * cancelled);
        for batch in rows[0].read().take(if cancelled == rows[0].rows() { 0 } else { usize::MAX }) {
            let mut batch = batch?;
            if cancelled > 0 {
                batch = filter_record_batch(
                    &batch,
                    &choose(&table.keys, &self.key, &batch, &mut take_copy)?,
                )?;
            }
            self.left[0].push(batch)?;
            yield_now().await;
        }
        Ok(())
    }
}

struct Pair {
    key: Key,
    pairs_nulls: bool,
    /// Whether an update is one row, so that its old half is held until its new half is read.
    joins: bool,
    changes: Changes,
}

#[derive(Default)]
struct Counts {
    /// For each key and side, its rows, counted up to 2.
    rows: Vec<[u8; 2]>,
    held_bytes: usize,
}

impl Counts {
    fn add(&mut self, number: usize, side: Side) {
        let count = &mut self.rows[number][side as usize];
        *count = (*count + 1).min(2);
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
        if self.joins {
            let row_bytes =
                batch.get_array_memory_size() / batch.num_rows() + size_of::<(usize, usize)>();
            counts.held_bytes += row_bytes * (keys - counts.rows.len());
        }
        counts.rows.resize(keys, [0; 2]);
        let row_ids = batch.columns().last().filter(|_| !self.pairs_nulls);
        for (row, number) in numbers.iter().enumerate() {
            if row_ids.is_none_or(|ids| ids.is_valid(row)) {
                counts.add(*number, Side::Delete);
            }
        }
        2 * counts.rows.capacity() + counts.held_bytes
    }

    async fn finish(&self, mut table: Table<Counts>, rows: &[Shelf; 2]) -> Result<()> {
        for batch in rows[Side::Insert as usize].read() {
            let keys = self.key.encode(&batch?)?;
            table
                .keys
                .find(&keys)
                .flatten()
                .for_each(|number| table.tally.add(number, Side::Insert));
            yield_now().await;
        }
        let mut befores = Vec::new();
        let mut places = vec![(0, 0); if self.joins { table.keys.len() } else { 0 }];
        for side in Side::BOTH {
            for batch in rows[side as usize].read() {
                let batch = batch?;
                let mut updated = Vec::new();
                let is_update = choose(&table.keys, &self.key, &batch, |number| {
                    let is_update = table.tally.rows[number] == [1, 1];
                    updated.extend(is_update.then_some(number));
                    is_update
                })?;
                self.changes.unpaired[side as usize]
                    .push(filter_record_batch(&batch, &not(&is_update)?)?)?;
                let halves = filter_record_batch(&batch, &is_update)?;
                match (self.joins, side) {
                    _ if updated.is_empty() => {}
                    (false, _) => self.changes.paired[side as usize].push(halves)?,
                    (true, Side::Delete) => {
                        updated
                            .iter()
                            .enumerate()
                            .for_each(|(row, number)| places[*number] = (befores.len(), row));
                        befores.push(halves);
                    }
                    (true, Side::Insert) => {
                        let picks = updated.iter().map(|number| places[*number]).collect_vec();
                        let old = interleave_record_batch(&befores.iter().collect_vec(), &picks)?;
                        self.changes.updates.push(side_by_side(&old, &halves)?)?;
                    }
                }
                yield_now().await;
            }
        }
        Ok(())
    }
}

fn side_by_side(left: &RecordBatch, right: &RecordBatch) -> Result<RecordBatch> {
    let fields =
        [left, right].into_iter().flat_map(|batch| batch.schema_ref().fields().iter().cloned());
    batch_of(
        &Arc::new(Schema::new(fields.collect_vec())),
        [left.columns(), right.columns()].concat(),
        left.num_rows(),
    )
}
