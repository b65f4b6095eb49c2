//! Opens a Parquet file: its footer, and its page index on demand.

use std::error::Error as StdError;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parquet::DecodeResult;
use parquet::file::metadata::{
    PageIndexPolicy, ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataPushDecoder,
    ParquetMetaDataReader, ParquetStatisticsPolicy,
};

use super::thrift::{schema_depth, without_dremio_lists};
use crate::format::scan::guarded;
use crate::model::{Error, Result};
use crate::storage::Files;
use crate::table::ContentFile;
use crate::table::avro::Problem;

/// A remote file up to this size is fetched whole with its footer.
pub(in crate::format) const SMALL_REMOTE_FILE: u64 = 1 << 20;
const REMOTE_TAIL: u64 = 64 << 10;
const LOCAL_TAIL: u64 = 4 << 10;
const MAX_FOOTER_BYTES: u64 = 256 << 20;
/// A list or map takes two of Parquet's levels.
const MAX_SCHEMA_DEPTH: usize = 100;
/// The footer's length and the magic number.
const TRAILER_BYTES: u64 = 8;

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

    /// `None` if no Parquet file ends at `size`.
    async fn fetch(
        files: &Files,
        location: &str,
        size: u64,
        wanted: Wanted,
    ) -> Result<Option<Tail>> {
        const SMALLEST_FILE: u64 = 12;
        if size < SMALLEST_FILE {
            return Ok(None);
        }
        let length = match wanted {
            _ if files.is_local(location) => LOCAL_TAIL,
            Wanted::RowCount => REMOTE_TAIL,
            Wanted::Pages if size <= SMALL_REMOTE_FILE => size,
            // Enough for the footer and the page index of most files.
            Wanted::Pages => (size / 256).clamp(REMOTE_TAIL, SMALL_REMOTE_FILE),
        };
        let start = size.saturating_sub(length);
        match files.try_read_range(location, start..size).await? {
            Some(bytes) if bytes.ends_with(b"PARE") => Err(Error::unsupported(format!(
                "{location} is encrypted, which is not supported; follow an unencrypted copy"
            ))),
            bytes => Ok(bytes
                .filter(|bytes| bytes.ends_with(b"PAR1"))
                .map(|bytes| Tail { start, bytes })),
        }
    }

    /// The footer's bytes. What is missing of them is fetched, with the page index before them.
    async fn footer(&mut self, files: &Files, location: &str) -> Result<Bytes> {
        let end = self.start + self.bytes.len() as u64 - TRAILER_BYTES;
        let length = self
            .bytes
            .last_chunk()
            .map(|&[a, b, c, d, _, _, _, _]| u64::from(u32::from_le_bytes([a, b, c, d])));
        let misplaced = || files.corrupt(location, "its footer is misplaced");
        let length = length.filter(|length| *length <= end).ok_or_else(misplaced)?;
        if length > MAX_FOOTER_BYTES {
            let problem = Problem::unsupported("its footer is over 256 MiB, the limit");
            return Err(problem.in_file(files, location));
        }
        if end - length < self.start {
            let index_guess =
                if files.is_local(location) { 0 } else { SMALL_REMOTE_FILE.min(4 * length) };
            let start = (end - length).saturating_sub(index_guess);
            let earlier = files.read_range(location, start..self.start).await?;
            *self = Tail { start, bytes: [&earlier[..], &self.bytes].concat().into() };
        }
        self.get(&(end - length..end)).ok_or_else(misplaced)
    }
}

/// What a file is opened for.
#[derive(Clone, Copy)]
enum Wanted {
    RowCount,
    Pages,
}

