//! Settles the rows that an old and a new file store mostly in the same bytes.
//!
//! Only the columns that differ are decoded to find the changed rows, and the others are then
//! read for those rows alone, from one of the files.

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_stream::try_stream;
use futures::{Stream, TryStreamExt};
use itertools::Itertools;
use parking_lot::Mutex;
use roaring::RoaringBitmap;

use super::row_source::{BoundedRows, FileRows, RowSource};
use super::unmatched_rows::Unmatched;
use crate::exec::compare::equal_rows;
use crate::format::{Batches, RowSet, SharedValues};
use crate::model::{Error, Result, Side, Sides, batch_of};

/// Takes such rows out of `files`, and gives those that changed to `unmatched`.
pub(super) async fn settle_twins(
    source: &Arc<RowSource>,
    files: &mut Sides<Vec<BoundedRows>>,
    unmatched: &Arc<Unmatched>,
) -> Result<()> {
    // A filter skips pages by their statistics, without reading them.
    if source.aligned.selection.may_skip_rows() {
        return Ok(());
    }
    let settled = Arc::new(Mutex::new(Vec::new()));
    let pieces = likely_twins(files, source.resources.batch_size as u64).into_iter().map(|at| {
        let twins = Sides::from_fn(|side| files[side][at[side]].rows.clone());
        let (source, unmatched, settled) = (source.clone(), unmatched.clone(), settled.clone());
        let bytes = twins.inserts.bytes();
        let piece = async move {
            let rows = settle(&source, twins, &unmatched).await?;
            settled.lock().push((at, RowSet::Only(rows)));
            Ok(())
        };
        (bytes, piece)
    });
    source.resources.run_all(pieces.collect()).await?;
    for (at, rows) in settled.lock().drain(..) {
        for side in Side::BOTH {
            let left = &mut files[side][at[side]].rows.rows;
            *left = &*left - &rows;
        }
    }
    Ok(())
}

/// Pairs of files of at least `least_rows` that seem to start alike, each file in one at most.
fn likely_twins(files: &Sides<Vec<BoundedRows>>, least_rows: u64) -> Vec<Sides<usize>> {
    let large = |side: Side| {
        files[side].iter().enumerate().filter(move |(_, file)| file.rows.expected() >= least_rows)
    };
    let mut by_start = large(Side::Delete).into_group_map_by(|(_, old)| old.bounds.lower.clone());
    let twins = large(Side::Insert).filter_map(|(inserts, new)| {
        let olds = by_start.get_mut(&new.bounds.lower)?;
        let distance = |old: &BoundedRows| old.rows.file.size.abs_diff(new.rows.file.size);
        let nearest = olds.iter().position_min_by_key(|(_, old)| distance(old))?;
        Some(Sides { deletes: olds.swap_remove(nearest).0, inserts })
    });
    twins.collect()
}

/// Returns the positions that it dealt with.
async fn settle(
    source: &RowSource,
    twins: Sides<FileRows>,
    unmatched: &Unmatched,
) -> Result<RoaringBitmap> {
    let (files, whole) =
        (Sides::from_fn(|side| twins[side].file.clone()), &source.aligned.selection);
    let Some(SharedValues { rows, columns }) = source.reader.shared_values(&files, whole).await?
    else {
        return Ok(RoaringBitmap::new());
    };
    let end = rows.max().map_or(0, |last| last.saturating_add(1));
    let rows = rows & twins.deletes.rows.within(end) & twins.inserts.rows.within(end);
    let differing = columns.iter().positions(|is_shared| !is_shared).collect_vec();
    let part = Arc::new(whole.of_columns(&differing));
    let scan = |side: Side, rows: &RoaringBitmap, selection: &Arc<_>| {
        let rows = RowSet::Only(rows.clone());
        source.timed(source.reader.scan(files[side].clone(), rows, Arc::clone(selection)))
    };
    if rows.is_empty() {
        return Ok(rows);
    }

    source.resources.metrics.rows_in_equal_pages.add(rows.len() as usize);
    let (mut changed, mut done) = (RoaringBitmap::new(), 0);
    let mut pairs = Box::pin(in_step(Sides::from_fn(|side| scan(side, &rows, &part))));
    while let Some(pair) = pairs.try_next().await? {
        let _timer = source.resources.metrics.compare_time.timer();
        let columns = pair.deletes.columns().iter().cloned().zip(pair.inserts.columns().to_vec());
        let equal = equal_rows(columns.map(Ok), pair.deletes.num_rows())?;
        changed.extend((!&equal).set_indices().filter_map(|at| rows.select(done + at as u32)));
        done += equal.len() as u32;
    }
    source.resources.metrics.rows_cancelled.add(2 * (rows.len() - changed.len()) as usize);
    if changed.is_empty() {
        return Ok(rows);
    }

    let inputs = Sides::from_fn(|side| unmatched.register(side, &files[side]));
    let deletes = scan(Side::Delete, &changed, &part);
    let mut pairs =
        Box::pin(in_step(Sides { deletes, inserts: scan(Side::Insert, &changed, whole) }));
    while let Some(Sides { deletes: old_part, inserts: new }) = pairs.try_next().await? {
        let mut columns = new.columns().to_vec();
        differing.iter().zip(old_part.columns()).for_each(|(at, old)| columns[*at] = old.clone());
        let old = batch_of(new.schema_ref(), columns, new.num_rows())?;
        for (side, rows) in (Sides { deletes: old, inserts: new }) {
            unmatched.push(inputs[side], vec![source.aligned.apply(rows)?]).await?;
        }
    }
    Ok(rows)
}

/// The rows of two streams of one length, in batches of equal lengths.
fn in_step(mut streams: Sides<Batches>) -> impl Stream<Item = Result<Sides<RecordBatch>>> {
    try_stream! {
        let mut waiting: Sides<Option<RecordBatch>> = Sides::default();
        loop {
            for side in Side::BOTH {
                if waiting[side].is_none() {
                    waiting[side] = streams[side].try_next().await?;
                }
            }
            let both = match (waiting.deletes.take(), waiting.inserts.take()) {
                (Some(deletes), Some(inserts)) => Sides { deletes, inserts },
                (None, None) => break,
                _ => Err(Error::bug("two readings of the same positions differ in length"))?,
            };
            let count = both.deletes.num_rows().min(both.inserts.num_rows());
            waiting = Sides::from_fn(|side| {
                let left = both[side].num_rows() - count;
                (left > 0).then(|| both[side].slice(count, left))
            });
            yield both.map(|batch| batch.slice(0, count));
        }
    }
}
