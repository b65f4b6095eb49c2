//! Opens a Parquet file: its footer, and its page index on demand.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parquet::DecodeResult;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataPushDecoder};

use crate::model::{Error, Result};
use crate::storage::Files;
use crate::table::ContentFile;

/// How much of a file's end the first request takes. It often holds all of a small file.
const REMOTE_TAIL: u64 = 64 << 10;
const LOCAL_TAIL: u64 = 4 << 10;
const MAX_FOOTER_BYTES: u64 = 256 << 20;

struct Footer {
    metadata: Arc<ParquetMetaData>,
    file_size: u64,
}

/// A Parquet file whose footer has been read.
pub(super) struct ParquetFile {
    pub files: Files,
    pub location: String,
    pub metadata: Arc<ParquetMetaData>,
    pub size: u64,
    tail: Tail,
}

/// The bytes fetched from `start` to the end of the file.
#[derive(Default)]
struct Tail {
    start: u64,
    bytes: Bytes,
}

impl Tail {
    fn get(&self, range: &Range<u64>) -> Option<Bytes> {
        let within =
            range.start.checked_sub(self.start)? as usize..(range.end - self.start) as usize;
        (within.end <= self.bytes.len()).then(|| self.bytes.slice(within))
    }

    async fn fetch(files: &Files, location: &str, size: u64) -> Result<Option<Tail>> {
        const SMALLEST_FILE: u64 = 12;
        if size < SMALLEST_FILE {
            return Ok(None);
        }
        let start =
            size.saturating_sub(if files.is_local(location) { LOCAL_TAIL } else { REMOTE_TAIL });
        match files.try_read_range(location, start..size).await? {
            Some(bytes) if bytes.ends_with(b"PARE") => Err(Error::unsupported(format!(
                "{location} is encrypted, which is not supported; follow an unencrypted copy"
            ))),
            bytes => Ok(bytes
                .filter(|bytes| bytes.ends_with(b"PAR1"))
                .map(|bytes| Tail { start, bytes })),
        }
    }

    /// Feeds `decoder` until it has what it wants, fetching what lies before the tail.
    async fn decode(
        &mut self,
        files: &Files,
        location: &str,
        file_size: u64,
        decoder: parquet::errors::Result<ParquetMetaDataPushDecoder>,
    ) -> Result<(Footer, usize)> {
        let corrupt = |error| files.corrupt(location, error);
        let mut decoder = decoder.map_err(corrupt)?;
        loop {
            let ranges = match decoder.try_decode().map_err(corrupt)? {
                DecodeResult::NeedsData(ranges) => ranges,
                DecodeResult::Data(metadata) => {
                    let size = metadata.memory_size();
                    return Ok((Footer { metadata: Arc::new(metadata), file_size }, size));
                }
                DecodeResult::Finished => return Err(files.corrupt(location, "it has no footer")),
            };
            for range in ranges {
                if range.start >= range.end
                    || range.end > file_size
                    || range.end - range.start > MAX_FOOTER_BYTES
                {
                    return Err(files
                        .corrupt(location, "its footer is misplaced or over 256 MiB, the limit"));
                }
                let bytes = match self.get(&range) {
                    Some(bytes) => bytes,
                    None => files.read_range(location, range.clone()).await?,
                };
                decoder.push_range(range, bytes).map_err(corrupt)?;
            }
        }
    }
}

