//! Cancels the rows of two streams that are mostly the same and in the same order.
//!
//! A rewrite usually keeps the order of rows, so the n-th old row is compared with the n-th new
//! one, a column at a time. Where rows came or went, hashes suggest which rows to compare.
//! Only rows that compare equal are cancelled, and all others are handed back as unmatched,
//! so a wrong guess costs time and nothing else. Memory is one batch of each stream.

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp::not_distinct;
use arrow::compute::{filter_record_batch, take};
use datafusion::common::hash_utils::{RandomState, create_hashes};
use foldhash::HashMap;
use itertools::Itertools;

use super::keys::encode;
use crate::model::{Result, Side, Sides};

/// One stream's place.
#[derive(Default)]
struct Track {
    /// The rows of its current batch that are not dealt with yet.
    rows: Option<RecordBatch>,
    /// Empty, or ending in the hashes of `rows`.
    hashes: Vec<u64>,
    unmatched: Vec<RecordBatch>,
}

impl Track {
    fn hashes(&mut self, width: usize) -> Result<&[u64]> {
        let Some(rows) = &self.rows else { return Ok(&[]) };
        if self.hashes.is_empty() {
            self.hashes.resize(rows.num_rows(), 0);
            let flat = rows.columns()[..width].iter().filter(|c| !c.data_type().is_nested());
            create_hashes(flat, &RandomState::default(), &mut self.hashes)?;
        }
        Ok(&self.hashes[self.hashes.len() - rows.num_rows()..])
    }

    /// Deals with the next rows: those that `matched` marks cancel, and the others are unmatched.
    fn advance(&mut self, matched: &BooleanBuffer) -> Result<()> {
        let Some(rows) = self.rows.take() else { return Ok(()) };
        let count = matched.len();
        if matched.count_set_bits() < count {
            let unmatched = BooleanArray::new(!matched, None);
            self.unmatched.push(filter_record_batch(&rows.slice(0, count), &unmatched)?);
        }
        self.rows = (count < rows.num_rows()).then(|| rows.slice(count, rows.num_rows() - count));
        Ok(())
    }
}

pub(crate) struct Aligner {
    tracks: Sides<Track>,
    /// How many leading columns are compared.
    width: usize,
    /// How many times in a row the waiting rows had little in common.
    misses: u32,
    /// The rows cancelled so far, counting both copies.
    pub cancelled: usize,
    /// The rows handed back so far.
    pub unmatched: usize,
}

impl Aligner {
    pub fn new(width: usize) -> Self {
        Self { tracks: Sides::default(), width, misses: 0, cancelled: 0, unmatched: 0 }
    }

    /// The rows of `side` that wait for a match.
    pub fn waiting(&self, side: Side) -> Option<&RecordBatch> {
        self.tracks[side].rows.as_ref()
    }

    /// Gives `side`, which has no waiting rows, its next batch, and matches rows until one side
    /// has none waiting.
    pub fn feed(&mut self, side: Side, batch: RecordBatch) -> Result<()> {
        self.tracks[side].rows = Some(batch).filter(|batch| batch.num_rows() > 0);
        self.tracks[side].hashes.clear();
        while let (Some(old), Some(new)) =
            (self.tracks.deletes.rows.clone(), self.tracks.inserts.rows.clone())
        {
            // Hashing streams that are in different orders is wasted, so it is tried ever less.
            let tries_hashes = self.misses < 4 || self.misses.is_power_of_two();
            if self.match_in_step(&old, &new)?
                || (tries_hashes && self.match_by_hash(&old, &new)?)
            {
                self.misses = 0;
            } else {
                self.misses = self.misses.saturating_add(1);
                let none = BooleanBuffer::new_unset(old.num_rows().min(new.num_rows()));
                self.advance(Sides { deletes: none.clone(), inserts: none })?;
            }
        }
        Ok(())
    }

    /// Whether the streams have had little in common for so long that their orders must differ.
    pub fn seems_reordered(&self) -> bool {
        self.misses > 16
    }

    /// Stops waiting for a match to the rows of `side`.
    pub fn give_up(&mut self, side: Side) {
        let track = &mut self.tracks[side];
        track.unmatched.extend(track.rows.take());
    }

    /// The rows of `side` that have found no match since the last call, in their order.
    pub fn take_unmatched(&mut self, side: Side) -> Vec<RecordBatch> {
        let batches = std::mem::take(&mut self.tracks[side].unmatched);
        self.unmatched += batches.iter().map(RecordBatch::num_rows).sum::<usize>();
        batches
    }