fn decode_footer(files: &Files, location: &str, bytes: &[u8]) -> Result<ParquetMetaData> {
    if schema_depth(bytes) > MAX_SCHEMA_DEPTH {
        return Err(Error::unsupported(format!(
            "the schema of {location} is nested over {MAX_SCHEMA_DEPTH} deep, the limit; rewrite it"
        )));
    }
    let decode = |bytes: &[u8], statistics| {
        let options = ParquetMetaDataOptions::new().with_column_stats_policy(statistics);
        guarded(files, location, "Parquet", || {
            ParquetMetaDataReader::decode_metadata_with_options(bytes, Some(&options))
        })
    };
    // Neither Dremio's extension nor statistics that do not decode keep the rows from being read.
    let metadata = decode(bytes, ParquetStatisticsPolicy::KeepAll).or_else(|error| {
        let repaired = without_dremio_lists(bytes).map_err(|_| error)?;
        decode(&repaired, ParquetStatisticsPolicy::KeepAll)
            .or_else(|_| decode(&repaired, ParquetStatisticsPolicy::SkipAll))
    })?;
    let mut builder = metadata.into_builder();
    let mut groups = builder.take_row_groups();
    for chunk in groups.iter_mut().flat_map(|group| group.columns_mut()) {
        // Some writers say "no dictionary" with an offset of 0.
        let data = chunk.data_page_offset();
        if chunk.dictionary_page_offset().is_some_and(|at| at <= 0 || (0 < data && data < at)) {
            let repaired = chunk.clone().into_builder().set_dictionary_page_offset(None);
            *chunk = guarded(files, location, "Parquet", || repaired.build())?;
        }
        if data < 0 || chunk.compressed_size() < 0 {
            return Err(files.corrupt(location, "a column has a negative offset or size"));
        }
    }
    Ok(builder.set_row_groups(groups).build())
}

impl ParquetFile {
    pub async fn open(files: Files, file: &ContentFile) -> Result<Self> {
        Self::open_for(Wanted::Pages, files, file).await
    }

    /// As [`open`](Self::open), but fetches little more than the footer.
    pub async fn open_to_count(files: Files, file: &ContentFile) -> Result<Self> {
        Self::open_for(Wanted::RowCount, files, file).await
    }

    async fn open_for(wanted: Wanted, files: Files, file: &ContentFile) -> Result<Self> {
        let location = &file.path;
        let mut tail = Tail::default();
        let load = async {
            files.metrics.footers_read.add(1);
            let mut size = file.size;
            let mut fetched = Tail::fetch(&files, location, size, wanted).await?;
            if fetched.is_none() {
                // Some writers record the wrong size.
                size = files.size(location).await?;
                fetched = Tail::fetch(&files, location, size, wanted).await?;
            }
            tail = fetched
                .ok_or_else(|| files.corrupt(location, "it does not end in a Parquet footer"))?;
            let metadata = decode_footer(&files, location, &tail.footer(&files, location).await?)?;
            let memory = metadata.memory_size();
            Ok((Footer { metadata: Arc::new(metadata), file_size: size }, memory))
        };
        let key = files.cache_key(location, "footer");
        let footer =
            files.caches.footers.get_or_load(key, &files.metrics.footer_cache_hits, load).await?;

        // Row groups that agree with neither the footer's total nor the manifest's are damaged.
        let mut groups = footer.metadata.row_groups().iter();
        let rows =
            groups.try_fold(0u64, |sum, group| sum.checked_add(group.num_rows().try_into().ok()?));
        let total = footer.metadata.file_metadata().num_rows().try_into().ok();
        match rows.filter(|rows| Some(*rows) == total || *rows == file.record_count) {
            None => return Err(files.corrupt(location, "its footer's row counts do not add up")),
            Some(rows) if rows > u32::MAX.into() => {
                return Err(file.unsupported(&format!("over {} rows long", u32::MAX)));
            }
            Some(_) => {}
        }
        let (metadata, size) = (footer.metadata.clone(), footer.file_size);
        Ok(Self { files, location: location.clone(), metadata, size, tail })
    }

