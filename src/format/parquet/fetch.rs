//! Fetches the bytes of a file's columns just ahead of the decoder.
//!
//! A window gives each column a share in proportion to its bytes, so columns advance together
//! and memory is a few windows, whatever the size of the row groups. A column that lags behind
//! is left out of later windows until it catches up.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::FutureExt;
use futures::future::BoxFuture;
use itertools::Itertools;

use super::footer::ParquetFile;
use crate::format::scan::Scan;
use crate::model::{Error, Result, spawn};

/// How a store likes to be read. Remote ones want few, large requests, several at a time.
struct Pace {
    window_bytes: u64,
    least_share: u64,
    windows_ahead: u64,
}

const LOCAL: Pace = Pace { window_bytes: 2 << 20, least_share: 128 << 10, windows_ahead: 1 };
const REMOTE: Pace = Pace { window_bytes: 16 << 20, least_share: 512 << 10, windows_ahead: 2 };
const SMALLEST_SHARE: u64 = 1 << 10;

/// Bytes that one column needs in one row group.
#[derive(Clone)]
pub(super) struct Extent {
    pub group: usize,
    pub bytes: Range<u64>,
}

/// Part of an extent. It holds its window's place in the memory pool.
#[derive(Default)]
pub(super) struct Piece {
    pub bytes: Bytes,
    group: usize,
    _window: Option<Arc<MemoryReservation>>,
}

struct Column {
    waiting: VecDeque<Extent>,
    /// Pieces that have been asked for.
    in_flight: usize,
    ready: VecDeque<Piece>,
    /// The bytes in flight or ready.
    ahead: u64,
    share: u64,
}

/// Extents that are fetched together, each with the index of its column.
struct Window {
    extents: Vec<(usize, Extent)>,
    requests: Vec<Range<u64>>,
}

/// A window's pieces, each with the index of its column.
type Fetched = Vec<(usize, Piece)>;

pub(super) struct Fetcher {
    file: Arc<ParquetFile>,
    columns: Vec<Column>,
    fetches: VecDeque<BoxFuture<'static, Result<Fetched>>>,
    windows_ahead: u64,
    max_window_bytes: u64,
    memory: Arc<MemoryReservation>,
}

fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

impl Fetcher {
    /// Will fetch the `extents` of each column, in order.
    pub fn new(scan: &Scan, file: Arc<ParquetFile>, extents: Vec<Vec<Extent>>) -> Result<Self> {
        if extents.iter().flatten().any(|extent| extent.bytes.end > file.size) {
            return Err(file.corrupt("a page lies past its end"));
        }
        let bytes_of =
            |extents: &[Extent]| extents.iter().map(|extent| length(&extent.bytes)).sum::<u64>();
        let total: u64 = extents.iter().map(|extents| bytes_of(extents)).sum();
        file.files.metrics.bytes_skipped.add(file.page_bytes().saturating_sub(total) as usize);

        let pace = if file.files.is_local(&file.location) { LOCAL } else { REMOTE };
        let max_window_bytes = scan.max_window_bytes.max(1);
        let window = pace.window_bytes.min(max_window_bytes);
        let least_share = (max_window_bytes / extents.len().max(1) as u64)
            .clamp(SMALLEST_SHARE, pace.least_share);
        let windows = total.div_ceil(window).max(1);
        let columns = extents.into_iter().map(|extents| Column {
            share: bytes_of(&extents).div_ceil(windows).max(least_share),
            waiting: extents.into_iter().filter(|extent| !extent.bytes.is_empty()).collect(),
            in_flight: 0,
            ready: VecDeque::new(),
            ahead: 0,
        });
        Ok(Self {
            file,
            columns: columns.collect(),
            fetches: VecDeque::new(),
            windows_ahead: pace.windows_ahead.min(max_window_bytes / window),
            max_window_bytes,
            memory: scan.memory.clone(),
        })
    }

    /// Gives up what was not needed of the row groups before `group`.
    pub fn start_group(&mut self, group: usize) {
        for column in &mut self.columns {
            while column.waiting.pop_front_if(|extent| extent.group < group).is_some() {}
        }
    }

