//! JSON that loses nothing: Arrow's encoding, except where that drops or refuses a value.
//!
//! As in Iceberg's own JSON, decimals, UUIDs and binary values (in hex) are strings.

use std::io::Write;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, AsArray, RecordBatch, StructArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Float32Type, Float64Type, Int64Type};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use uuid::Uuid;

use super::text::steers_terminal;
use crate::failure::Result;

static OPTIONS: LazyLock<EncoderOptions> = LazyLock::new(|| {
    EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(Lossless))
});

pub fn encoder<'a>(field: &'a FieldRef, array: &'a dyn Array) -> Result<NullableEncoder<'a>> {
    Ok(make_encoder(field, array, &OPTIONS)?)
}

pub fn encode(encoder: &mut NullableEncoder<'_>, row: usize, out: &mut Vec<u8>) {
    if encoder.is_null(row) { out.extend(b"null") } else { encoder.encode(row, out) }
}

pub fn write_lines(out: &mut impl Write, batch: &RecordBatch, on_terminal: bool) -> Result<()> {
    let rows = StructArray::from(batch.clone());
    let field = Arc::new(Field::new("", rows.data_type().clone(), false));
    let mut encoder = encoder(&field, &rows)?;
    let mut lines = Vec::new();
    for row in 0..batch.num_rows() {
        encoder.encode(row, &mut lines);
        lines.push(b'\n');
    }
    if on_terminal {
        lines = escape_for_terminal(&lines).into_bytes();
    }
    Ok(out.write_all(&lines)?)
}

/// JSON itself escapes only the control characters below the space.
pub fn escape_for_terminal(json: &[u8]) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in String::from_utf8_lossy(json).chars() {
        if character != '\n' && steers_terminal(character) {
            escaped.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[derive(Debug)]
struct Lossless;

struct EncodeWith<F>(F);

impl<F: FnMut(usize, &mut Vec<u8>)> Encoder for EncodeWith<F> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        (self.0)(row, out);
    }
}

fn boxed<'a>(encode: impl FnMut(usize, &mut Vec<u8>) + 'a) -> Box<dyn Encoder + 'a> {
    Box::new(EncodeWith(encode))
}

fn quote(text: &str, out: &mut Vec<u8>) {
    out.extend([b"\"", text.as_bytes(), b"\""].into_iter().flatten());
}

impl EncoderFactory for Lossless {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        use DataType::*;
        let encoder = match array.data_type() {
            Float32 => {
                let values = array.as_primitive::<Float32Type>();
                boxed(|row, out| float(values.value(row), out))
            }
            Float64 => {
                let values = array.as_primitive::<Float64Type>();
                boxed(|row, out| float(values.value(row), out))
            }
            FixedSizeBinary(16) if field.extension_type_name() == Some("arrow.uuid") => {
                let values = array.as_fixed_size_binary();
                boxed(|row, out| {
                    quote(
                        &Uuid::from_slice(values.value(row)).unwrap_or_default().to_string(),
                        out,
                    );
                })
            }
            Decimal32(..) | Decimal64(..) | Decimal128(..) | Decimal256(..) => {
                let formatter = ArrayFormatter::try_new(array, &FormatOptions::new())?;
                boxed(move |row, out| quote(&formatter.value(row).to_string(), out))
            }
            Date32 | Date64 | Time64(_) | Timestamp(..) => temporal(array)?,
            // Arrow passes the parent's field down, which hides an element's UUID mark.
            List(element) => {
                let list = array.as_list::<i32>();
                let mut values = make_encoder(element, list.values(), options)?;
                boxed(move |row, out| elements(&mut values, list.value_offsets(), row, out))
            }
            Map(..) => map(array, options)?,
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.logical_nulls())))
    }
}

/// JSON has no number for NaN and the infinities, and `null` would be another value.
fn float<T: Into<f64> + Copy + std::fmt::Debug>(value: T, out: &mut Vec<u8>) {
    match value.into() {
        f64::INFINITY => quote("Infinity", out),
        f64::NEG_INFINITY => quote("-Infinity", out),
        number if number.is_nan() => quote("NaN", out),
        _ => drop(write!(out, "{value:?}")),
    }
}

/// ISO 8601, or the stored number for a value beyond the calendar's range.
fn temporal(array: &dyn Array) -> Result<Box<dyn Encoder + '_>, ArrowError> {
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::new())?;
    let stored = cast(array, &DataType::Int64)?.as_primitive::<Int64Type>().clone();
    let mut text = String::new();
    Ok(boxed(move |row, out| {
        text.clear();
        match formatter.value(row).write(&mut text) {
            Ok(()) => quote(&text, out),
            Err(_) => out.extend(stored.value(row).to_string().bytes()),
        }
    }))
}

fn elements(values: &mut NullableEncoder<'_>, offsets: &[i32], row: usize, out: &mut Vec<u8>) {
    out.push(b'[');
    for index in offsets[row]..offsets[row + 1] {
        if index > offsets[row] {
            out.push(b',');
        }
        encode(values, index as usize, out);
    }
    out.push(b']');
}

/// An object if the keys are strings, else `{"keys": [...], "values": [...]}`.
fn map<'a>(
    array: &'a dyn Array,
    options: &'a EncoderOptions,
) -> Result<Box<dyn Encoder + 'a>, ArrowError> {
    let map = array.as_map();
    let (fields, offsets) = (map.entries().fields(), map.value_offsets());
    let mut keys = make_encoder(&fields[0], map.keys(), options)?;
    let mut values = make_encoder(&fields[1], map.values(), options)?;
    if !map.key_type().is_string() {
        return Ok(boxed(move |row, out| {
            out.extend(br#"{"keys":"#);
            elements(&mut keys, offsets, row, out);
            out.extend(br#","values":"#);
            elements(&mut values, offsets, row, out);
            out.push(b'}');
        }));
    }
    Ok(boxed(move |row, out| {
        out.push(b'{');
        for index in offsets[row]..offsets[row + 1] {
            if index > offsets[row] {
                out.push(b',');
            }
            keys.encode(index as usize, out);
            out.push(b':');
            encode(&mut values, index as usize, out);
        }
        out.push(b'}');
    }))
}
