//! Reads the old and new files of a group side by side, so that most unchanged rows cancel as
//! they are decoded and never need to be held.
//!
//! Each large new file is read next to the old files that its rows seem to come from.

use std::cmp::Reverse;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;

use super::align::Aligner;
use super::resources::ahead;
use super::rows::{Input, RowSource};
use super::shelves::Shelf;
use crate::model::{ColumnBounds, Result, Side, Value};

/// Rows of a file, with its bounds of its group's guide column.
pub(super) type Guided = (Input, ColumnBounds);

/// Puts the rows of `inputs` on `unmatched`, both by [`Side`], less some that are equal on both.
pub(super) async fn read_side_by_side(
    source: &Arc<RowSource>,
    guide: Option<usize>,
    inputs: [Vec<Guided>; 2],
    unmatched: &[Shelf; 2],
) -> Result<()> {
    let is_large = |(input, _): &Guided| input.rows.len() >= source.resources.batch_size as u64;
    let [(old, small_old), (new, small_new)] = inputs.map(|inputs| {
        inputs
            .into_iter()
            .sorted_by_key(|(input, _)| Reverse(input.rows.len()))
            .partition::<Vec<_>, _>(is_large)
    });
    let old = Arc::new(OldFiles { guide, unclaimed: Mutex::new(old) });
    let lanes = new
        .into_iter()
        .map(|new| (new.0.file.size, lane(source.clone(), new, old.clone(), unmatched.clone())));
    source.resources.run_all(lanes.collect()).await?;

    let unclaimed = std::mem::take(&mut *old.unclaimed.lock());
    let rest = [(Side::Delete, unclaimed), (Side::Delete, small_old), (Side::Insert, small_new)];
    let rest = rest
        .into_iter()
        .flat_map(|(side, inputs)| inputs.into_iter().map(move |(input, _)| (side, input)));
    let rest = rest.map(|(side, input)| {
        let (size, shelf) = (input.file.size, unmatched[side as usize].clone());
        let batches = source.read(input, &source.compared);
        (size, batches.try_for_each(move |batch| std::future::ready(shelf.push(batch))))
    });
    source.resources.run_all(rest.collect()).await
}

struct OldFiles {
    guide: Option<usize>,
    unclaimed: Mutex<Vec<Guided>>,
}

impl OldFiles {
    /// Takes the old file that `rows` of the file `new` most likely came from.
    fn claim(&self, new: &ColumnBounds, rows: &RecordBatch) -> Option<Input> {
        let value = |row| {
            let column = rows.column(self.guide?);
            Value::from_scalar(&ScalarValue::try_from_array(column, row).ok()?)
        };
        let mut unclaimed = self.unclaimed.lock();
        let at = [0, rows.num_rows() - 1].into_iter().find_map(|row| {
            let value = value(row);
            let holding = unclaimed
                .iter()
                .enumerate()
                .filter(|(_, (_, old))| old.orderings(value.as_ref()).equal);
            // Where bounds overlap, as of random ids, a copy still shares its bounds with its origin.
            holding
                .min_by_key(|(_, (_, old))| (old.lower != new.lower, old.upper != new.upper))
                .map(|(at, _)| at)
        })?;
        Some(unclaimed.remove(at).0)
    }
}

async fn lane(
    source: Arc<RowSource>,
    (new, bounds): Guided,
    old_files: Arc<OldFiles>,
    unmatched: [Shelf; 2],
) -> Result<()> {
    let mut aligner = Aligner::new(unmatched, source.resources.metrics.clone());
    let mut new = source.read(new, &source.aligned);
    let mut old = stream::empty().boxed();
    while let Some(batch) = new.try_next().await? {
        aligner.feed(Side::Insert, batch);
        aligner.run()?;
        while let Some(rows) = aligner.waiting(Side::Insert) {
            if let Some(batch) = old.try_next().await? {
                aligner.feed(Side::Delete, batch);
                aligner.run()?;
            } else if let Some(input) = old_files.claim(&bounds, rows) {
                old = ahead(source.read(input, &source.aligned));
            } else {
                aligner.give_up(Side::Insert)?;
            }
        }
    }
    aligner.give_up(Side::Delete)?;
    while let Some(batch) = old.try_next().await? {
        aligner.feed(Side::Delete, batch);
        aligner.give_up(Side::Delete)?;
    }
    Ok(())
}