impl ParquetFile {
    pub async fn open(files: Files, file: &ContentFile) -> Result<Self> {
        let location = &file.path;
        let mut tail = Tail::default();
        let load = async {
            files.metrics.footers_read.add(1);
            let mut size = file.size;
            let mut fetched = Tail::fetch(&files, location, size).await?;
            if fetched.is_none() {
                // Some writers record the wrong size.
                size = files.size(location).await?;
                fetched = Tail::fetch(&files, location, size).await?;
            }
            tail = fetched
                .ok_or_else(|| files.corrupt(location, "it does not end in a Parquet footer"))?;
            let claimed = tail
                .bytes
                .last_chunk()
                .map(|&[a, b, c, d, _, _, _, _]| u32::from_le_bytes([a, b, c, d]));
            if claimed.is_none_or(|length| u64::from(length) + 8 > size) {
                return Err(files.corrupt(location, "its footer is longer than the file"));
            }
            let decoder = ParquetMetaDataPushDecoder::try_new(size)
                .map(|decoder| decoder.with_page_index_policy(PageIndexPolicy::Skip));
            tail.decode(&files, location, size, decoder).await
        };
        let key = files.cache_key(location, "footer");
        let footer =
            files.caches.footers.get_or_load(key, &files.metrics.footer_cache_hits, load).await?;

        let mut groups = footer.metadata.row_groups().iter();
        let rows =
            groups.try_fold(0u64, |sum, group| sum.checked_add(group.num_rows().try_into().ok()?));
        if rows != Some(file.record_count) {
            let problem =
                format!("it does not hold the {} rows that its manifest says", file.record_count);
            return Err(files.corrupt(location, problem));
        }
        let (metadata, size) = (footer.metadata.clone(), footer.file_size);
        Ok(Self { files, location: location.clone(), metadata, size, tail })
    }

    /// Adds the page index to `metadata`, if the file has one.
    pub async fn load_page_index(&mut self) -> Result<()> {
        let Self { files, location, metadata, size, tail } = self;
        let load = async {
            let decoder =
                ParquetMetaDataPushDecoder::try_new_with_metadata(*size, (**metadata).clone())
                    .map(|decoder| decoder.with_page_index_policy(PageIndexPolicy::Optional));
            tail.decode(files, location, *size, decoder).await
        };
        let key = files.cache_key(location, "page index");
        let footer =
            files.caches.footers.get_or_load(key, &files.metrics.footer_cache_hits, load).await?;
        *metadata = footer.metadata.clone();
        Ok(())
    }

    /// The bytes in `range`, if they came with the footer.
    pub fn already_fetched(&self, range: &Range<u64>) -> Option<Bytes> {
        self.tail.get(range)
    }

    /// The rows of each row group, counted from the start of the file.
    pub fn row_groups(&self) -> Vec<Range<u32>> {
        let mut start = 0;
        let rows = self.metadata.row_groups().iter().map(|group| {
            // `open` checked these against the record count, which is within `u32`.
            let rows = start..start + group.num_rows() as u32;
            start = rows.end;
            rows
        });
        rows.collect()
    }

    /// The rows and bytes of each page of a column chunk, if the file has a page index.
    pub fn pages(&self, group: usize, leaf: usize, rows: &Range<u32>) -> Result<Option<Vec<Page>>> {
        let index = self.metadata.offset_index().and_then(|groups| groups.get(group)?.get(leaf));
        let Some(locations) = index.map(|index| index.page_locations()) else { return Ok(None) };
        let first_row = |at: usize| match locations.get(at) {
            Some(page) => rows.start.checked_add(page.first_row_index.try_into().ok()?),
            None => Some(rows.end),
        };
        let pages = locations.iter().enumerate().map(|(at, page)| {
            let start = u64::try_from(page.offset).ok()?;
            let bytes = start..start + u64::try_from(page.compressed_page_size).ok()?;
            Some(Page { rows: first_row(at)?..first_row(at + 1)?, bytes })
                .filter(|page| page.rows.start <= page.rows.end)
        });
        let pages = pages.collect::<Option<Vec<_>>>().filter(|_| first_row(0) == Some(rows.start));
        pages.map(Some).ok_or_else(|| self.corrupt("its page index is invalid"))
    }

    pub fn corrupt(&self, problem: impl std::fmt::Display) -> Error {
        self.files.corrupt(&self.location, problem)
    }
}

/// Bytes of a file, and the rows that need them.
#[derive(Clone)]
pub(super) struct Page {
    pub rows: Range<u32>,
    pub bytes: Range<u64>,
}
