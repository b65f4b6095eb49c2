//! Cancels the rows of two streams that are mostly the same and in the same order.
//!
//! A rewrite usually keeps the order of rows, so the n-th old row is compared with the n-th new
//! one, a column at a time. Where rows came or went, hashes suggest which rows to compare.
//! Only rows that compare equal are cancelled, and all others go on to the exact difference,
//! so a wrong guess costs time and nothing else. Memory is one batch of each stream.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp::not_distinct;
use arrow::compute::{cast, filter_record_batch, take_record_batch};
use arrow::datatypes::{DataType, Schema};
use datafusion::common::hash_utils::{RandomState, create_hashes};
use foldhash::HashMap;
use itertools::Itertools;

use super::keys::encode;
use super::shelves::Shelf;
use crate::model::{Metrics, Result, Side, batch_of};

/// One in this many unmatched rows is remembered, to find the streams' offset again.
const ANCHOR_SPACING: usize = 1024;
const MAX_ANCHORS: usize = 16 << 10;

/// One stream's place.
struct Track {
    /// The rows of its current batch that are not dealt with yet.
    rows: Option<RecordBatch>,
    /// Empty, or ending in the hashes of `rows`.
    hashes: Vec<u64>,
    /// How many rows came before `rows`.
    passed: u64,
    /// How many rows to pass over, since their matches have gone by in the other stream.
    lag: usize,
    /// By hash, where some unmatched rows were.
    anchors: HashMap<u64, u64>,
    unmatched: Shelf,
}

impl Track {
    fn hashes(&mut self) -> Result<&[u64]> {
        let Some(rows) = &self.rows else { return Ok(&[]) };
        if self.hashes.is_empty() {
            self.hashes.resize(rows.num_rows(), 0);
            let flat = rows.columns().iter().filter(|column| !column.data_type().is_nested());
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
            self.unmatched
                .push(without_views(filter_record_batch(&rows.slice(0, count), &unmatched)?)?)?;
        }
        self.passed += count as u64;
        self.rows = (count < rows.num_rows()).then(|| rows.slice(count, rows.num_rows() - count));
        Ok(())
    }

    fn give_up(&mut self, count: usize) -> Result<()> {
        self.advance(&BooleanBuffer::new_unset(count))
    }
}

pub(super) struct Aligner {
    /// By [`Side`].
    tracks: [Track; 2],
    metrics: Metrics,
}

impl Aligner {
    pub fn new(unmatched: [Shelf; 2], metrics: Metrics) -> Self {
        let track = |unmatched| Track {
            rows: None,
            hashes: vec![],
            passed: 0,
            lag: 0,
            anchors: HashMap::default(),
            unmatched,
        };
        Self { tracks: unmatched.map(track), metrics }
    }

    /// The rows of `side` that wait for a match.
    pub fn waiting(&self, side: Side) -> Option<&RecordBatch> {
        self.tracks[side as usize].rows.as_ref()
    }

    /// Gives `side`, which has no waiting rows, its next batch.
    pub fn feed(&mut self, side: Side, batch: RecordBatch) {
        let track = &mut self.tracks[side as usize];
        track.rows = Some(batch).filter(|batch| batch.num_rows() > 0);
        track.hashes.clear();
    }

    /// Passes on the waiting rows of `side` as unmatched.
    pub fn give_up(&mut self, side: Side) -> Result<()> {
        let count = self.waiting(side).map_or(0, RecordBatch::num_rows);
        self.tracks[side as usize].give_up(count)
    }

    /// Matches rows until one side has none waiting.
    pub fn run(&mut self) -> Result<()> {
        while let [Some(old), Some(new)] = Side::BOTH.map(|side| self.waiting(side).cloned()) {
            if let Some((track, rows)) =
                self.tracks.iter_mut().zip([&old, &new]).find(|(track, _)| track.lag > 0)
            {
                let count = track.lag.min(rows.num_rows());
                track.lag -= count;
                track.give_up(count)?;
            } else if !self.match_in_step(&old, &new)? && !self.match_by_hash(&old, &new)? {
                self.lose_step(old.num_rows().min(new.num_rows()))?;
            }
        }
        Ok(())
    }

    /// Compares row n with row n, as far as that pays.
    fn match_in_step(&mut self, old: &RecordBatch, new: &RecordBatch) -> Result<bool> {
        let common = old.num_rows().min(new.num_rows());
        let equal = equal_rows(&old.slice(0, common), &new.slice(0, common))?;
        let (matches, end) =
            (equal.count_set_bits(), equal.set_slices().last().map_or(0, |(_, end)| end));
        // A short run means that rows come and go often, which hashes deal with in one pass.
        if matches == 0 || matches * 4 < end || end * 8 < common {
            return Ok(false);
        }
        let matched = equal.slice(0, end);
        self.cancel([matched.clone(), matched])?;
        Ok(true)
    }