    /// Compares row n with row n, as far as that pays.
    fn match_in_step(&mut self, old: &RecordBatch, new: &RecordBatch) -> Result<bool> {
        let common = old.num_rows().min(new.num_rows());
        let columns = old.columns().iter().zip(new.columns()).take(self.width);
        let columns = columns.map(|(old, new)| Ok((old.slice(0, common), new.slice(0, common))));
        let equal = equal_rows(columns, common)?;
        let (matches, end) =
            (equal.count_set_bits(), equal.set_slices().last().map_or(0, |(_, end)| end));
        // A short run means that rows come and go often, which hashes deal with in one pass.
        if matches == 0 || matches * 4 < end || end * 8 < common {
            return Ok(false);
        }
        self.advance(Sides::from_fn(|_| equal.slice(0, end)))?;
        Ok(true)
    }

    /// Compares each old row with a new row of the same hash.
    fn match_by_hash(&mut self, old: &RecordBatch, new: &RecordBatch) -> Result<bool> {
        let old_hashes = self.tracks.deletes.hashes(self.width)?;
        let new_hashes = self.tracks.inserts.hashes(self.width)?;
        let first_with: HashMap<u64, usize> =
            new_hashes.iter().enumerate().rev().map(|(row, hash)| (*hash, row)).collect();
        let mut pairs: Sides<Vec<u32>> = Sides::default();
        let mut is_taken = vec![false; new.num_rows()];
        let mut next = 0;
        for (row, hash) in old_hashes.iter().enumerate() {
            let is_next = new_hashes.get(next) == Some(hash);
            let candidate = if is_next { Some(next) } else { first_with.get(hash).copied() };
            if let Some(other) = candidate.filter(|other| !is_taken[*other]) {
                is_taken[other] = true;
                next = other + 1;
                pairs.deletes.push(row as u32);
                pairs.inserts.push(other as u32);
            }
        }
        let count = pairs.deletes.len();
        if count == 0 || count * 8 < old.num_rows().min(new.num_rows()) {
            return Ok(false);
        }
        let pairs = pairs.map(UInt32Array::from);
        let columns = old.columns().iter().zip(new.columns()).take(self.width);
        let picked = columns.map(|(old, new)| {
            Ok((take(old, &pairs.deletes, None)?, take(new, &pairs.inserts, None)?))
        });
        let equal = equal_rows(picked, count)?;
        self.advance(pairs.map(|rows| {
            let rows = rows.values();
            let mut matched = vec![false; rows.iter().max().map_or(0, |last| *last as usize + 1)];
            equal.set_indices().for_each(|pair| matched[rows[pair] as usize] = true);
            BooleanBuffer::from(matched)
        }))?;
        Ok(true)
    }

    fn advance(&mut self, matched: Sides<BooleanBuffer>) -> Result<()> {
        self.cancelled += 2 * matched.deletes.count_set_bits();
        Side::BOTH.into_iter().try_for_each(|side| self.tracks[side].advance(&matched[side]))
    }
}

/// Which of `count` rows are equal in every pair of an old and a new column.
pub(crate) fn equal_rows(
    columns: impl Iterator<Item = Result<(ArrayRef, ArrayRef)>>,
    count: usize,
) -> Result<BooleanBuffer> {
    let mut equal = BooleanBuffer::new_set(count);
    for pair in columns {
        let (old, new) = pair?;
        equal = &equal & &equal_values(old, new)?;
        if equal.count_set_bits() == 0 {
            break;
        }
    }
    Ok(equal)
}

fn equal_values(old: ArrayRef, new: ArrayRef) -> Result<BooleanBuffer> {
    if old.data_type().is_nested() {
        let (old, new) = (encode(&[old])?, encode(&[new])?);
        return Ok(old
            .iter()
            .zip(&new)
            .map(|(old, new)| old.data() == new.data())
            .collect_vec()
            .into());
    }
    Ok(not_distinct(&old, &new)?.into_parts().0)
}

#[cfg(test)]
mod tests {
    use super::super::test_rows::{batch, text};
    use super::*;

    fn unmatched(lost: &str, gained: &str) -> (String, String) {
        let mut aligner = Aligner::new(2);
        aligner.feed(Side::Delete, batch(lost)).unwrap();
        aligner.feed(Side::Insert, batch(gained)).unwrap();
        let left = Sides::from_fn(|side| {
            aligner.give_up(side);
            text(&aligner.take_unmatched(side))
        });
        (left.deletes, left.inserts)
    }

    #[test]
    fn an_edited_row_is_left() {
        assert_eq!(unmatched("1a 2b 3c", "1a 2x 3c"), ("2b".into(), "2x".into()));
    }

    #[test]
    fn rows_after_a_deleted_one_still_match() {
        assert_eq!(unmatched("1a 2b 3c", "2b 3c"), ("1a".into(), String::new()));
    }

    #[test]
    fn a_row_cancels_one_copy() {
        assert_eq!(unmatched("1a 1a 1a", "1a"), ("1a 1a".into(), String::new()));
    }
}
