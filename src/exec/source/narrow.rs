//! Decodes a filter's columns first, so that the others are decoded only for the rows that pass.
//!
//! It only saves work: the filters still judge every row that is read. Memory is a bitmap, and
//! the filter's values of those rows while they are few.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_arrays};
use async_stream::try_stream;
use futures::TryStreamExt;
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::positions::{bitmap_of, take_positions};
use crate::format::{Batches, FileReader, RowSet, Selection, position_field, unpacked};
use crate::model::{Error, Keep, Result, batch_of};
use crate::request::Predicate;
use crate::storage::Files;
use crate::table::{ContentFile, FileFormat};

/// A smaller file is fetched whole, and a second look costs as much as it saves.
const LEAST_FILE_BYTES: u64 = 1 << 20;
/// Past this many rows it gives up, if over one in [`RARE`] has passed.
const TRIAL_ROWS: u64 = 8192;
const RARE: u64 = 8;
/// Past this size, the values that passed are decoded again with the other columns.
const MOST_KEPT_BYTES: u64 = 4 << 20;

pub(super) struct Narrowing {
    /// The filters' columns, then each row's position.
    selection: Arc<Selection>,
    filters: Vec<(Predicate, Keep)>,
    /// For each column of the whole selection, whether the filters read it.
    is_read: Vec<bool>,
}

/// The rows that are worth reading.
struct Narrowed {
    rows: RowSet,
    /// The filters' columns of just those rows, if they were kept.
    values: Option<Vec<RecordBatch>>,
}

/// `selection`, with the text that one of `filters` reads alone in its dictionary, which is soon judged.
pub(super) fn with_judged_text_packed(
    selection: Selection,
    filters: &[(Predicate, Keep)],
) -> Arc<Selection> {
    let is_judged = |name: &str| filters.iter().any(|(filter, _)| filter.reads_only(name));
    Arc::new(selection.with_packed_text(is_judged))
}

impl Narrowing {
    /// `None` unless `filters` leave most columns of `selection` unread.
    pub fn new(selection: &Selection, filters: Vec<(Predicate, Keep)>) -> Option<Self> {
        let is_read = |name: &str| filters.iter().any(|(filter, _)| filter.reads(name));
        let fields = selection.fields.iter().filter(|field| is_read(&field.name)).cloned();
        let mut fields = fields.collect_vec();
        if fields.is_empty() || 2 * fields.len() > selection.fields.len() {
            return None;
        }
        fields.push(position_field());
        let is_read = selection.fields.iter().map(|field| is_read(&field.name)).collect();
        let selection = with_judged_text_packed(selection.with_test_on(fields), &filters);
        Some(Self { selection, filters, is_read })
    }

    /// Only Parquet skips the values of single rows.
    pub fn suits(file: &ContentFile, rows: &RowSet) -> bool {
        let is_few = matches!(rows, RowSet::Only(rows) if rows.len() < TRIAL_ROWS);
        file.format == FileFormat::Parquet && file.size > LEAST_FILE_BYTES && !is_few
    }

    /// As [`FileReader::scan`], less some rows that fail the filters.
    pub fn scan(
        self: Arc<Self>,
        reader: &FileReader,
        file: Arc<ContentFile>,
        rows: RowSet,
        selection: Arc<Selection>,
    ) -> Batches {
        let [first, second] = reader.files.metrics.for_two_readings().map(|metrics| FileReader {
            files: Files { metrics, ..reader.files.clone() },
            ..reader.clone()
        });
        Box::pin(try_stream! {
            let Narrowed { rows, values } = self.narrow(&first, &file, rows).await?;
            let Some(values) = values.filter(|values| !values.is_empty()) else {
                let mut batches = second.scan(file, rows, selection);
                while let Some(batch) = batches.try_next().await? {
                    yield batch;
                }
                return;
            };
            let values = concat_batches(values[0].schema_ref(), &values)?;
            let others = self.is_read.iter().positions(|is_read| !is_read).collect_vec();
            let mut batches = second.scan(file, rows, Arc::new(selection.of_columns(&others)));
            let mut done = 0;
            while let Some(others) = batches.try_next().await? {
                let count = others.num_rows();
                // A slice would be charged for all of `values`.
                let rows = UInt32Array::from_iter_values(done..done + count as u32);
                let mut own = take_arrays(values.columns(), &rows, None)?.into_iter();
                let mut others = others.into_parts().1.into_iter();
                let columns = self.is_read.iter().filter_map(|is_read| if *is_read { own.next() } else { others.next() });
                done += count as u32;
                yield batch_of(&selection.schema, columns.collect(), count)?;
            }
        })
    }

    async fn narrow(
        &self,
        reader: &FileReader,
        file: &Arc<ContentFile>,
        rows: RowSet,
    ) -> Result<Narrowed> {
        let mut batches = reader.scan(file.clone(), rows.clone(), self.selection.clone());
        let (mut passed, mut judged) = (RoaringBitmap::new(), 0);
        let (mut values, mut room) =
            (Vec::new(), Some(MOST_KEPT_BYTES.min(reader.max_window_bytes)));
        while let Some(mut batch) = batches.try_next().await? {
            judged += batch.num_rows() as u64;
            let last = take_positions(
                &mut batch.slice(batch.num_rows().saturating_sub(1), batch.num_rows().min(1)),
            );
            for (filter, keep) in &self.filters {
                batch = match filter.filter(&batch, *keep) {
                    // Another filter, on the change columns, may keep the row from this one.
                    Err(Error::Engine(_)) => return Ok(Narrowed { rows, values: None }),
                    passed => passed?,
                };
            }
            passed |= bitmap_of(&take_positions(&mut batch));
            if let [last] = last[..]
                && judged >= TRIAL_ROWS
                && passed.len() * RARE > judged
            {
                let failed = RowSet::all().within(last.saturating_add(1)) - passed;
                return Ok(Narrowed { rows: &rows - &RowSet::Only(failed), values: None });
            }
            if batch.num_rows() > 0 {
                let batch = unpacked(batch)?;
                room = room.and_then(|room| room.checked_sub(batch.get_array_memory_size() as u64));
                values.extend(room.map(|_| batch));
            }
        }
        Ok(Narrowed { rows: RowSet::Only(passed), values: room.map(|_| values) })
    }
}
