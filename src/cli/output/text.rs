//! The `table` and `csv` formats. A cell reads as in JSON, without the quotes round a string.

use std::borrow::Cow;
use std::io::Write;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, RecordBatch, RecordBatchOptions, StringArray, StringBuilder,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use arrow::util::display::FormatOptions;
use arrow::util::pretty::pretty_format_batches_with_options;

use super::json;
use crate::failure::Result;

/// Control characters, and those that reorder the text around them.
pub fn steers_terminal(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with all that could steer a terminal escaped, apart from the `kept` characters.
pub fn escape_controls<'a>(text: &'a str, kept: &[char]) -> Cow<'a, str> {
    let is_escaped = |character| steers_terminal(character) && !kept.contains(&character);
    if !text.contains(is_escaped) {
        return text.into();
    }
    let escape =
        |c| if is_escaped(c) { char::escape_default(c).to_string() } else { c.to_string() };
    text.chars().map(escape).collect::<String>().into()
}

fn cells(field: &FieldRef, column: &ArrayRef) -> Result<StringArray> {
    let is_text = match column.data_type() {
        DataType::Dictionary(_, values) => values.is_string(),
        other => other.is_string(),
    };
    if is_text {
        return Ok(cast(column, &DataType::Utf8)?.as_string().clone());
    }
    let mut encoder = json::encoder(field, column)?;
    let (mut cells, mut cell) = (StringBuilder::new(), Vec::new());
    for row in 0..column.len() {
        if encoder.is_null(row) {
            cells.append_null();
        } else {
            cell.clear();
            encoder.encode(row, &mut cell);
            cells.append_value(String::from_utf8_lossy(&cell).trim_matches('"'));
        }
    }
    Ok(cells.finish())
}

/// `batch` as escaped text. Line breaks stay, as the table keeps them within their cell.
pub fn printable_cells(batch: &RecordBatch) -> Result<RecordBatch> {
    let (mut fields, mut columns) = (Vec::new(), Vec::<ArrayRef>::new());
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let cells = cells(field, column)?;
        let escaped = cells.iter().map(|cell| cell.map(|text| escape_controls(text, &['\n'])));
        fields.push(Field::new(escape_controls(field.name(), &[]), DataType::Utf8, true));
        columns.push(Arc::new(escaped.collect::<StringArray>()));
    }
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), columns, &options)?)
}

pub fn write_table(out: &mut impl Write, printable: &[RecordBatch]) -> Result<()> {
    let table =
        pretty_format_batches_with_options(printable, &FormatOptions::new().with_null("NULL"))?;
    Ok(writeln!(out, "{table}")?)
}

pub fn write_csv_header(out: &mut impl Write, schema: &Schema, on_terminal: bool) -> Result<()> {
    let names = schema.fields().iter().map(|field| Some(field.name().as_str()));
    write_csv_line(out, names, on_terminal)
}

pub fn write_csv_rows(out: &mut impl Write, batch: &RecordBatch, on_terminal: bool) -> Result<()> {
    let columns = batch.schema_ref().fields().iter().zip(batch.columns());
    let columns: Vec<_> =
        columns.map(|(field, column)| cells(field, column)).collect::<Result<_>>()?;
    let mut columns: Vec<_> = columns.iter().map(StringArray::iter).collect();
    for _ in 0..batch.num_rows() {
        write_csv_line(out, columns.iter_mut().map(|cells| cells.next().flatten()), on_terminal)?;
    }
    Ok(())
}

/// NULL is an empty field and the empty string is `""`, which Arrow's writer cannot tell apart.
fn write_csv_line<'a>(
    out: &mut impl Write,
    cells: impl Iterator<Item = Option<&'a str>>,
    on_terminal: bool,
) -> Result<()> {
    for (index, cell) in cells.enumerate() {
        if index > 0 {
            out.write_all(b",")?;
        }
        let Some(text) = cell else { continue };
        let text = if on_terminal { escape_controls(text, &[]) } else { text.into() };
        if text.is_empty() || text.contains([',', '"', '\n', '\r']) {
            write!(out, "\"{}\"", text.replace('"', "\"\""))?;
        } else {
            out.write_all(text.as_bytes())?;
        }
    }
    Ok(out.write_all(b"\n")?)
}
