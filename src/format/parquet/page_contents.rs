//! Tells how many rows a page holds, and how large they will be, without decoding its values.
//!
//! A page's own size says little: a few bytes of dictionary indexes or shared prefixes can stand
//! for gigabytes. Such pages are read here as integers, each the length of a value.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use parquet::basic::{Encoding, Type as Physical};
use parquet::column::page::Page;
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::Int32Type;
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor, Type};

use super::page_queue::{PageQueue, Queued};

/// The bytes that Arrow takes for where a value starts.
const OFFSET_BYTES: u64 = 4;

/// Estimates the decoded size of one column chunk's rows.
pub(super) struct RowSizer {
    column: ColumnDescPtr,
    longest_entry: u64,
    /// The lengths of the dictionary's entries, as a dictionary, if they differ widely.
    entry_lengths: Option<Page>,
}

impl RowSizer {
    pub fn new(column: ColumnDescPtr) -> Self {
        Self { column, longest_entry: 0, entry_lengths: None }
    }

    pub fn set_dictionary(&mut self, dictionary: &Page) {
        const SHORT: u64 = 64;
        if self.column.physical_type() != Physical::BYTE_ARRAY {
            return;
        }
        let lengths = || {
            let mut rest = &dictionary.buffer()[..];
            std::iter::from_fn(move || {
                let length = rest.try_get_u32_le().ok()?;
                rest.split_off(..length as usize).map(|_| length)
            })
        };
        self.longest_entry = lengths().max().unwrap_or(0).into();
        let mean = dictionary.buffer().len() as u64 / u64::from(dictionary.num_values().max(1));
        self.entry_lengths =
            (self.longest_entry > SHORT.max(2 * mean)).then(|| integer_dictionary(lengths()));
    }

    /// About the bytes that a row of `page` takes, in the part of it where rows are largest.
    pub fn row_bytes(&self, page: &Page, rows: usize) -> Result<u64> {
        let per_row = |bytes: u64| bytes.div_ceil(rows.max(1) as u64);
        let each_value = |bytes: u64| per_row(bytes.saturating_mul(page.num_values().into()));
        let stored = per_row(page.buffer().len() as u64);
        Ok(match (self.column.physical_type(), page.encoding()) {
            (Physical::BOOLEAN, _) => each_value(1),
            (Physical::INT32 | Physical::FLOAT, _) => each_value(4),
            (Physical::INT64 | Physical::INT96 | Physical::DOUBLE, _) => each_value(8),
            (Physical::FIXED_LEN_BYTE_ARRAY, _) => {
                each_value(self.column.type_length().unsigned_abs().into())
            }
            (Physical::BYTE_ARRAY, Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY) => {
                match &self.entry_lengths {
                    Some(lengths) => self.peak_row_bytes([lengths.clone(), page.clone()])?,
                    None => each_value(self.longest_entry + OFFSET_BYTES),
                }
            }
            (Physical::BYTE_ARRAY, Encoding::DELTA_BYTE_ARRAY) => {
                // Such a page starts with the lengths of the prefixes that its values share.
                let mut prefixes = page.clone();
                if let Page::DataPage { encoding, .. } | Page::DataPageV2 { encoding, .. } =
                    &mut prefixes
                {
                    *encoding = Encoding::DELTA_BINARY_PACKED;
                }
                stored + self.peak_row_bytes([prefixes])?
            }
            (Physical::BYTE_ARRAY, _) => stored.max(each_value(OFFSET_BYTES)),
        })
    }

    /// The highest mean of any block of rows, from `pages` of their values' lengths.
    fn peak_row_bytes(&self, pages: impl IntoIterator<Item = Page>) -> Result<u64> {
        const BLOCK_ROWS: usize = 64;
        let mut reader = integers(
            &self.column,
            self.column.max_def_level(),
            self.column.max_rep_level(),
            pages,
        )?;
        let (mut definitions, mut repetitions, mut lengths) = (Vec::new(), Vec::new(), Vec::new());
        let mut peak = 0;
        loop {
            let (rows, _, values) = reader.read_records(
                BLOCK_ROWS,
                Some(&mut definitions),
                Some(&mut repetitions),
                &mut lengths,
            )?;
            if values == 0 {
                return Ok(peak);
            }
            let bytes: u64 = lengths.drain(..).map(|length| u64::from(length.unsigned_abs())).sum();
            peak = peak.max((bytes + OFFSET_BYTES * values as u64) / rows.max(1) as u64);
            definitions.clear();
            repetitions.clear();
        }
    }
}

/// The rows in a page of a repeated column.
pub(super) struct RowCount {
    pub begun: u32,
    /// Whether its first values belong to the previous page's last row.
    pub continues_row: bool,
}

/// Counts the rows of a version 1 data page, by its repetition levels.
pub(super) fn count_rows(column: &ColumnDescriptor, page: &Page) -> Result<RowCount> {
    const BLOCK_LEVELS: usize = 4096;
    let unusable = || ParquetError::General("a page's repetition levels are unusable".to_owned());
    let Page::DataPage { buf, num_values, rep_level_encoding: Encoding::RLE, .. } = page else {
        return Err(unusable());
    };
    let (length, rest) = buf.split_first_chunk().ok_or_else(unusable)?;
    let encoded = rest.get(..u32::from_le_bytes(*length) as usize).ok_or_else(unusable)?;
    // Levels are encoded as dictionary indexes are, but for the bit width in front of those.
    let bit_width = i16::BITS - column.max_rep_level().leading_zeros();
    let indexes = Page::DataPage {
        buf: [&[bit_width as u8], encoded].concat().into(),
        num_values: *num_values,
        encoding: Encoding::RLE_DICTIONARY,
        def_level_encoding: Encoding::RLE,
        rep_level_encoding: Encoding::RLE,
        statistics: None,
    };
    let mut reader = integers(column, 0, 0, [integer_dictionary(0..1 << bit_width), indexes])?;
    let (mut levels, mut first, mut begun) = (Vec::new(), None, 0);
    loop {
        reader.read_records(BLOCK_LEVELS, None, None, &mut levels)?;
        if levels.is_empty() {
            return Ok(RowCount { begun, continues_row: first != Some(0) });
        }
        first = first.or(levels.first().copied());
        begun += levels.drain(..).filter(|level| *level == 0).count() as u32;
    }
}

fn integer_dictionary(entries: impl Iterator<Item = u32>) -> Page {
    let buf: Bytes = entries.flat_map(u32::to_le_bytes).collect();
    let num_values = (buf.len() / size_of::<u32>()) as u32;
    Page::DictionaryPage { buf, num_values, encoding: Encoding::PLAIN, is_sorted: false }
}

/// Reads `pages` as those of a column of integers.
fn integers(
    column: &ColumnDescriptor,
    max_definition: i16,
    max_repetition: i16,
    pages: impl IntoIterator<Item = Page>,
) -> Result<ColumnReaderImpl<Int32Type>> {
    let kind = Arc::new(Type::primitive_type_builder(column.name(), Physical::INT32).build()?);
    let column = ColumnDescriptor::new(kind, max_definition, max_repetition, column.path().clone());
    let queue = PageQueue::default();
    pages.into_iter().for_each(|page| queue.push(Queued::Open { page, continues_row: false }));
    Ok(ColumnReaderImpl::new(Arc::new(column), Box::new(queue)))
}
