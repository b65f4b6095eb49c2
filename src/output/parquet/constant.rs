//! A column chunk with one value throughout, as a step's labels have, made in constant time.
//!
//! It is what Parquet's writer would make row by row: a dictionary of one, and one run of index 0.

use std::io::Write;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Field, Int32Type, Int64Type, TimeUnit, TimestampMicrosecondType};
use bytes::Bytes;
use parquet::basic::Encoding;
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result;
use parquet::file::metadata::{ColumnChunkMetaData, OffsetIndexBuilder};
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, SerializedRowGroupWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

use crate::output::lines::has_one_value;

/// Parquet's writer shortens longer ones in its statistics.
const LONGEST_TEXT: usize = 64;

pub(super) struct ConstantRun {
    /// One row.
    value: ArrayRef,
    plain: Vec<u8>,
    statistics: Statistics,
    rows: u32,
}

impl ConstantRun {
    /// A run of no rows with the first value of `column`, if `field` is like a label's.
    pub fn new(field: &Field, column: &ArrayRef) -> Result<Option<Self>> {
        if field.is_nullable() || column.is_empty() || column.is_null(0) {
            return Ok(None);
        }
        let long = |value: i64| {
            let statistics = Statistics::int64(Some(value), Some(value), None, Some(0), false);
            (value.to_le_bytes().to_vec(), statistics)
        };
        let (plain, statistics) = match column.data_type() {
            DataType::Int32 => {
                let value = column.as_primitive::<Int32Type>().value(0);
                let statistics = Statistics::int32(Some(value), Some(value), None, Some(0), false);
                (value.to_le_bytes().to_vec(), statistics)
            }
            DataType::Int64 => long(column.as_primitive::<Int64Type>().value(0)),
            DataType::Timestamp(TimeUnit::Microsecond, _) => {
                long(column.as_primitive::<TimestampMicrosecondType>().value(0))
            }
            DataType::Utf8 if column.as_string::<i32>().value(0).len() <= LONGEST_TEXT => {
                let text = column.as_string::<i32>().value(0);
                let bound = || Some(text.into());
                let statistics = Statistics::byte_array(bound(), bound(), None, Some(0), false);
                ([&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat(), statistics)
            }
            _ => return Ok(None),
        };
        Ok(Some(ConstantRun { value: repeat_first(column, 1)?, plain, statistics, rows: 0 }))
    }

    /// Adds the rows of `column` if they all have the value, and says whether they did.
    pub fn extend(&mut self, column: &ArrayRef) -> bool {
        let goes_on = column.slice(0, 1).to_data() == self.value.to_data()
            && (column.len() == 1 || has_one_value(column));
        if goes_on {
            self.rows += column.len() as u32;
        }
        goes_on
    }

    /// Its rows, in arrays of a usual size.
    pub fn arrays(&self) -> impl Iterator<Item = Result<ArrayRef>> {
        const ROWS: usize = 8192;
        let rows = self.rows as usize;
        (0..rows).step_by(ROWS).map(move |start| repeat_first(&self.value, ROWS.min(rows - start)))
    }

    pub fn append_to<W: Write + Send>(
        self,
        row_group: &mut SerializedRowGroupWriter<'_, W>,
        column: ColumnDescPtr,
    ) -> Result<()> {
        let mut chunk = TrackedWrite::new(Vec::new());
        let mut pages = SerializedPageWriter::new(&mut chunk);
        let mut write = |page: Page| {
            let size = page.buffer().len();
            pages.write_page(CompressedPage::new(page, size))
        };
        write(Page::DictionaryPage {
            buf: self.plain.into(),
            num_values: 1,
            encoding: Encoding::PLAIN,
            is_sorted: false,
        })?;
        let data = write(Page::DataPage {
            buf: run_of_index_0(self.rows).into(),
            num_values: self.rows,
            encoding: Encoding::RLE_DICTIONARY,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        })?;
        let chunk = Bytes::from(chunk.into_inner()?);

        let mut offset_index = OffsetIndexBuilder::new();
        offset_index.append_row_count(self.rows.into());
        offset_index.append_offset_and_size(data.offset as i64, data.compressed_size as i32);
        let metadata = ColumnChunkMetaData::builder(column)
            .set_encodings(vec![Encoding::PLAIN, Encoding::RLE, Encoding::RLE_DICTIONARY])
            .set_num_values(self.rows.into())
            .set_total_compressed_size(chunk.len() as i64)
            .set_total_uncompressed_size(chunk.len() as i64)
            .set_dictionary_page_offset(Some(0))
            .set_data_page_offset(data.offset as i64)
            .set_statistics(self.statistics);
        let closed = ColumnCloseResult {
            bytes_written: chunk.len() as u64,
            rows_written: self.rows.into(),
            metadata: metadata.build()?,
            bloom_filter: None,
            column_index: None,
            offset_index: Some(offset_index.build()),
        };
        row_group.append_column(&chunk, closed)
    }
}

fn repeat_first(column: &ArrayRef, rows: usize) -> Result<ArrayRef> {
    Ok(take(column, &UInt32Array::from_value(0, rows), None)?)
}

/// The bit width 1, the run's length doubled as a varint, and the index.
fn run_of_index_0(rows: u32) -> Vec<u8> {
    let (mut bytes, mut header) = (vec![1], u64::from(rows) << 1);
    while header >= 0x80 {
        bytes.push(header as u8 | 0x80);
        header >>= 7;
    }
    bytes.extend([header as u8, 0]);
    bytes
}