    /// The next bytes of the column `at` in `group`, of which about `needed` are wanted now.
    pub async fn next(&mut self, at: usize, group: usize, needed: u64) -> Result<Option<Piece>> {
        loop {
            let column = &mut self.columns[at];
            while let Some(piece) = column.ready.pop_front_if(|piece| piece.group <= group) {
                column.ahead -= piece.bytes.len() as u64;
                if piece.group == group {
                    return Ok(Some(piece));
                }
            }
            if !column.ready.is_empty() || (column.in_flight == 0 && column.waiting.is_empty()) {
                return Ok(None);
            }
            if column.in_flight == 0 {
                let window = self.next_window(|other| if other == at { needed } else { 0 });
                let reservation = self.memory.new_empty();
                // The query sets a window's worth aside for each scan, so a full pool is no obstacle.
                if let Err(error) = reservation.try_grow(window.bytes())
                    && window.bytes() as u64 > self.max_window_bytes.saturating_mul(2)
                {
                    return Err(error.into());
                }
                self.start(window, reservation);
            }
            self.read_ahead();
            let fetch = self.fetches.pop_front().ok_or_else(|| Error::bug("a fetch was lost"))?;
            for (at, piece) in fetch.await? {
                self.columns[at].in_flight -= 1;
                self.columns[at].ready.push_back(piece);
            }
        }
    }

    /// Reading ahead waits its turn when memory is short.
    fn read_ahead(&mut self) {
        while self.fetches.len() as u64 <= self.windows_ahead {
            let (window, reservation) = (self.next_window(|_| 0), self.memory.new_empty());
            if window.extents.is_empty() || reservation.try_grow(window.bytes()).is_err() {
                return;
            }
            self.start(window, reservation);
        }
    }

    /// A share, or what is `needed` if that is more, of each column that is not far ahead.
    fn next_window(&self, needed: impl Fn(usize) -> u64) -> Window {
        let mut extents = Vec::new();
        for (at, column) in self.columns.iter().enumerate() {
            if column.ahead > (self.windows_ahead + 1) * column.share {
                continue;
            }
            let mut room = column.share.max(needed(at));
            for Extent { group, bytes } in &column.waiting {
                let taken = length(bytes).min(room);
                extents
                    .push((at, Extent { group: *group, bytes: bytes.start..bytes.start + taken }));
                room -= taken;
                if room == 0 {
                    break;
                }
            }
        }
        let ranges = extents.iter().map(|(_, extent)| extent.bytes.clone()).collect_vec();
        Window { extents, requests: self.file.files.coalesce(&self.file.location, &ranges) }
    }

    fn start(&mut self, window: Window, reservation: MemoryReservation) {
        for (at, taken) in &window.extents {
            let column = &mut self.columns[*at];
            column.in_flight += 1;
            column.ahead += length(&taken.bytes);
            column.waiting.pop_front_if(|extent| {
                extent.bytes.start = taken.bytes.end;
                extent.bytes.is_empty()
            });
        }
        let fetch = window.fetch(self.file.clone(), Arc::new(reservation));
        // The first in line is awaited at once, and needs no task.
        let is_first = self.fetches.is_empty();
        self.fetches.push_back(if is_first { fetch.boxed() } else { spawn(fetch).boxed() });
    }
}

impl Window {
    fn bytes(&self) -> usize {
        self.requests.iter().map(length).sum::<u64>() as usize
    }

    async fn fetch(
        self,
        file: Arc<ParquetFile>,
        reservation: Arc<MemoryReservation>,
    ) -> Result<Fetched> {
        let at_hand = self.requests.iter().map(|range| file.already_fetched(range)).collect_vec();
        let missing = self.requests.iter().zip(&at_hand).filter(|(_, bytes)| bytes.is_none());
        let missing = missing.map(|(range, _)| range.clone()).collect_vec();
        let mut fetched = file.files.read_ranges(&file.location, missing).await?.into_iter();
        let answers: Option<Vec<_>> =
            at_hand.into_iter().map(|bytes| bytes.or_else(|| fetched.next())).collect();
        let answers = answers.ok_or_else(|| Error::bug("a store left out a range"))?;
        let pieces = self.extents.into_iter().map(|(at, Extent { group, bytes })| {
            let request = self.requests.partition_point(|range| range.end < bytes.end);
            let start = (bytes.start - self.requests[request].start) as usize;
            let bytes = answers[request].slice(start..start + length(&bytes) as usize);
            (at, Piece { bytes, group, _window: Some(reservation.clone()) })
        });
        Ok(pieces.collect())
    }
}
