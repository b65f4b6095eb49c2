//! Checks and decompresses single pages.
//!
//! The `parquet` crate's zstd codec makes two contexts for each column chunk and copies each page
//! once more, which is a quarter of the time for small files. So zstd is unpacked here.

use std::cell::RefCell;
use std::io::Cursor;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use parquet::basic::Compression;
use parquet::column::page::{Page, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use zstd::bulk::Decompressor;

thread_local! {
    static ZSTD: RefCell<Decompressor<'static>> = RefCell::default();
}

/// Takes the pages that it is given for the consecutive pages of one column chunk.
pub(super) struct Unpacker {
    slot: Arc<Slot>,
    reader: SerializedPageReader<Slot>,
    is_zstd: bool,
}

impl Unpacker {
    pub fn new(chunk: &ColumnChunkMetaData, rows: usize) -> Result<Self> {
        let is_zstd = matches!(chunk.compression(), Compression::ZSTD(_));
        let codec = if is_zstd { Compression::UNCOMPRESSED } else { chunk.compression() };
        let chunk = chunk.clone().into_builder().set_compression(codec).build()?;
        let slot = Arc::new(Slot::default());
        let reader = SerializedPageReader::new(slot.clone(), &chunk, rows, None)?;
        Ok(Self { slot, reader, is_zstd })
    }

    /// The page whose header and body are `stored`. `None` if it lies past the chunk's end.
    pub fn unpack(&mut self, stored: Bytes, unpacked_bytes: usize) -> Result<Option<Page>> {
        *self.slot.0.lock() = stored;
        let mut page = self.reader.get_next_page()?;
        match page.as_mut().filter(|_| self.is_zstd) {
            None | Some(Page::DataPageV2 { is_compressed: false, .. }) => {}
            Some(Page::DataPageV2 { buf, def_levels_byte_len, rep_levels_byte_len, .. }) => {
                let levels = def_levels_byte_len.saturating_add(*rep_levels_byte_len);
                *buf = unzstd(buf, levels as usize, unpacked_bytes)?;
            }
            Some(Page::DataPage { buf, .. } | Page::DictionaryPage { buf, .. }) => {
                *buf = unzstd(buf, 0, unpacked_bytes)?;
            }
        }
        Ok(page)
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
