//! Checks and decompresses single pages.
//!
//! The `parquet` crate's zstd codec makes two contexts for each column chunk and copies each page
//! once more, which is a quarter of the time for small files. So zstd is unpacked here.
//! That also lets a page of plain values be unpacked only as far as its last wanted row.

use std::cell::RefCell;
use std::io::{Cursor, Read};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use parquet::basic::{Compression, Encoding, Type as Physical};
use parquet::column::page::{Page, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor};
use zstd::bulk::Decompressor;
use zstd::zstd_safe::{DCtx, ResetDirective};

/// zstd unpacks this much at a time.
const BLOCK_BYTES: usize = 128 << 10;

thread_local! {
    static ZSTD: RefCell<Decompressor<'static>> = RefCell::default();
    static ZSTD_STREAM: RefCell<DCtx<'static>> = RefCell::default();
}

/// Takes the pages that it is given for the consecutive pages of one column chunk.
pub(super) struct Unpacker {
    slot: Arc<Slot>,
    reader: SerializedPageReader<Slot>,
    is_zstd: bool,
    column: ColumnDescPtr,
}

impl Unpacker {
    pub fn new(chunk: &ColumnChunkMetaData, rows: usize) -> Result<Self> {
        let is_zstd = matches!(chunk.compression(), Compression::ZSTD(_));
        let codec = if is_zstd { Compression::UNCOMPRESSED } else { chunk.compression() };
        let chunk = chunk.clone().into_builder().set_compression(codec).build()?;
        let slot = Arc::new(Slot::default());
        let reader = SerializedPageReader::new(slot.clone(), &chunk, rows, None)?;
        Ok(Self { slot, reader, is_zstd, column: chunk.column_descr_ptr() })
    }

    /// The page whose header and body are `stored`. `None` if it lies past the chunk's end.
    /// It may end early, after the values of its first `wanted_rows`.
    pub fn unpack(
        &mut self,
        stored: Bytes,
        length: usize,
        wanted_rows: Option<usize>,
    ) -> Result<Option<Page>> {
        *self.slot.0.lock() = stored;
        let Some(mut page) = self.reader.get_next_page()? else { return Ok(None) };
        let start = wanted_rows.and_then(|rows| PageStart::of(&self.column, &page, length, rows));
        let (buf, plain) = match &mut page {
            _ if !self.is_zstd => return Ok(Some(page)),
            Page::DataPageV2 { is_compressed: false, .. } => return Ok(Some(page)),
            Page::DataPageV2 { buf, def_levels_byte_len, rep_levels_byte_len, .. } => {
                (buf, def_levels_byte_len.saturating_add(*rep_levels_byte_len) as usize)
            }
            Page::DataPage { buf, .. } | Page::DictionaryPage { buf, .. } => (buf, 0),
        };
        *buf = match start.and_then(|start| start.unzstd(buf, plain, length)) {
            Some(start) => start,
            None => unzstd(buf, plain, length)?,
        };
        Ok(Some(page))
    }
}

/// The levels and first values of a page of plain values, which are not repeated.
struct PageStart {
    /// Whether levels come first in the frame, after their length.
    has_packed_levels: bool,
    /// A NULL has none, so it may take more than its rows need.
    values: usize,
    /// `None` if each value follows its length.
    value_bytes: Option<usize>,
}

impl PageStart {
    /// `None` unless the first `rows` of `page` seem to spare a good part of its `length`.
    fn of(column: &ColumnDescriptor, page: &Page, length: usize, rows: usize) -> Option<Self> {
        let needed = length.saturating_mul(rows).checked_div(page.num_values() as usize)?;
        let is_worth = needed.checked_next_multiple_of(BLOCK_BYTES)? < length - length / 8;
        if !is_worth || page.encoding() != Encoding::PLAIN || column.max_rep_level() > 0 {
            return None;
        }
        let has_packed_levels = match page {
            Page::DataPage { .. } if column.max_def_level() == 0 => false,
            Page::DataPage { def_level_encoding: Encoding::RLE, .. } => true,
            Page::DataPageV2 { .. } => false,
            _ => return None,
        };
        let value_bytes = match column.physical_type() {
            Physical::INT32 | Physical::FLOAT => Some(4),
            Physical::INT64 | Physical::DOUBLE => Some(8),
            Physical::FIXED_LEN_BYTE_ARRAY => Some(column.type_length().try_into().ok()?),
            Physical::BYTE_ARRAY => None,
            Physical::BOOLEAN | Physical::INT96 => return None,
        };
        Some(Self { has_packed_levels, values: rows, value_bytes })
    }

