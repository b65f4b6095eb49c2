//! Streams chosen rows and columns of one file, whatever its format.
//!
//! A scan gives every chosen row that its test does not rule out, in file order, or it fails.
//! The file itself says how many rows it has; what its manifest records plays no part.

use std::sync::Arc;

use async_stream::try_stream;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::TryStreamExt;
use itertools::Itertools;

use super::convert::Source;
use super::parquet::{self, SharedValues};
use super::row_set::RowSet;
use super::scan::{Batches, OpenFile, Scan};
use super::selection::Selection;
use crate::model::{Error, Result, Side, Sides, batch_of};
use crate::storage::Files;
use crate::table::{ContentFile, FileFormat, Layouts};

/// Reads a table's data and delete files within one query's memory.
#[derive(Clone)]
pub(crate) struct FileReader {
    pub files: Files,
    pub layouts: Arc<Layouts>,
    pub batch_size: usize,
    pub max_window_bytes: u64,
    /// Each scan reserves its pages and batches under this reservation's consumer.
    pub memory: Arc<MemoryReservation>,
}

impl FileReader {
    fn scan_of(&self, file: Arc<ContentFile>, selection: Arc<Selection>) -> Scan {
        let Self { files, layouts, batch_size, max_window_bytes, memory } = self.clone();
        Scan { files, layouts, file, selection, batch_size, max_window_bytes, memory }
    }

    /// The selected values that two `files` store in the same bytes, if that saves much decoding.
    /// It reads them to tell, so it does not try on a remote store, where bytes cost the most.
    pub async fn shared_values(
        &self,
        files: &Sides<Arc<ContentFile>>,
        selection: &Arc<Selection>,
    ) -> Result<Option<SharedValues>> {
        let is_comparable = |file: &ContentFile| {
            file.format == FileFormat::Parquet
                && file.check_readable().is_ok()
                && self.files.is_local(&file.path)
        };
        // A field that a file lacks may take its value from the partition.
        if files.deletes.partition != files.inserts.partition
            || !Side::BOTH.into_iter().all(|side| is_comparable(&files[side]))
        {
            return Ok(None);
        }
        let scans = Sides::from_fn(|side| self.scan_of(files[side].clone(), selection.clone()));
        parquet::shared_values(scans).await
    }

    /// The rows of `file` at the positions `rows`. Batches vary in length.
    pub fn scan(&self, file: Arc<ContentFile>, rows: RowSet, selection: Arc<Selection>) -> Batches {
        let scan = self.scan_of(file, selection);
        Box::pin(try_stream! {
            if rows.is_none() {
                scan.files.metrics.files_skipped.add(1);
                scan.files.metrics.bytes_skipped.add(scan.file.size as usize);
                return;
            }
            let OpenFile { binding, rows, mut decoded } = open(&scan, rows).await?;
            let needs_positions = binding.sources.iter().any(Source::needs_positions);
            let mut left = rows.len() as usize;
            let mut upcoming = rows.into_iter().map(i64::from);
            while left > 0 {
                let (stored, count) = match &mut decoded {
                    None => (Vec::new(), binding.batch_size.min(left)),
                    Some(batches) => {
                        let batch = batches.try_next().await?.filter(|batch| batch.num_rows() <= left);
                        let batch = batch.ok_or_else(|| Error::bug("a decoder gave other rows than it promised"))?;
                        (batch.columns().to_vec(), batch.num_rows())
                    }
                };
                left -= count;
                let positions = if needs_positions { upcoming.by_ref().take(count).collect() } else { Vec::new() };
                let columns = binding.sources.iter().zip(scan.selection.schema.fields());
                let columns = columns.map(|(source, field)| source.build(&stored, count, &positions, field.data_type()));
                let columns = columns.try_collect().map_err(|error| scan.misfit(error))?;
                drop(stored);
                yield batch_of(&scan.selection.schema, columns, count)?;
                if left > 0 {
                    // Lets fetches start, and a dropped query stop.
                    tokio::task::yield_now().await;
                }
            }
        })
    }
}

#[tracing::instrument(level = "debug", name = "open_file", skip_all, fields(path = scan.file.path))]
async fn open(scan: &Scan, rows: RowSet) -> Result<OpenFile> {
    scan.file.check_readable()?;
    scan.files.metrics.files_read.add(1);
    match &scan.file.format {
        FileFormat::Parquet => parquet::open(scan, rows).await,
        other => Err(scan.file.unsupported(&format!("in the {} format", other.name()))),
    }
}
