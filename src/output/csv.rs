//! The `csv` format. A cell reads as in JSON, without the quotes round a string.
//!
//! NULL is an empty field and the empty string is `""`, which Arrow's writer cannot tell apart.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Schema};
use arrow::json::writer::NullableEncoder;

use super::json::{self, boxed};
use super::lines::RowTemplate;
use super::scalars::{all_text, any_byte};
use crate::model::{Result, escape_controls, is_variant};

pub(super) fn header(schema: &Schema, on_terminal: bool) -> Vec<u8> {
    let mut line = Vec::new();
    for (index, field) in schema.fields().iter().enumerate() {
        if index > 0 {
            line.push(b',');
        }
        write_field(field.name().as_bytes(), on_terminal, &mut line);
    }
    line.push(b'\n');
    line
}

pub(super) fn encode_lines(
    batch: &RecordBatch,
    on_terminal: bool,
    out: &mut Vec<u8>,
) -> Result<()> {
    let mut line = RowTemplate::new(b"");
    for (index, (field, column)) in
        batch.schema_ref().fields().iter().zip(batch.columns()).enumerate()
    {
        if index > 0 {
            line.push_text(b",");
        }
        line.push_column(column, field_encoder(field, column, on_terminal)?);
    }
    line.push_text(b"\n");
    for row in 0..batch.num_rows() {
        line.encode(row, out);
    }
    Ok(())
}

/// Writes the bare text of a column's cells.
pub(super) fn cell_encoder<'a>(
    field: &'a FieldRef,
    column: &'a ArrayRef,
) -> Result<NullableEncoder<'a>> {
    let is_text = match column.data_type() {
        DataType::Dictionary(_, values) => values.is_string(),
        other => other.is_string(),
    };
    if is_text {
        let texts = cast(column, &DataType::Utf8)?.as_string::<i32>().clone();
        let nulls = texts.nulls().cloned();
        let encoder = boxed(move |row, out| out.extend_from_slice(texts.value(row).as_bytes()));
        return Ok(NullableEncoder::new(encoder, nulls));
    }
    let mut as_json = json::encoder(field, column)?;
    // A variant's string keeps its quotes, or `"1"` would read as 1.
    if column.data_type().is_integer() || is_variant(column.data_type()) {
        return Ok(as_json);
    }
    let encoder = boxed(move |row, out| {
        let start = out.len();
        as_json.encode(row, out);
        if matches!(out[start..], [b'"', .., b'"']) {
            out.pop();
            out.remove(start);
        }
    });
    Ok(NullableEncoder::new(encoder, column.logical_nulls()))
}

fn field_encoder<'a>(
    field: &'a FieldRef,
    column: &'a ArrayRef,
    on_terminal: bool,
) -> Result<NullableEncoder<'a>> {
    let mut cells = cell_encoder(field, column)?;
    let needs_no_quotes = match column.data_type() {
        DataType::Boolean | DataType::Date32 | DataType::Timestamp(..) => true,
        DataType::Utf8 => {
            let texts = column.as_string::<i32>();
            let is_empty = |(row, length)| length == 0 && texts.is_valid(row);
            !on_terminal
                && !any_byte(all_text(texts.value_offsets(), texts.value_data()), needs_quotes)
                && !texts.offsets().lengths().enumerate().any(is_empty)
        }
        other => other.is_numeric(),
    };
    if needs_no_quotes {
        return Ok(cells);
    }
    let mut cell = Vec::new();
    let encoder = boxed(move |row, out| {
        cell.clear();
        cells.encode(row, &mut cell);
        write_field(&cell, on_terminal, out);
    });
    Ok(NullableEncoder::new(encoder, column.logical_nulls()))
}

fn needs_quotes(byte: u8) -> bool {
    (byte == b',') | (byte == b'"') | (byte == b'\n') | (byte == b'\r')
}

fn write_field(text: &[u8], on_terminal: bool, out: &mut Vec<u8>) {
    if on_terminal {
        let text = String::from_utf8_lossy(text);
        return write_field(escape_controls(&text, &[]).as_bytes(), false, out);
    }
    if !text.is_empty() && !any_byte(text, needs_quotes) {
        return out.extend_from_slice(text);
    }
    out.push(b'"');
    for piece in text.split_inclusive(|byte| *byte == b'"') {
        out.extend_from_slice(piece);
        if piece.ends_with(b"\"") {
            out.push(b'"');
        }
    }
    out.push(b'"');
}
