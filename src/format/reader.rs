//! Streams chosen rows and columns of one file, whatever its format.
//!
//! A scan gives every chosen row that its test does not rule out, in file order, or it fails.
//! The file itself says how many rows it has; what its manifest records plays no part.

use std::sync::Arc;

use async_stream::try_stream;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::TryStreamExt;
use itertools::Itertools;

use super::avro;
#[cfg(feature = "orc")]
use super::orc;
use super::packed_text::batch_with;
use super::parquet::{self, SharedValues};
use super::row_set::RowSet;
use super::scan::{Batches, Decoding, Scan, StoredRows};
use super::selection::Selection;
use crate::model::{Result, Side, Sides};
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

    /// Whether a scan of `file` first waits for a footer that [`Self::fetch_footer`] could cache.
    pub fn waits_for_footer(&self, file: &ContentFile) -> bool {
        file.format == FileFormat::Parquet
            && file.size > parquet::SMALL_REMOTE_FILE
            && file.check_readable().is_ok()
            && !self.files.is_local(&file.path)
    }

    /// Readies `file` for a later scan, which will report whatever goes wrong here.
    pub async fn fetch_footer(&self, file: &ContentFile, with_page_index: bool) {
        _ = parquet::fetch_footer(self.files.clone(), file, with_page_index).await;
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
            let Decoding { sources, mut rows } = open(&scan, rows).await?;
            let mut is_first = true;
            while let Some(StoredRows { columns: stored, count, positions }) = rows.try_next().await? {
                if !std::mem::take(&mut is_first) {
                    // Lets fetches start, and a dropped query stop.
                    tokio::task::yield_now().await;
                }
                let columns = sources.iter().zip(scan.selection.schema.fields());
                let columns = columns.map(|(source, field)| source.build(&stored, count, &positions, field.data_type()));
                let columns = columns.try_collect().map_err(|error| scan.misfit(error))?;
                drop(stored);
                yield batch_with(&scan.selection.schema, columns, count)?;
            }
        })
    }
}

#[tracing::instrument(level = "debug", name = "open_file", skip_all, fields(path = scan.file.path))]
async fn open(scan: &Scan, rows: RowSet) -> Result<Decoding> {
    scan.file.check_readable()?;
    scan.files.metrics.files_read.add(1);
    match &scan.file.format {
        FileFormat::Parquet => parquet::open(scan, rows).await.map(Decoding::from),
        FileFormat::Avro => avro::open(scan, rows).await,
        #[cfg(feature = "orc")]
        FileFormat::Orc => orc::open(scan, rows).await.map(Decoding::from),
        #[cfg(not(feature = "orc"))]
        FileFormat::Orc => Err(crate::model::Error::unsupported(format!(
            "{} is an ORC file; build datafusion-iceberg-changes with the feature `orc`",
            scan.file.path
        ))),
        other => Err(scan.file.unsupported(&format!("in the {} format", other.name()))),
    }
}
