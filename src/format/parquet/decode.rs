//! Decodes chosen rows, one row group after the other, in batches of a bounded size.
//!
//! Each batch's pages are unpacked and sized before it is decoded. Where rows are large, or the
//! memory pool is short, the batch is halved until it fits. Memory is that batch, and a page and
//! a dictionary for each column.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter_record_batch;
use async_stream::try_stream;
use datafusion::execution::memory_pool::MemoryReservation;
use itertools::Itertools;
use parquet::arrow::FieldLevels;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, RowGroups, RowSelection};
use parquet::column::page::{PageIterator, PageReader};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};
use roaring::RoaringBitmap;

use super::chunk::{Chunk, ChunkPlace};
use super::fetch::Fetcher;
use super::footer::ParquetFile;
use super::page_queue::PageQueue;
use crate::format::scan::{Batches, Binding, Scan};
use crate::model::{Error, Result};

/// A new batch size takes a new decoder, so longer batches are tried only this often.
const BATCHES_BEFORE_GROWING: usize = 16;

/// The `chosen` rows of the binding's leaves, as `columns`. They lie in the row groups `groups`.
pub(super) fn decode(
    scan: &Scan,
    file: Arc<ParquetFile>,
    binding: &Binding,
    columns: FieldLevels,
    groups: Vec<(usize, Range<u32>)>,
    chosen: RoaringBitmap,
) -> Result<Batches> {
    let leaves = binding.leaves.clone();
    let (rows, chosen) = match with_short_gaps_filled(&chosen) {
        Some(filled) => (filled, Some(chosen)),
        None => (chosen, None),
    };
    let mut extents = vec![Vec::new(); leaves.len()];
    for (group, group_rows) in &groups {
        for place in places(&leaves, *group, group_rows) {
            extents[place.column].append(&mut place.extents(&file, &rows)?);
        }
    }
    let mut decoder = FileDecoder {
        fetcher: Fetcher::new(scan, file.clone(), extents)?,
        file,
        leaves,
        columns,
        rows,
        chosen,
        most_rows: binding.batch_size,
        most_bytes: scan.batch_bytes(),
        memory: Arc::new(scan.memory.new_empty()),
    };
    Ok(Box::pin(try_stream! {
        for (group, rows) in groups {
            let mut group = decoder.start_group(group, rows)?;
            while !group.left.is_empty() {
                let batch = decoder.next_batch(&mut group).await?;
                if batch.num_rows() > 0 {
                    yield batch;
                }
            }
        }
    }))
}

fn places(leaves: &[usize], group: usize, rows: &Range<u32>) -> impl Iterator<Item = ChunkPlace> {
    let place = move |(column, leaf): (usize, &usize)| ChunkPlace {
        group,
        rows: rows.clone(),
        leaf: *leaf,
        column,
    };
    leaves.iter().enumerate().map(place)
}

fn runs(rows: &RoaringBitmap, within: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    let mut rows = rows.range(within);
    std::iter::from_fn(move || rows.next_range().map(|run| *run.start()..*run.end() + 1))
}

/// `chosen` with the rows between its runs, if decoding and dropping those beats skipping them.
fn with_short_gaps_filled(chosen: &RoaringBitmap) -> Option<RoaringBitmap> {
    const SHORT_GAP: u32 = 8;
    /// Dropping rows copies the others, which pays if it saves a skip in this many rows.
    const ROWS_PER_SKIP: u64 = 64;
    let joined = || {
        runs(chosen, 0..u32::MAX).map(|run| (run, 0)).coalesce(|(run, gaps), (next, _)| {
            match next.start - run.end > SHORT_GAP {
                true => Err(((run, gaps), (next, 0))),
                false => Ok((run.start..next.end, gaps + 1)),
            }
        })
    };
    let (rows, skips_saved) =
        joined().fold((0, 0), |(rows, skips), (run, gaps)| (rows + run.len() as u64, skips + gaps));
    (skips_saved * ROWS_PER_SKIP > rows).then(|| {
        let mut filled = RoaringBitmap::new();
        joined().for_each(|(run, _)| _ = filled.insert_range(run));
        filled
    })
}

struct FileDecoder {
    file: Arc<ParquetFile>,
    fetcher: Fetcher,
    leaves: Vec<usize>,
    columns: FieldLevels,
    /// The rows to decode.
    rows: RoaringBitmap,
    /// Those of them to keep, if not all.
    chosen: Option<RoaringBitmap>,
    most_rows: usize,
    most_bytes: u64,
    /// Holds the unpacked pages and the latest batch.
    memory: Arc<MemoryReservation>,
}

/// A row group that is being decoded.
struct Group {
    index: usize,
    rows: Range<u32>,
    /// The ranks, among the file's rows to decode, of those that it has yet to give.
    left: Range<u32>,
    chunks: Vec<Chunk>,
    reader: Option<ParquetRecordBatchReader>,
    most_rows: usize,
    batch_size: usize,
    batches: usize,
}

/// The next rows to decode.
struct BatchPlan {
    batch_size: usize,
    count: usize,
    span: Range<u32>,
}

impl FileDecoder {
    fn start_group(&mut self, index: usize, rows: Range<u32>) -> Result<Group> {
        self.fetcher.start_group(index);
        let chunks = places(&self.leaves, index, &rows)
            .map(|place| Chunk::new(self.file.clone(), place, self.memory.clone()))
            .try_collect()?;
        let rank = |row: u32| self.rows.range_cardinality(..row) as u32;
        let left = rank(rows.start)..rank(rows.end);
        // The decoder makes room for a whole batch, however few rows there are.
        let most_rows = self.most_rows.min(left.len());
        Ok(Group {
            index,
            rows,
            left,
            chunks,
            reader: None,
            most_rows,
            batch_size: most_rows,
            batches: 0,
        })
    }

