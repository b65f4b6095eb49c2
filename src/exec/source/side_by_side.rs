//! Reads the old and new files of a group side by side, so that most unchanged rows cancel as
//! they are decoded and never need to be held.
//!
//! Each large new file is read next to the old files that its rows seem to come from. Where the
//! rows turn out to have been dealt out anew, the rest of the new files waits for all old ones.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use futures::{FutureExt, TryStreamExt, try_join};
use itertools::Itertools;
use parking_lot::Mutex;

use super::equal_pages::settle_twins;
use super::row_source::{BoundedRows, FileRows, RowSource};
use super::unmatched_rows::{Candidates, InputId, Unmatched};
use crate::exec::compare::Aligner;
use crate::exec::runtime::SpillBuffer;
use crate::exec::schedule::StepWork;
use crate::format::Batches;
use crate::model::{ColumnBounds, Result, Side, Sides, Value, spawn, timed};

/// A lone file is cut into ranges for several cores, of at least this many rows.
const LEAST_RANGE_ROWS: u64 = 1 << 18;
/// A lane judges how well its files match after this many batches of unmatched rows.
const TRIAL_BATCHES: usize = 16;

/// Those rows of `files` and `carried` that may be changes: all but some that are equal on both sides.
pub(super) async fn read_side_by_side(
    source: &Arc<RowSource>,
    work: &StepWork,
    guide: Option<usize>,
    mut files: Sides<Vec<BoundedRows>>,
    carried: Option<SpillBuffer>,
) -> Result<Candidates> {
    let expected = files.deletes.iter().chain(&files.inserts).map(|file| file.rows.expected());
    let expected = expected.fold(0, u64::saturating_add);
    let unmatched = Arc::new(Unmatched::new(source, carried, expected, work.is_compaction));
    settle_twins(source, &mut files, &unmatched).await?;

    let is_large = |file: &BoundedRows| file.rows.expected() >= source.resources.batch_size as u64;
    let large = Sides::from_fn(|side| {
        files[side].sort_by_key(|file| Reverse(file.rows.expected()));
        let count = files[side].partition_point(is_large);
        files[side].drain(..count).collect_vec()
    });
    let read_whole = |side: Side, file: BoundedRows| {
        let (source, unmatched) = (source.clone(), unmatched.clone());
        let bytes = file.rows.bytes();
        let piece = async move {
            Input::open(&source, &unmatched, side, file.rows).give_up(&unmatched).await
        };
        (bytes, piece.boxed())
    };
    let (mut lanes, mut origins, cores) = (Vec::new(), Vec::new(), source.resources.cores());
    for family in families(cores, large) {
        let has_one_lane = family.inserts.len() == 1;
        // Reading one side after the other must leave no core idle.
        let may_wait = unmatched.keeps_tags()
            && Side::BOTH.into_iter().all(|side| family[side].len() >= cores.max(2));
        let old = Arc::new(Origins {
            guide,
            has_one_lane,
            unclaimed: Mutex::new(family.deletes),
            most_paused: if may_wait { cores } else { 0 },
            paused: AtomicUsize::new(0),
            waiting: Mutex::default(),
        });
        lanes.extend(family.inserts.into_iter().map(|new| {
            (
                new.rows.bytes(),
                read_lane(source.clone(), new, old.clone(), unmatched.clone()).boxed(),
            )
        }));
        origins.push(old);
    }
    let small =
        files.into_iter().flat_map(|(side, files)| files.into_iter().map(move |file| (side, file)));
    let pieces = lanes.into_iter().chain(small.map(|(side, file)| read_whole(side, file)));
    source.resources.run_all(pieces.collect()).await?;

    let unclaimed =
        origins.iter().flat_map(|origins| std::mem::take(&mut *origins.unclaimed.lock()));
    source
        .resources
        .run_all(unclaimed.map(|file| read_whole(Side::Delete, file)).collect())
        .await?;

    let waiting = origins.iter().flat_map(|origins| std::mem::take(&mut *origins.waiting.lock()));
    let waiting =
        waiting.map(|(bytes, input)| (bytes, give_up_all(vec![input], unmatched.clone())));
    let waiting = waiting.collect_vec();
    if !waiting.is_empty() {
        unmatched.end_old_rows().await?;
        source.resources.run_all(waiting).await?;
    }
    unmatched.settle().await
}