    /// As [`unzstd`], which is left to tell what is wrong if this fails.
    fn unzstd(&self, stored: &[u8], plain: usize, length: usize) -> Option<Bytes> {
        const AHEAD_BYTES: usize = 8 << 10;
        let (levels, packed) = stored.split_at_checked(plain)?;
        let mut page = Vec::with_capacity(length);
        page.extend_from_slice(levels);
        ZSTD_STREAM.with_borrow_mut(|context| {
            context.reset(ResetDirective::SessionOnly).ok()?;
            let mut frame = zstd::stream::read::Decoder::with_context(packed, context);
            let mut extend = |page: &mut Vec<u8>, end: usize| {
                let start = page.len();
                page.resize(end.min(length).max(start), 0);
                frame.read_exact(&mut page[start..]).ok()
            };
            let (prefixed, rest) = match self.value_bytes {
                Some(bytes) => (0, bytes.checked_mul(self.values)?),
                None => (self.values, 0),
            };
            let mut end = plain;
            for _ in 0..usize::from(self.has_packed_levels) + prefixed {
                if page.len() < end + 4 {
                    extend(&mut page, end + AHEAD_BYTES)?;
                }
                let Some(prefix) = page.get(end..).and_then(<[u8]>::first_chunk) else { break };
                end = end.checked_add(4 + u32::from_le_bytes(*prefix) as usize)?;
            }
            extend(&mut page, end.saturating_add(rest))
        })?;
        Some(page.into())
    }
}

/// The `length` bytes of a page whose first `plain` bytes are stored as they are.
fn unzstd(stored: &[u8], plain: usize, length: usize) -> Result<Bytes> {
    let wrong_size = || ParquetError::General("a page is not of its stated size".to_owned());
    let (levels, packed) = stored.split_at_checked(plain).ok_or_else(wrong_size)?;
    let mut page = Vec::with_capacity(length);
    page.extend_from_slice(levels);
    // A page of NULLs may have no values, and then no frame.
    if plain < length {
        let mut rest = Cursor::new(&mut page);
        rest.set_position(plain as u64);
        ZSTD.with_borrow_mut(|zstd| zstd.decompress_to_buffer(packed, &mut rest))?;
    }
    if page.len() == length { Ok(page.into()) } else { Err(wrong_size()) }
}

/// Holds one page, whose header and then body are read, whatever offset is asked for.
#[derive(Default)]
struct Slot(Mutex<Bytes>);

impl Length for Slot {
    fn len(&self) -> u64 {
        u64::MAX
    }
}

impl ChunkReader for Slot {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, _: u64) -> Result<Self::T> {
        Ok(self.0.lock().clone().reader())
    }

    fn get_bytes(&self, _: u64, length: usize) -> Result<Bytes> {
        let page = std::mem::take(&mut *self.0.lock());
        let header = page.len().checked_sub(length);
        Ok(page.slice(header.ok_or_else(|| ParquetError::EOF("a page ends early".to_owned()))?..))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored() -> Vec<u8> {
        [b"levels".to_vec(), zstd::bulk::compress(b" and values", 0).unwrap()].concat()
    }

    #[test]
    fn levels_stay_before_the_values() {
        assert_eq!(unzstd(&stored(), 6, 17).unwrap(), "levels and values");
        assert_eq!(unzstd(b"levels", 6, 6).unwrap(), "levels");
    }

    #[test]
    fn wrong_sizes_are_errors_that_leave_the_context_usable() {
        for (plain, length) in [(6, 16), (6, 18), (6, 5), (5, 17), (99, 100)] {
            assert!(unzstd(&stored(), plain, length).is_err(), "{plain} of {length}");
        }
        assert!(unzstd(&stored()[..15], 6, 17).is_err());
        assert!(unzstd(&stored(), 6, 17).is_ok());
    }
}