    async fn next_batch(&mut self, group: &mut Group) -> Result<RecordBatch> {
        let BatchPlan { batch_size, count, span } = self.plan_batch(group).await?;
        let is_fit =
            batch_size == group.batch_size && !group.chunks.iter().any(Chunk::needs_new_decoder);
        group.batch_size = batch_size;
        let mut reader = match group.reader.take().filter(|_| is_fit) {
            Some(reader) => reader,
            None => self.reader(group, span.start)?,
        };
        let batch = self
            .file
            .decode(|| reader.next().transpose())?
            .filter(|batch| batch.num_rows() == count);
        let batch =
            batch.ok_or_else(|| self.file.corrupt("it holds fewer rows than its footer says"))?;
        group.reader = Some(reader);
        group.left.start += count as u32;
        group.batches += 1;

        let Some(chosen) = &self.chosen else { return Ok(batch) };
        let mut chosen = chosen.range(span.clone()).peekable();
        let mut rows = self.rows.range(span);
        let kept = BooleanBuffer::collect_bool(count, |_| {
            rows.next().is_some_and(|row| chosen.next_if_eq(&row).is_some())
        });
        Ok(filter_record_batch(&batch, &BooleanArray::new(kept, None))?)
    }

    /// Loads the pages of the longest batch that fits.
    async fn plan_batch(&mut self, group: &mut Group) -> Result<BatchPlan> {
        let may_grow = group.batches.is_multiple_of(BATCHES_BEFORE_GROWING);
        let mut batch_size = if may_grow { group.most_rows } else { group.batch_size };
        loop {
            let count = batch_size.min(group.left.len());
            let row = |nth: usize| {
                self.rows
                    .select(group.left.start + nth as u32)
                    .ok_or_else(|| Error::bug("a row to decode was lost"))
            };
            let span = row(0)?..row(count - 1)? + 1;
            let limit = if count == 1 { u64::MAX } else { self.most_bytes };
            let mut cost = 0u64;
            for chunk in &mut group.chunks {
                let Some(room) = limit.checked_sub(cost) else { break };
                let room = if count == 1 { limit } else { room };
                cost = cost
                    .saturating_add(chunk.load(&mut self.fetcher, &self.rows, &span, room).await?);
            }
            if cost <= limit {
                let pages: u64 = group.chunks.iter().map(Chunk::unpacked_bytes).sum();
                // However short the pool is, a scan goes on in small batches.
                let is_small = count == 1 || cost <= self.most_bytes / 16;
                if self.reserve(cost.saturating_add(pages)) || is_small {
                    return Ok(BatchPlan { batch_size, count, span });
                }
            }
            batch_size = count / 2;
        }
    }

    /// Whether the pool holds `bytes` for this scan. Growing leaves a batch's room for others.
    fn reserve(&self, bytes: u64) -> bool {
        let bytes = bytes.min(u32::MAX.into()) as usize;
        let has_room = bytes <= self.memory.size()
            || self.memory.try_resize(bytes + self.most_bytes as usize).is_ok();
        has_room && self.memory.try_resize(bytes).is_ok()
    }

    /// A decoder for the group's rows from `first` on.
    fn reader(&self, group: &mut Group, first: u32) -> Result<ParquetRecordBatchReader> {
        // The decoder reads through gaps, whose pages are not there, unless runs are long on
        // average. It never gets to a gap at the end, so a huge one keeps it skipping.
        const ENDLESS: usize = usize::MAX / 2;
        let relative = |row: u32| (row - group.rows.start) as usize;
        let wanted = runs(&self.rows, first..group.rows.end)
            .map(|run| relative(run.start)..relative(run.end));
        let selection = RowSelection::from_consecutive_ranges(wanted, ENDLESS);
        let queues = group.chunks.iter_mut().map(Chunk::restart).collect();
        let pages = GroupPages {
            file: &self.file.metadata,
            group: self.file.metadata.row_group(group.index),
            leaves: &self.leaves,
            queues,
        };
        self.file.decode(|| {
            ParquetRecordBatchReader::try_new_with_row_groups(
                &self.columns,
                &pages,
                group.batch_size,
                Some(selection),
            )
        })
    }
}

/// One row group's pages, as the decoder asks for them.
struct GroupPages<'a> {
    file: &'a ParquetMetaData,
    group: &'a RowGroupMetaData,
    leaves: &'a [usize],
    queues: Vec<PageQueue>,
}

impl RowGroups for GroupPages<'_> {
    fn num_rows(&self) -> usize {
        self.group.num_rows() as usize
    }

    fn column_chunks(&self, leaf: usize) -> Result<Box<dyn PageIterator>, ParquetError> {
        let at = self.leaves.binary_search(&leaf);
        let at = at.map_err(|_| ParquetError::General(format!("column {leaf} was not chosen")))?;
        Ok(Box::new(OneChunk(Some(self.queues[at].clone()))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::once(self.group))
    }

    fn metadata(&self) -> &ParquetMetaData {
        self.file
    }
}

struct OneChunk(Option<PageQueue>);

impl Iterator for OneChunk {
    type Item = Result<Box<dyn PageReader>, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(Ok(Box::new(self.0.take()?)))
    }
}

impl PageIterator for OneChunk {}
