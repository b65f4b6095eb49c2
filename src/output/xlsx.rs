//! The `xlsx` format. A value is a number or a date only if a spreadsheet holds it unchanged.

use std::io::Write;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Date32Type, Schema};
use rust_xlsxwriter::{Format, Workbook, XlsxError};

use super::csv::cell_encoder;
use super::failure::cannot_write;
use crate::model::{Error, Result};

/// Below the header.
const MOST_ROWS: usize = 1_048_575;
const MOST_COLUMNS: usize = 16_384;
const MOST_CHARACTERS: usize = 32_767;
const MOST_DIGITS: usize = 15;
/// A spreadsheet's number for 1970-01-01.
const EPOCH: i64 = 25_569;
/// From 1900-03-01, since spreadsheets disagree on the days before it, to 9999-12-31.
const DAYS: std::ops::RangeInclusive<i64> = 61..=2_958_465;

/// Rows wait in a temporary file, and nothing is written before the end.
pub(super) struct XlsxWriter {
    book: Workbook,
    rows: usize,
}

impl XlsxWriter {
    pub fn new(schema: &Schema) -> Result<Self> {
        if schema.fields().len() > MOST_COLUMNS {
            return Err(too_much(format!("{MOST_COLUMNS} columns")));
        }
        let (mut book, bold) = (Workbook::new(), Format::new().set_bold());
        let sheet = book.add_worksheet_with_constant_memory().map_err(failed)?;
        for (field, at) in schema.fields().iter().zip(0..) {
            let is_long = matches!(field.data_type(), DataType::Int64 | DataType::Timestamp(..));
            let width = (field.name().chars().count() + 2).clamp(if is_long { 24 } else { 12 }, 60);
            sheet.set_column_width(at, width as f64).map_err(failed)?;
            sheet.write_string_with_format(0, at, field.name(), &bold).map_err(failed)?;
        }
        sheet.set_freeze_panes(1, 0).map_err(failed)?;
        Ok(Self { book, rows: 0 })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        if self.rows + batch.num_rows() > MOST_ROWS {
            return Err(too_much(format!("{MOST_ROWS} rows")));
        }
        let sheet = self.book.worksheet_from_index(0).map_err(failed)?;
        let [whole, date, literal] =
            ["0", "yyyy-mm-dd", "@"].map(|code| Format::new().set_num_format(code));
        let mut columns = Vec::new();
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            columns.push((field, column, cell_encoder(field, column)?));
        }
        let mut bytes = Vec::new();
        for row in 0..batch.num_rows() {
            self.rows += 1;
            let line = self.rows as u32;
            for ((field, column, encoder), at) in columns.iter_mut().zip(0..) {
                if encoder.is_null(row) {
                    continue;
                }
                bytes.clear();
                encoder.encode(row, &mut bytes);
                let (text, kind) = (String::from_utf8_lossy(&bytes), column.data_type());
                let day = column
                    .as_primitive_opt::<Date32Type>()
                    .map(|days| EPOCH + i64::from(days.value(row)));
                let written = match (as_number(&text, kind), day) {
                    (Some(number), _) if kind.is_integer() => {
                        sheet.write_number_with_format(line, at, number, &whole)
                    }
                    (Some(number), _) => sheet.write_number(line, at, number),
                    (_, Some(day)) if DAYS.contains(&day) => {
                        sheet.write_number_with_format(line, at, day as f64, &date)
                    }
                    _ if *kind == DataType::Boolean => {
                        sheet.write_boolean(line, at, text == "true")
                    }
                    _ if text.encode_utf16().count() > MOST_CHARACTERS => {
                        return Err(too_much(format!(
                            "{MOST_CHARACTERS} characters in a cell of `{}`",
                            field.name()
                        )));
                    }
                    // The format keeps it text even when someone edits the cell.
                    _ => sheet.write_string_with_format(line, at, text, &literal),
                };
                written.map_err(failed)?;
            }
        }
        Ok(())
    }

    pub fn finish(&mut self, out: &mut impl Write) -> Result<()> {
        out.write_all(&self.book.save_to_buffer().map_err(failed)?).map_err(cannot_write)
    }
}

fn as_number(text: &str, kind: &DataType) -> Option<f64> {
    let digits =
        || text.trim_start_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit).count();
    let fits = kind.is_floating() || (kind.is_numeric() && digits() <= MOST_DIGITS);
    fits.then(|| text.parse::<f64>().ok()).flatten().filter(|number| number.is_finite())
}

fn too_much(limit: String) -> Error {
    Error::destination(format!(
        "a spreadsheet holds at most {limit}; select less, or use csv or parquet"
    ))
}

fn failed(error: XlsxError) -> Error {
    Error::destination(format!("cannot write xlsx: {error}")).caused_by(error)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, NullArray};

    use super::*;

    #[test]
    fn too_many_rows_are_refused() {
        let column: ArrayRef = Arc::new(NullArray::new(MOST_ROWS + 1));
        let batch = RecordBatch::try_from_iter([("n", column)]).unwrap();
        let error = XlsxWriter::new(&batch.schema()).unwrap().write(&batch).unwrap_err();
        assert!(error.to_string().contains("at most 1048575 rows"), "{error}");
    }
}
