//! Decodes a filter's columns first, so that the others are decoded only for the rows that pass.
//!
//! It only saves work: the filters still judge every row that is read. Memory is a bitmap.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::positions::{bitmap_of, take_positions};
use crate::format::{Batches, FileReader, RowSet, Selection, position_field};
use crate::model::{Error, Keep, Result};
use crate::request::Predicate;
use crate::storage::Files;
use crate::table::{ContentFile, FileFormat};

/// A smaller file is fetched whole, and a second look costs as much as it saves.
const LEAST_FILE_BYTES: u64 = 1 << 20;
/// Past this many rows it gives up, if over one in [`RARE`] has passed.
const TRIAL_ROWS: u64 = 8192;
const RARE: u64 = 8;

pub(super) struct Narrowing {
    /// The filters' columns, then each row's position.
    selection: Arc<Selection>,
    filters: Vec<(Predicate, Keep)>,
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
        Some(Self { selection: Arc::new(selection.with_test_on(fields)), filters })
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
        let narrowed = async move {
            let rows = self.narrow(&first, &file, rows).await?;
            Ok::<_, Error>(second.scan(file, rows, selection))
        };
        stream::once(narrowed).try_flatten().boxed()
    }

    async fn narrow(
        &self,
        reader: &FileReader,
        file: &Arc<ContentFile>,
        rows: RowSet,
    ) -> Result<RowSet> {
        let mut batches = reader.scan(file.clone(), rows.clone(), self.selection.clone());
        let (mut passed, mut judged) = (RoaringBitmap::new(), 0);
        while let Some(mut batch) = batches.try_next().await? {
            judged += batch.num_rows() as u64;
            let last = take_positions(
                &mut batch.slice(batch.num_rows().saturating_sub(1), batch.num_rows().min(1)),
            );
            for (filter, keep) in &self.filters {
                batch = match filter.filter(&batch, *keep) {
                    // Another filter, on the change columns, may keep the row from this one.
                    Err(Error::Engine(_)) => return Ok(rows),
                    passed => passed?,
                };
            }
            passed |= bitmap_of(&take_positions(&mut batch));
            if let [last] = last[..]
                && judged >= TRIAL_ROWS
                && passed.len() * RARE > judged
            {
                let failed = RowSet::all().within(last.saturating_add(1)) - passed;
                return Ok(&rows - &RowSet::Only(failed));
            }
        }
        Ok(RowSet::Only(passed))
    }
}