/// Splits `files` into sets whose new rows are sought among their old ones. Only a lone rewritten
/// file is split, by its rows, so that it gets every core.
fn families(cores: usize, files: Sides<Vec<BoundedRows>>) -> Vec<Sides<Vec<BoundedRows>>> {
    let ([old], [_]) = (&files.deletes[..], &files.inserts[..]) else { return vec![files] };
    let rows = old.rows.file.record_count.min(u32::MAX.into());
    // A lane keeps two cores busy.
    let count = (cores as u64 / 2).min(rows / LEAST_RANGE_ROWS).max(1);
    let row = |lane| if lane == count { u32::MAX } else { (rows * lane / count) as u32 };
    let part = |side: Side, lane| BoundedRows {
        rows: files[side][0].rows.within(row(lane)..row(lane + 1)),
        bounds: ColumnBounds::UNKNOWN,
    };
    (0..count).map(|lane| Sides::from_fn(|side| vec![part(side, lane)])).collect()
}

/// The old files that no new file is being compared with yet.
struct Origins {
    guide: Option<usize>,
    has_one_lane: bool,
    unclaimed: Mutex<Vec<BoundedRows>>,
    /// How many lanes have asked to wait in the middle of their file, which keeps its pages in memory.
    paused: AtomicUsize,
    most_paused: usize,
    /// The new files that wait for all old ones, with their bytes.
    waiting: Mutex<Vec<(u64, Input)>>,
}

impl Origins {
    fn try_to_pause(&self) -> bool {
        self.paused.fetch_add(1, Ordering::Relaxed) < self.most_paused
    }

    fn seems_dealt_anew(&self) -> bool {
        self.most_paused > 0 && self.paused.load(Ordering::Relaxed) > 0
    }

    /// Takes the old file that has just the bounds `new`, if only one has.
    fn claim_copied(&self, new: &ColumnBounds) -> Option<FileRows> {
        let mut unclaimed = self.unclaimed.lock();
        let is_same = |old: &BoundedRows| {
            new.lower.is_some() && old.bounds.lower == new.lower && old.bounds.upper == new.upper
        };
        let at = unclaimed.iter().positions(is_same).exactly_one().ok()?;
        Some(unclaimed.remove(at).rows)
    }

    /// Takes the old file that `rows`, of a file with the bounds `new`, most likely came from.
    fn claim(&self, new: &ColumnBounds, rows: &RecordBatch) -> Option<FileRows> {
        let value = |row| {
            let column = rows.column(self.guide?);
            Value::from_scalar(&ScalarValue::try_from_array(column, row).ok()?)
        };
        let mut unclaimed = self.unclaimed.lock();
        let at = [0, rows.num_rows() - 1].into_iter().find_map(|row| {
            let value = value(row);
            let bounds = unclaimed.iter().map(|old| &old.bounds).enumerate();
            let holding = bounds.filter(|(_, old)| old.orderings(value.as_ref()).equal);
            // Where bounds overlap, as of random ids, a copy still shares its bounds with its origin.
            holding.min_by_key(|(_, old)| (old.lower != new.lower, old.upper != new.upper))
        });
        let at = at?.0;
        Some(unclaimed.remove(at).rows)
    }
}

/// A file that is being read.
struct Input {
    id: InputId,
    batches: Batches,
}

impl Input {
    fn open(source: &RowSource, unmatched: &Unmatched, side: Side, rows: FileRows) -> Self {
        Self {
            id: unmatched.register(side, &rows.file),
            batches: source.read(rows, &source.aligned),
        }
    }

