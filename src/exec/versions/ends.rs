//! Finds the delete that ends each version.
//!
//! A row here is the table's columns, then its step, its snapshot and that snapshot's time. Memory
//! is an entry for each distinct row and step, and buckets spill.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, TimestampMicrosecondArray};
use arrow::datatypes::{Int32Type, Int64Type, TimestampMicrosecondType};
use async_trait::async_trait;
use futures::TryStreamExt;

use crate::exec::compare::{Key, Matching, Sets, Table};
use crate::exec::runtime::SpillBuffer;
use crate::model::Result;

/// Matches deletes, as the build set, with versions.
pub(super) struct Ends {
    /// The table's columns.
    pub values: Key,
    /// Takes each version, [with its end](with_ends).
    pub versions: SpillBuffer,
}

/// The snapshot that ended a version, and its time.
type End = (i64, i64);

/// By the number of a row's values, and by step.
type Tally<T> = BTreeMap<(usize, i32), T>;

/// The step, snapshot and time of each row.
fn commits(rows: &RecordBatch) -> impl Iterator<Item = (i32, End)> {
    let column = |from_last: usize| rows.column(rows.num_columns() - from_last);
    let steps = column(3).as_primitive::<Int32Type>().values().iter().copied();
    let snapshots = column(2).as_primitive::<Int64Type>().values().iter().copied();
    let times = column(1).as_primitive::<TimestampMicrosecondType>().values().iter().copied();
    steps.zip(snapshots.zip(times))
}

/// `versions` with two more columns: the snapshot that ended each, and its time.
fn with_ends(versions: &RecordBatch, ends: &[Option<End>]) -> Result<RecordBatch> {
    let snapshots: Int64Array = ends.iter().map(|end| end.map(|(id, _)| id)).collect();
    let times: TimestampMicrosecondArray = ends.iter().map(|end| end.map(|(_, at)| at)).collect();
    let added: [ArrayRef; 2] = [Arc::new(snapshots), Arc::new(times.with_timezone("UTC"))];
    let columns = versions.columns().iter().cloned().chain(added).map(|column| ("", column, true));
    Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
}

#[async_trait]
impl Matching for Ends {
    /// How many such deletes there are.
    type Tally = Tally<(u64, End)>;

    fn key(&self) -> &Key {
        &self.values
    }

    fn note(
        &self,
        tally: &mut Self::Tally,
        deletes: &RecordBatch,
        rows: &[usize],
        _: usize,
    ) -> usize {
        /// With the tree's slack, and the entries that `finish` adds.
        const ENTRY_BYTES: usize = 192;
        for (row, (step, end)) in rows.iter().zip(commits(deletes)) {
            tally.entry((*row, step)).or_insert((0, end)).0 += 1;
        }
        tally.len() * ENTRY_BYTES
    }

    async fn finish(&self, table: Table<Self::Tally>, rows: &Sets) -> Result<()> {
        let mut ranks = Tally::<u64>::new();
        let mut batches = rows.probe.read().await;
        while let Some(versions) = batches.try_next().await? {
            let values = self.values.encode(&versions)?;
            for (row, (step, _)) in table.keys.find(&values).zip(commits(&versions)) {
                row.into_iter().for_each(|row| *ranks.entry((row, step)).or_default() += 1);
            }
        }
        // Each count becomes the rank of its step's first version among those of equal rows.
        let mut earlier = Earlier::default();
        ranks.iter_mut().for_each(|((row, _), count)| *count = earlier.add(*row, *count));
        let mut earlier = Earlier::default();
        let ends = table
            .tally
            .iter()
            .map(|((row, _), (count, end))| ((*row, earlier.add(*row, *count) + count), *end));
        // By row, and by the rank after the last version that each ends.
        let ends: Vec<((usize, u64), End)> = ends.collect();

        let mut batches = rows.probe.read().await;
        while let Some(versions) = batches.try_next().await? {
            let values = self.values.encode(&versions)?;
            let end_of = |(row, (step, _)): (Option<usize>, (i32, End))| {
                let (row, next) = (row?, ranks.get_mut(&(row?, step))?);
                *next += 1;
                let ((of_row, _), end) =
                    ends.get(ends.partition_point(|(at, _)| *at < (row, *next)))?;
                (*of_row == row).then_some(*end)
            };
            let found: Vec<_> =
                table.keys.find(&values).zip(commits(&versions)).map(end_of).collect();
            self.versions.push(with_ends(&versions, &found)?).await?;
        }
        Ok(())
    }
}

/// A running sum that starts again at each row.
#[derive(Default)]
struct Earlier {
    row: usize,
    sum: u64,
}

impl Earlier {
    /// Gives the sum before `count`.
    fn add(&mut self, row: usize, count: u64) -> u64 {
        let before = if row == self.row { self.sum } else { 0 };
        *self = Self { row, sum: before + count };
        before
    }
}
