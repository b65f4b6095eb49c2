//! Unpacks the pages of one column chunk as the decoder nears them, and frees them behind it.
//!
//! A page that holds no wanted row is not unpacked; with a page index, it is not even fetched.
//! The exception is a repeated column without one, whose pages do not tell their rows.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::execution::memory_pool::MemoryReservation;
use parquet::column::page::Page;
use parquet::schema::types::ColumnDescPtr;
use roaring::RoaringBitmap;

use super::fetch::{Extent, Fetcher, Piece};
use super::footer::{ChunkParts, ParquetFile};
use super::page_contents::{RowSizer, count_rows};
use super::page_queue::{PageQueue, Queued};
use super::thrift::{Malformed, PageHeader, PageKind};
use super::unpack::Unpacker;
use crate::model::Result;

/// A larger page is unpacked only if the memory pool has room for it.
const LARGE_PAGE_BYTES: usize = 64 << 20;
const ENDS_EARLY: &str = "a column ends before its last row";

/// Where a column chunk is.
#[derive(Clone)]
pub(super) struct ChunkPlace {
    pub group: usize,
    pub rows: Range<u32>,
    /// Its column among the file's.
    pub leaf: usize,
    /// Its column among those that are fetched.
    pub column: usize,
}

impl ChunkPlace {
    /// The bytes that reading the rows `wanted` takes.
    pub fn extents(&self, file: &ParquetFile, wanted: &RoaringBitmap) -> Result<Vec<Extent>> {
        let extent = |bytes| Extent { group: self.group, bytes };
        let ChunkParts { dictionary, pages } =
            file.chunk_parts(self.group, self.leaf, &self.rows)?;
        let mut extents = vec![extent(dictionary)];
        for page in pages.into_iter().filter(|page| holds_any(wanted, &page.rows)) {
            match extents.last_mut() {
                Some(last) if last.bytes.end == page.bytes.start => last.bytes.end = page.bytes.end,
                _ => extents.push(extent(page.bytes)),
            }
        }
        Ok(extents)
    }
}

fn holds_any(wanted: &RoaringBitmap, rows: &Range<u32>) -> bool {
    wanted.range(rows.clone()).next().is_some()
}

/// A data page, or rows that were left out.
struct Loaded {
    /// The rows that have values in it.
    rows: Range<u32>,
    queued: Queued,
    unpacked_bytes: u64,
    row_bytes: u64,
}

impl Loaded {
    fn gap(rows: Range<u32>) -> Self {
        Self { queued: Queued::Gap { rows: rows.len() }, rows, unpacked_bytes: 0, row_bytes: 0 }
    }

    /// The memory that it adds to a batch of the `wanted` rows in `span`.
    fn cost(&self, wanted: &RoaringBitmap, span: &Range<u32>) -> u64 {
        let shared = self.rows.start.max(span.start)..self.rows.end.min(span.end);
        if shared.is_empty() || self.row_bytes == 0 {
            return 0;
        }
        let decoded = self.row_bytes.saturating_mul(wanted.range_cardinality(shared));
        // A batch of any length needs a page at each end, but those in between add up.
        let is_between = span.start < self.rows.start && self.rows.end < span.end;
        if is_between { decoded.max(self.unpacked_bytes) } else { decoded }
    }
}

pub(super) struct Chunk {
    file: Arc<ParquetFile>,
    place: ChunkPlace,
    column: ColumnDescPtr,
    memory: Arc<MemoryReservation>,
    /// The rows of the pages still to load, if there is a page index.
    indexed: Option<VecDeque<Range<u32>>>,
    bytes: ChunkBytes,
    unpacker: Unpacker,
    sizer: RowSizer,
    dictionary: Option<Page>,
    loaded: VecDeque<Loaded>,
    /// The first row that no loaded page has begun.
    next_row: u32,
    is_finished: bool,
    /// What the current decoder has yet to read. `None` if a new decoder is needed.
    queue: Option<PageQueue>,
}

impl Chunk {
    pub fn new(
        file: Arc<ParquetFile>,
        place: ChunkPlace,
        memory: Arc<MemoryReservation>,
    ) -> Result<Self> {
        let metadata = file.metadata.row_group(place.group).column(place.leaf);
        let unpacker = file.decode(|| Unpacker::new(metadata, place.rows.len()))?;
        let pages = file.pages(place.group, place.leaf, &place.rows)?;
        Ok(Self {
            column: metadata.column_descr_ptr(),
            memory,
            indexed: pages.map(|pages| pages.into_iter().map(|page| page.rows).collect()),
            bytes: ChunkBytes {
                file: file.clone(),
                place: place.clone(),
                unread: Piece::default(),
            },
            unpacker,
            sizer: RowSizer::new(metadata.column_descr_ptr()),
            dictionary: None,
            loaded: VecDeque::new(),
            next_row: place.rows.start,
            is_finished: false,
            queue: None,
            place,
            file,
        })
    }

