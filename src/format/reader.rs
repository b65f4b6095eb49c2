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
use super::parquet;
use super::row_set::RowSet;
use super::scan::{Batches, OpenFile, Scan};
use super::selection::Selection;
use crate::model::{Error, Result, batch_of};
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
    /// The rows of `file` at the positions `rows`. Batches vary in length.
    pub fn scan(&self, file: Arc<ContentFile>, rows: RowSet, selection: Arc<Selection>) -> Batches {
        let Self { files, layouts, batch_size, max_window_bytes, memory } = self.clone();
        let scan = Scan { files, layouts, file, selection, batch_size, max_window_bytes, memory };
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