    /// Compares each old row with a new row of the same hash.
    fn match_by_hash(&mut self, old: &RecordBatch, new: &RecordBatch) -> Result<bool> {
        let [old_track, new_track] = &mut self.tracks;
        let (old_hashes, new_hashes) = (old_track.hashes()?, new_track.hashes()?);
        let first_with: HashMap<u64, u32> =
            new_hashes.iter().enumerate().rev().map(|(row, hash)| (*hash, row as u32)).collect();
        let mut pairs: [Vec<u32>; 2] = Default::default();
        let mut is_taken = vec![false; new.num_rows()];
        let mut next = 0;
        for (row, hash) in old_hashes.iter().enumerate() {
            let candidate = if new_hashes.get(next) == Some(hash) {
                Some(next)
            } else {
                first_with.get(hash).map(|row| *row as usize)
            };
            if let Some(other) = candidate.filter(|other| !is_taken[*other]) {
                is_taken[other] = true;
                next = other + 1;
                pairs[0].push(row as u32);
                pairs[1].push(other as u32);
            }
        }
        if pairs[0].len() * 8 < old.num_rows().min(new.num_rows()) {
            return Ok(false);
        }
        let picked = |batch: &RecordBatch, rows: &[u32]| {
            take_record_batch(batch, &UInt32Array::from(rows.to_vec()))
        };
        let equal = equal_rows(&picked(old, &pairs[0])?, &picked(new, &pairs[1])?)?;
        let matched = pairs.map(|rows| {
            let mut matched = vec![false; rows.iter().max().map_or(0, |last| *last as usize + 1)];
            equal.set_indices().for_each(|pair| matched[rows[pair] as usize] = true);
            BooleanBuffer::from(matched)
        });
        self.cancel(matched)?;
        Ok(true)
    }

    fn cancel(&mut self, matched: [BooleanBuffer; 2]) -> Result<()> {
        self.metrics.rows_cancelled.add(2 * matched[0].count_set_bits());
        self.tracks.iter_mut().zip(&matched).try_for_each(|(track, matched)| track.advance(matched))
    }

    /// The waiting rows have little in common. Either they all changed, or a long run came or
    /// went, and then one stream will meet rows that the other has passed.
    fn lose_step(&mut self, count: usize) -> Result<()> {
        for side in Side::BOTH {
            let [first, second] = &mut self.tracks;
            let (this, other) =
                if side == Side::Delete { (first, second) } else { (second, first) };
            let met = this
                .hashes()?
                .iter()
                .enumerate()
                .find_map(|(row, hash)| Some((row, other.anchors.get(hash)?)));
            if let Some((row, anchor)) = met {
                this.lag = row + (other.passed - anchor) as usize;
                self.tracks.iter_mut().for_each(|track| track.anchors.clear());
                return Ok(());
            }
        }
        for track in &mut self.tracks {
            let places: Range<u64> = track.passed..track.passed + count as u64;
            let anchors =
                track.hashes()?.iter().copied().zip(places).step_by(ANCHOR_SPACING).collect_vec();
            if track.anchors.len() < MAX_ANCHORS {
                track.anchors.extend(anchors);
            }
            track.give_up(count)?;
        }
        Ok(())
    }
}

/// Copies the strings out of their pages, which a view would keep alive.
fn without_views(batch: RecordBatch) -> Result<RecordBatch> {
    let (schema, mut columns, rows) = batch.into_parts();
    let mut fields = schema.fields().to_vec();
    for (field, column) in fields.iter_mut().zip(&mut columns) {
        if *field.data_type() == DataType::Utf8View {
            *column = cast(column, &DataType::Utf8)?;
            Arc::make_mut(field).set_data_type(DataType::Utf8);
        }
    }
    batch_of(&Arc::new(Schema::new(fields)), columns, rows)
}

/// Which rows are equal in two batches of one length.
fn equal_rows(old: &RecordBatch, new: &RecordBatch) -> Result<BooleanBuffer> {
    let mut equal = BooleanBuffer::new_set(old.num_rows());
    for (old, new) in old.columns().iter().zip(new.columns()) {
        equal = &equal & &equal_values(old, new)?;
        if equal.count_set_bits() == 0 {
            break;
        }
    }
    Ok(equal)
}

fn equal_values(old: &ArrayRef, new: &ArrayRef) -> Result<BooleanBuffer> {
    if old.data_type().is_nested() {
        let (old, new) = (encode(std::slice::from_ref(old))?, encode(std::slice::from_ref(new))?);
        return Ok(old.iter().zip(&new).map(|(old, new)| old.data() == new.data()).collect());
    }
    Ok(not_distinct(old, new)?.into_parts().0)
}