    pub fn unpacked_bytes(&self) -> u64 {
        let dictionary = self.dictionary.as_ref().map_or(0, |page| page.buffer().len() as u64);
        dictionary + self.loaded.iter().map(|page| page.unpacked_bytes).sum::<u64>()
    }

    pub fn needs_new_decoder(&self) -> bool {
        self.queue.is_none()
    }

    /// The pages for a new decoder, which starts at the row group's first row.
    pub fn restart(&mut self) -> PageQueue {
        let queue = PageQueue::default();
        if let Some(page) = self.dictionary.clone() {
            queue.push(Queued::Whole { page, rows: 0 });
        }
        let first_loaded = self.loaded.front().map_or(self.next_row, |page| page.rows.start);
        if first_loaded > self.place.rows.start {
            queue.push(Queued::Gap { rows: (first_loaded - self.place.rows.start) as usize });
        }
        self.loaded.iter().for_each(|page| queue.push(page.queued.clone()));
        self.queue.insert(queue).clone()
    }

    /// Loads the pages for the `wanted` rows in `span`, and frees earlier ones. Gives the memory
    /// that a batch of those rows takes, and stops early once that is over `limit`.
    pub async fn load(
        &mut self,
        fetcher: &mut Fetcher,
        wanted: &RoaringBitmap,
        span: &Range<u32>,
        limit: u64,
    ) -> Result<u64> {
        while self.loaded.pop_front_if(|page| page.rows.end <= span.start).is_some() {}
        let mut cost =
            self.loaded.iter().fold(0u64, |sum, page| sum.saturating_add(page.cost(wanted, span)));
        while cost <= limit && !self.reaches(span.end) {
            let Some(page) = self.next_page(fetcher, wanted).await? else {
                if self.next_row < self.place.rows.end {
                    return Err(self.file.corrupt(ENDS_EARLY));
                }
                self.is_finished = true;
                break;
            };
            if page.rows.is_empty() {
                continue;
            }
            self.next_row = page.rows.end;
            let is_passed = page.rows.end <= span.start;
            // The decoder could only skip such pages by reading them, so they would pile up.
            if let Some(queue) = self.queue.take_if(|_| is_passed && page.unpacked_bytes > 0) {
                queue.clear();
            }
            if let Some(queue) = &self.queue {
                queue.push(page.queued.clone());
            }
            if !is_passed {
                cost = cost.saturating_add(page.cost(wanted, span));
                self.loaded.push_back(page);
            }
        }
        Ok(cost)
    }

    /// Whether every value of the rows before `end` is loaded.
    fn reaches(&self, end: u32) -> bool {
        self.is_finished
            || self.loaded.back().is_some_and(|page| match page.queued {
                // The decoder looks at the page after its own, to see whether its last row ends.
                Queued::Open { .. } => page.rows.start >= end,
                Queued::Whole { .. } | Queued::Gap { .. } => page.rows.end >= end,
            })
    }

    async fn next_page(
        &mut self,
        fetcher: &mut Fetcher,
        wanted: &RoaringBitmap,
    ) -> Result<Option<Loaded>> {
        let indexed = match self.indexed.as_mut().map(VecDeque::pop_front) {
            Some(None) => return Ok(None),
            Some(Some(rows)) if !holds_any(wanted, &rows) => return Ok(Some(Loaded::gap(rows))),
            Some(rows) => rows,
            None => None,
        };
        let Some(header) = self.next_data_header(fetcher).await? else { return Ok(None) };
        let stated =
            if self.column.max_rep_level() == 0 { Some(header.values) } else { header.rows };
        let indexed = indexed.map(|rows| rows.len() as u32);
        if stated.zip(indexed).is_some_and(|(stated, indexed)| stated != indexed) {
            return Err(self.file.corrupt("its page index does not match its pages"));
        }
        let whole_rows = stated.or(indexed).map(|count| self.next_rows(count)).transpose()?;
        if let Some(rows) = whole_rows.clone().filter(|rows| !holds_any(wanted, rows)) {
            self.bytes.skip(fetcher, header.stored_bytes).await?;
            return Ok(Some(Loaded::gap(rows)));
        }

        let wanted_rows = whole_rows.clone().and_then(|rows| {
            wanted.range(rows.clone()).next_back().map(|last| (last - rows.start) as usize + 1)
        });
        let page = self.unpack(fetcher, &header, wanted_rows).await?;
        let (rows, queued) = match whole_rows {
            Some(rows) => (rows.clone(), Queued::Whole { page: page.clone(), rows: rows.len() }),
            None => {
                let count = self.file.decode(|| count_rows(&self.column, &page))?;
                let mut rows = self.next_rows(count.begun)?;
                if count.continues_row {
                    if rows.start == self.place.rows.start {
                        return Err(self.file.corrupt("a column starts in the middle of a row"));
                    }
                    rows.start -= 1;
                }
                (rows, Queued::Open { page: page.clone(), continues_row: count.continues_row })
            }
        };
        let is_cut = page.buffer().len() < header.unpacked_bytes;
        let unpacked_rows = wanted_rows.filter(|_| is_cut).unwrap_or(rows.len());
        let row_bytes = self.file.decode(|| self.sizer.row_bytes(&page, unpacked_rows))?;
        Ok(Some(Loaded { rows, queued, unpacked_bytes: page.buffer().len() as u64, row_bytes }))
    }