    /// Adds the page index to `metadata`, if the file has one that decodes.
    pub async fn load_page_index(&mut self) -> Result<()> {
        let load = async {
            let metadata = match self.with_page_index().await {
                Err(Error::Damaged(_)) => self.metadata.clone(),
                other => Arc::new(other?),
            };
            let memory = metadata.memory_size();
            Ok((Footer { metadata, file_size: self.size }, memory))
        };
        let (files, key) = (&self.files, self.files.cache_key(&self.location, "page index"));
        let footer =
            files.caches.footers.get_or_load(key, &files.metrics.footer_cache_hits, load).await?;
        self.metadata = footer.metadata.clone();
        Ok(())
    }

    async fn with_page_index(&self) -> Result<ParquetMetaData> {
        let footer = ParquetMetaData::clone(&self.metadata);
        let decoder =
            self.decode(|| ParquetMetaDataPushDecoder::try_new_with_metadata(self.size, footer))?;
        let mut decoder = decoder.with_page_index_policy(PageIndexPolicy::Optional);
        loop {
            let ranges = match self.decode(|| decoder.try_decode())? {
                DecodeResult::NeedsData(ranges) => ranges,
                DecodeResult::Data(metadata) => return Ok(metadata),
                DecodeResult::Finished => return Err(Error::bug("a page index was decoded twice")),
            };
            for range in ranges {
                if range.is_empty()
                    || range.end > self.size
                    || range.end - range.start > MAX_FOOTER_BYTES
                {
                    return Err(self.corrupt("its page index is misplaced or too large"));
                }
                let bytes = self.bytes(range.clone()).await?;
                self.decode(|| decoder.push_range(range, bytes))?;
            }
        }
    }

    /// Runs a call into the `parquet` crate. Its errors and panics mean that the file is damaged.
    pub fn decode<T, E: StdError + Send + Sync + 'static>(
        &self,
        call: impl FnOnce() -> Result<T, E>,
    ) -> Result<T> {
        guarded(&self.files, &self.location, "Parquet", call)
    }

    /// The bytes in `range`, if they came with the footer.
    pub fn already_fetched(&self, range: &Range<u64>) -> Option<Bytes> {
        self.tail.get(range)
    }

    /// The bytes in `range`, which are fetched unless they came with the footer.
    pub async fn bytes(&self, range: Range<u64>) -> Result<Bytes> {
        match self.tail.get(&range) {
            Some(bytes) => Ok(bytes),
            None => self.files.read_range(&self.location, range).await,
        }
    }

    /// The stored size of all its pages.
    pub fn page_bytes(&self) -> u64 {
        let chunks = self.metadata.row_groups().iter().flat_map(|group| group.columns());
        chunks.fold(0u64, |sum, chunk| sum.saturating_add(chunk.byte_range().1)).min(self.size)
    }

    /// The rows of each row group, counted from the start of the file.
    pub fn row_groups(&self) -> Vec<Range<u32>> {
        let mut start = 0;
        let rows = self.metadata.row_groups().iter().map(|group| {
            // `open` checked that their sum is within `u32`.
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

    /// Without a page index, the whole chunk counts as one page.
    pub fn chunk_parts(&self, group: usize, leaf: usize, rows: &Range<u32>) -> Result<ChunkParts> {
        let (start, length) = self.metadata.row_group(group).column(leaf).byte_range();
        let whole = || vec![Page { rows: rows.clone(), bytes: start..start + length }];
        let pages = self.pages(group, leaf, rows)?.unwrap_or_else(whole);
        let dictionary = start..pages.first().map_or(start, |page| page.bytes.start.max(start));
        Ok(ChunkParts { dictionary, pages })
    }

    pub fn corrupt(&self, problem: impl std::fmt::Display) -> Error {
        self.files.corrupt(&self.location, problem)
    }
}

pub(super) struct ChunkParts {
    pub dictionary: Range<u64>,
    pub pages: Vec<Page>,
}

/// Bytes of a file, and the rows that need them.
#[derive(Clone)]
pub(super) struct Page {
    pub rows: Range<u32>,
    pub bytes: Range<u64>,
}
