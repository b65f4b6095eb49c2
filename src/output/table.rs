//! The `table` format. A table is laid out whole, so a long result is printed as several.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringBuilder};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::util::display::FormatOptions;
use arrow::util::pretty::pretty_format_batches_with_options;

use super::csv::cell_encoder;
use super::failure::cannot_write;
use crate::model::{Result, batch_of, escape_controls};

const ROWS_PER_TABLE: usize = 10_000;
/// Every row is padded to the widest cells, so one wide cell can make a table of any size.
const BYTES_PER_TABLE: usize = 4 << 20;

#[derive(Default)]
pub(super) struct TableWriter {
    /// The next table's rows, as printable text.
    pending: Vec<RecordBatch>,
    size: TableSize,
    has_printed: bool,
}

#[derive(Default)]
struct TableSize {
    rows: usize,
    lines: usize,
    widths: Vec<usize>,
}

impl TableSize {
    /// Adds a row of `cells`, and says whether the table still has room for it.
    fn add(&mut self, cells: &RecordBatch, row: usize) -> bool {
        self.widths.resize(cells.num_columns(), 0);
        let mut height = 1;
        for (width, column) in self.widths.iter_mut().zip(cells.columns()) {
            for (above, line) in column.as_string::<i32>().value(row).lines().enumerate() {
                *width = line.len().max(*width);
                height = height.max(above + 1);
            }
        }
        self.rows += 1;
        self.lines += height;
        self.rows <= ROWS_PER_TABLE
            && self.lines.saturating_mul(self.widths.iter().sum()) <= BYTES_PER_TABLE
    }
}

impl TableWriter {
    pub fn write(&mut self, out: &mut impl Write, batch: &RecordBatch) -> Result<()> {
        let (cells, mut start) = (printable_cells(batch)?, 0);
        for row in 0..cells.num_rows() {
            if !self.size.add(&cells, row) {
                self.pending.push(cells.slice(start, row - start));
                self.print(out)?;
                self.size.add(&cells, row);
                start = row;
            }
        }
        self.pending.push(cells.slice(start, cells.num_rows() - start));
        Ok(())
    }

    /// Prints the rows so far, if there are any.
    pub fn print(&mut self, out: &mut impl Write) -> Result<()> {
        let pending = std::mem::take(&mut self.pending);
        self.size = TableSize::default();
        if pending.iter().all(|cells| cells.num_rows() == 0) {
            return Ok(());
        }
        self.has_printed = true;
        print_table(out, &pending)
    }

    /// An empty result still shows its columns.
    pub fn finish(&mut self, out: &mut impl Write, schema: &SchemaRef) -> Result<()> {
        self.print(out)?;
        if self.has_printed {
            return Ok(());
        }
        print_table(out, &[printable_cells(&RecordBatch::new_empty(schema.clone()))?])
    }
}

/// `batch` as escaped text. Line breaks stay, as the table keeps them within their cell.
fn printable_cells(batch: &RecordBatch) -> Result<RecordBatch> {
    let (mut fields, mut columns) = (Vec::new(), Vec::<ArrayRef>::new());
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let mut encoder = cell_encoder(field, column)?;
        let (mut cells, mut cell) = (StringBuilder::new(), Vec::new());
        for row in 0..batch.num_rows() {
            if encoder.is_null(row) {
                cells.append_null();
            } else {
                cell.clear();
                encoder.encode(row, &mut cell);
                cells.append_value(escape_controls(&String::from_utf8_lossy(&cell), &['\n']));
            }
        }
        fields.push(Field::new(escape_controls(field.name(), &[]), DataType::Utf8, true));
        columns.push(Arc::new(cells.finish()));
    }
    batch_of(&Arc::new(Schema::new(fields)), columns, batch.num_rows())
}

fn print_table(out: &mut impl Write, cells: &[RecordBatch]) -> Result<()> {
    let table = pretty_format_batches_with_options(cells, &FormatOptions::new().with_null("NULL"))?;
    writeln!(out, "{table}").map_err(cannot_write)
}