    fn next_rows(&self, count: u32) -> Result<Range<u32>> {
        let end = self.next_row.checked_add(count).filter(|end| *end <= self.place.rows.end);
        let end =
            end.ok_or_else(|| self.file.corrupt("it holds more rows than its footer says"))?;
        Ok(self.next_row..end)
    }

    /// Reads on to the next page with values, taking in the dictionary on the way.
    async fn next_data_header(&mut self, fetcher: &mut Fetcher) -> Result<Option<PageHeader>> {
        while let Some(header) = self.bytes.peek_header(fetcher).await? {
            match header.kind {
                PageKind::Data if header.values > 0 => return Ok(Some(header)),
                PageKind::Data | PageKind::Index => {
                    self.bytes.skip(fetcher, header.stored_bytes).await?
                }
                PageKind::Dictionary if self.dictionary.is_some() || self.queue.is_some() => {
                    return Err(self
                        .file
                        .corrupt("a dictionary is not the first page of its column"));
                }
                PageKind::Dictionary => {
                    let dictionary = self.unpack(fetcher, &header, None).await?;
                    self.sizer.set_dictionary(&dictionary);
                    self.dictionary = Some(dictionary);
                }
            }
        }
        Ok(None)
    }

    async fn unpack(
        &mut self,
        fetcher: &mut Fetcher,
        header: &PageHeader,
        wanted_rows: Option<usize>,
    ) -> Result<Page> {
        if header.unpacked_bytes > LARGE_PAGE_BYTES {
            self.memory.new_empty().try_grow(header.unpacked_bytes)?;
        }
        let stored = self.bytes.take(fetcher, header.stored_bytes).await?;
        let page = self
            .file
            .decode(|| self.unpacker.unpack(stored, header.unpacked_bytes, wanted_rows))?;
        page.ok_or_else(|| self.file.corrupt("a column is longer than its footer says"))
    }
}

/// The fetched bytes of a chunk, as one sequence.
struct ChunkBytes {
    file: Arc<ParquetFile>,
    place: ChunkPlace,
    unread: Piece,
}

impl ChunkBytes {
    async fn next_piece(&self, fetcher: &mut Fetcher, needed: usize) -> Result<Option<Piece>> {
        fetcher.next(self.place.column, self.place.group, needed as u64).await
    }

    /// The header of the next page, which stays unread. `None` at the end of the chunk.
    async fn peek_header(&mut self, fetcher: &mut Fetcher) -> Result<Option<PageHeader>> {
        loop {
            let start = match PageHeader::parse(&self.unread.bytes) {
                Ok(header) => return Ok(Some(header)),
                Err(Malformed::Invalid) => {
                    return Err(self.file.corrupt("a page's header is invalid"));
                }
                Err(Malformed::EndsEarly) => std::mem::take(&mut self.unread).bytes,
            };
            match self.next_piece(fetcher, start.len()).await? {
                Some(piece) => self.unread = piece,
                None if start.is_empty() => return Ok(None),
                None => return Err(self.file.corrupt(ENDS_EARLY)),
            }
            if !start.is_empty() {
                self.unread.bytes = [&start[..], &self.unread.bytes].concat().into();
            }
        }
    }

    async fn take(&mut self, fetcher: &mut Fetcher, length: usize) -> Result<Bytes> {
        if length <= self.unread.bytes.len() {
            return Ok(self.unread.bytes.split_to(length));
        }
        let mut joined = Vec::with_capacity(length.min(self.file.size as usize));
        self.consume(fetcher, length, |part| joined.extend_from_slice(part)).await?;
        Ok(joined.into())
    }

    async fn skip(&mut self, fetcher: &mut Fetcher, length: usize) -> Result<()> {
        self.consume(fetcher, length, |_| ()).await
    }

    async fn consume(
        &mut self,
        fetcher: &mut Fetcher,
        mut length: usize,
        mut use_part: impl FnMut(&[u8]),
    ) -> Result<()> {
        loop {
            let part = length.min(self.unread.bytes.len());
            use_part(&self.unread.bytes.split_to(part));
            length -= part;
            if length == 0 {
                return Ok(());
            }
            self.unread = Piece::default();
            let piece = self.next_piece(fetcher, length).await?;
            self.unread = piece.ok_or_else(|| self.file.corrupt(ENDS_EARLY))?;
        }
    }
}
