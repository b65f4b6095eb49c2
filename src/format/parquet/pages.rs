//! Fetches a Parquet file's pages just ahead of the decoder, and frees them behind it.
//!
//! Only pages that hold a selected row are fetched. Memory is a few windows of pages, whatever
//! the size of the row groups; without a page index, a column chunk counts as one page.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::memory_pool::MemoryReservation;
use itertools::Itertools;
use parking_lot::Mutex;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};
use roaring::RoaringBitmap;

use super::footer::{Page, ParquetFile};
use crate::model::{Error, Result};

/// Pages that are fetched together.
struct PageWindow {
    rows: Range<u32>,
    ranges: Vec<Range<u64>>,
}

struct Fetched {
    end_row: u32,
    pieces: Vec<(u64, Bytes)>,
    _reservation: MemoryReservation,
}

/// The bytes that the decoder can read now.
#[derive(Clone, Default)]
pub(super) struct Resident(Arc<Mutex<Vec<Fetched>>>);

impl Resident {
    /// The resident bytes from `start` on, at least `length` of them.
    fn slice(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        let windows = self.0.lock();
        let found =
            windows.iter().flat_map(|window| &window.pieces).filter_map(|(offset, bytes)| {
                let skipped = usize::try_from(start.checked_sub(*offset)?).ok()?;
                (skipped.checked_add(length)? <= bytes.len()).then_some((bytes, skipped))
            });
        let longest = found.max_by_key(|(bytes, skipped)| bytes.len() - skipped);
        let missing = || ParquetError::General(format!("no page lies at byte {start}"));
        longest.map(|(bytes, skipped)| bytes.slice(skipped..)).ok_or_else(missing)
    }
}

impl Length for Resident {
    fn len(&self) -> u64 {
        u64::MAX
    }
}

impl ChunkReader for Resident {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        self.slice(start, 1).map(Buf::reader)
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        self.slice(start, length).map(|bytes| bytes.slice(..length))
    }
}

pub(super) struct PageFeed {
    file: Arc<ParquetFile>,
    waiting: VecDeque<PageWindow>,
    /// The next window's first row, and its fetch.
    ahead: Option<(u32, SpawnedTask<Result<Fetched>>)>,
    reservation: MemoryReservation,
    pub resident: Resident,
    /// Whether some page of a chosen row group is left out.
    pub skips_pages: bool,
}

impl PageFeed {
    /// Plans the reads for `rows` of the columns `leaves`. `groups` hold those rows.
    pub fn new(
        file: Arc<ParquetFile>,
        groups: &[(usize, Range<u32>)],
        leaves: &[usize],
        rows: &RoaringBitmap,
        window_bytes: u64,
        reservation: MemoryReservation,
    ) -> Result<Self> {
        let (mut needed, mut skips_pages) = (Vec::new(), false);
        for ((group, group_rows), leaf) in groups.iter().cartesian_product(leaves) {
            let (start, length) = file.metadata.row_group(*group).column(*leaf).byte_range();
            let Some(mut pages) = file.pages(*group, *leaf, group_rows)? else {
                needed.push(Page { rows: group_rows.clone(), bytes: start..start + length });
                continue;
            };
            let dictionary = start..pages.first().map_or(start, |page| page.bytes.start);
            let all = pages.len();
            pages.retain(|page| {
                page.rows.is_empty() || rows.range(page.rows.clone()).next().is_some()
            });
            skips_pages |= pages.len() < all;
            needed.extend(
                pages.first().map(|first| Page { rows: first.rows.clone(), bytes: dictionary }),
            );
            needed.append(&mut pages);
        }
        needed.retain(|page| !page.bytes.is_empty());
        if needed.iter().any(|page| page.bytes.end > file.size) {
            return Err(file.corrupt("a page lies past its end"));
        }
        needed.sort_by_key(|page| page.rows.start);

        let length = |range: &Range<u64>| range.end - range.start;
        let mut waiting = VecDeque::new();
        let mut pages = needed.into_iter().peekable();
        while let Some(Page { mut rows, bytes }) = pages.next() {
            let (mut size, mut ranges) = (length(&bytes), vec![bytes]);
            // Pages that start at one row are needed at once, so they never part.
            let mut row = rows.start;
            while let Some(page) =
                pages.next_if(|page| size < window_bytes || page.rows.start == row)
            {
                (row, rows.end) = (page.rows.start, rows.end.max(page.rows.end));
                size += length(&page.bytes);
                ranges.push(page.bytes);
            }
            waiting.push_back(PageWindow {
                rows,
                ranges: file.files.coalesce(&file.location, &ranges),
            });
        }
        let planned: u64 = waiting.iter().flat_map(|window| &window.ranges).map(length).sum();
        let stored: i64 =
            file.metadata.row_groups().iter().map(|group| group.compressed_size()).sum();
        file.files
            .metrics
            .bytes_skipped
            .add(stored.unsigned_abs().saturating_sub(planned) as usize);
        Ok(Self {
            file,
            waiting,
            ahead: None,
            reservation,
            resident: Resident::default(),
            skips_pages,
        })
    }

    /// Makes the pages from the row `first` to the row `last` resident, and frees earlier ones.
    pub async fn cover(&mut self, first: u32, last: u32) -> Result<()> {
        self.resident.0.lock().retain(|window| window.end_row > first);
        if let Some((_, fetch)) = self.ahead.take_if(|(row, _)| *row <= last) {
            let fetched = fetch.await.map_err(|error| Error::bug(error.to_string()))??;
            self.resident.0.lock().push(fetched);
        }
        while let Some(window) = self.waiting.pop_front_if(|window| window.rows.start <= last) {
            let reservation = self.reserve(&window)?;
            let fetched = fetch(self.file.clone(), window, reservation).await?;
            self.resident.0.lock().push(fetched);
        }
        // Reading ahead waits its turn when memory is short.
        if self.ahead.is_none()
            && let Some(Ok(reservation)) = self.waiting.front().map(|window| self.reserve(window))
            && let Some(window) = self.waiting.pop_front()
        {
            let row = window.rows.start;
            self.ahead =
                Some((row, SpawnedTask::spawn(fetch(self.file.clone(), window, reservation))));
        }
        Ok(())
    }

    fn reserve(&self, window: &PageWindow) -> Result<MemoryReservation> {
        let reservation = self.reservation.new_empty();
        reservation
            .try_grow(window.ranges.iter().map(|range| (range.end - range.start) as usize).sum())?;
        Ok(reservation)
    }
}

async fn fetch(
    file: Arc<ParquetFile>,
    window: PageWindow,
    reservation: MemoryReservation,
) -> Result<Fetched> {
    let (mut pieces, mut remote) = (Vec::new(), Vec::new());
    for range in window.ranges {
        match file.already_fetched(&range) {
            Some(bytes) => pieces.push((range.start, bytes)),
            None => remote.push(range),
        }
    }
    let starts = remote.iter().map(|range| range.start).collect_vec();
    pieces.extend(starts.into_iter().zip(file.files.read_ranges(&file.location, remote).await?));
    Ok(Fetched { end_row: window.rows.end, pieces, _reservation: reservation })
}