    /// Leaves all of its remaining rows unmatched.
    async fn give_up(mut self, unmatched: &Unmatched) -> Result<()> {
        while let Some(batch) = self.batches.try_next().await? {
            unmatched.push(self.id, vec![batch]).await?;
        }
        Ok(())
    }
}

async fn read_lane(
    source: Arc<RowSource>,
    new: BoundedRows,
    origins: Arc<Origins>,
    unmatched: Arc<Unmatched>,
) -> Result<()> {
    let (resources, metrics) = (&source.resources, &source.resources.metrics);
    let mut aligner = Aligner::new(source.layout.column_count());
    let feed = |aligner: &mut Aligner, side, batch| {
        let _timer = metrics.compare_time.timer();
        aligner.feed(side, batch)
    };
    let bytes = new.rows.bytes();
    let (bounds, mut new) = (new.bounds, Input::open(&source, &unmatched, Side::Insert, new.rows));
    let open_old = |rows| {
        let input = Input::open(&source, &unmatched, Side::Delete, rows);
        Input { id: input.id, batches: resources.ahead(input.batches) }
    };
    let mut old = origins.claim_copied(&bounds).map(open_old);
    if old.is_none() && origins.seems_dealt_anew() {
        origins.waiting.lock().push((bytes, new));
        return Ok(());
    }
    let mut pauses = false;
    while let Some(batch) = new.batches.try_next().await? {
        feed(&mut aligner, Side::Insert, batch)?;
        loop {
            if let Some(old) = &old {
                unmatched.push(old.id, aligner.take_unmatched(Side::Delete)).await?;
            }
            let Some(waiting) = aligner.waiting(Side::Insert) else { break };
            if let Some(input) = &mut old {
                match input.batches.try_next().await? {
                    Some(batch) => feed(&mut aligner, Side::Delete, batch)?,
                    None => old = None,
                }
            } else if let Some(rows) = origins.claim(&bounds, waiting) {
                old = Some(open_old(rows));
            } else {
                aligner.give_up(Side::Insert);
            }
        }
        unmatched.push(new.id, aligner.take_unmatched(Side::Insert)).await?;
        let has_little_in_common = old.is_some()
            && aligner.unmatched
                > (TRIAL_BATCHES * resources.batch_size).max(2 * aligner.cancelled);
        pauses = (has_little_in_common || (old.is_none() && origins.seems_dealt_anew()))
            && origins.try_to_pause();
        if pauses || (origins.has_one_lane && aligner.seems_reordered()) {
            break;
        }
    }
    metrics.rows_cancelled.add(aligner.cancelled);
    aligner.give_up(Side::Delete);
    if let Some(old) = &old {
        unmatched.push(old.id, aligner.take_unmatched(Side::Delete)).await?;
    }
    let mut rest: Vec<Input> = old.into_iter().collect();
    if pauses {
        origins.waiting.lock().push((bytes, new));
        return give_up_all(rest, unmatched).await;
    }
    if !(origins.has_one_lane && aligner.seems_reordered()) {
        return give_up_all(rest, unmatched).await;
    }
    // As after a sort into one file. In step, the two sides would hardly keep two cores busy.
    let unclaimed = std::mem::take(&mut *origins.unclaimed.lock());
    rest.extend(
        unclaimed.into_iter().map(|old| Input::open(&source, &unmatched, Side::Delete, old.rows)),
    );
    let of_old = timed(metrics.elapsed_compute.clone(), give_up_all(rest, unmatched.clone()));
    try_join!(spawn(of_old), new.give_up(&unmatched)).map(drop)
}

async fn give_up_all(inputs: Vec<Input>, unmatched: Arc<Unmatched>) -> Result<()> {
    for input in inputs {
        input.give_up(&unmatched).await?;
    }
    Ok(())
}
