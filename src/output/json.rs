//! JSON that loses nothing: Arrow's encoding, except where that drops or refuses a value.
//!
//! As in Iceberg's own JSON, decimals, UUIDs and binary values (in hex) are strings.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Fields, Float32Type, Float64Type, Int64Type};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use uuid::Uuid;

use super::lines::RowTemplate;
use super::scalars::{Calendar, all_text, any_byte, write_float};
use crate::model::{Result, is_variant, steers_terminal, variant_to_json};

/// Who reads the JSON.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Flavour {
    Plain,
    /// Binary values are in base64.
    Debezium,
    /// Equal values have equal text, so a map is sorted. `jsonb` has no -0.0, so that is a string.
    Database,
}

static OPTIONS: LazyLock<EncoderOptions> = LazyLock::new(|| options(Flavour::Plain));
static DEBEZIUM_OPTIONS: LazyLock<EncoderOptions> = LazyLock::new(|| options(Flavour::Debezium));
static DATABASE_OPTIONS: LazyLock<EncoderOptions> = LazyLock::new(|| options(Flavour::Database));

fn options(flavour: Flavour) -> EncoderOptions {
    let factory = Arc::new(Lossless(flavour));
    EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(factory)
}

pub(super) fn encoder<'a>(
    field: &'a FieldRef,
    array: &'a dyn Array,
) -> Result<NullableEncoder<'a>> {
    encoder_in(Flavour::Plain, field, array)
}

pub(crate) fn encoder_in<'a>(
    flavour: Flavour,
    field: &'a FieldRef,
    array: &'a dyn Array,
) -> Result<NullableEncoder<'a>> {
    let options = match flavour {
        Flavour::Plain => &OPTIONS,
        Flavour::Debezium => &DEBEZIUM_OPTIONS,
        Flavour::Database => &DATABASE_OPTIONS,
    };
    Ok(make_encoder(field, array, options)?)
}

pub(super) fn encode(encoder: &mut NullableEncoder<'_>, row: usize, out: &mut Vec<u8>) {
    if encoder.is_null(row) { out.extend(b"null") } else { encoder.encode(row, out) }
}

pub(super) fn encode_lines(batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
    let mut line = object(batch.schema_ref().fields(), batch.columns(), &OPTIONS)?;
    line.push_text(b"\n");
    for row in 0..batch.num_rows() {
        line.encode(row, out);
    }
    Ok(())
}

pub(super) fn encode_lines_for_terminal(batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
    let mut lines = Vec::new();
    encode_lines(batch, &mut lines)?;
    out.extend_from_slice(escape_for_terminal(&lines).as_bytes());
    Ok(())
}

fn object<'a>(
    fields: &'a Fields,
    columns: &'a [ArrayRef],
    options: &'a EncoderOptions,
) -> Result<RowTemplate<'a>, ArrowError> {
    let mut object = RowTemplate::new(b"null");
    object.push_text(b"{");
    for (index, (field, column)) in fields.iter().zip(columns).enumerate() {
        let comma = if index > 0 { "," } else { "" };
        let name = serde_json::Value::from(field.name().as_str());
        object.push_text(format!("{comma}{name}:").as_bytes());
        object.push_column(column, make_encoder(field, column, options)?);
    }
    object.push_text(b"}");
    Ok(object)
}

/// JSON itself escapes only the control characters below the space.
pub(super) fn escape_for_terminal(json: &[u8]) -> String {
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
struct Lossless(Flavour);

struct EncodeWith<F>(F);

impl<F: FnMut(usize, &mut Vec<u8>)> Encoder for EncodeWith<F> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        (self.0)(row, out);
    }
}

pub(super) fn boxed<'a>(encode: impl FnMut(usize, &mut Vec<u8>) + 'a) -> Box<dyn Encoder + 'a> {
    Box::new(EncodeWith(encode))
}

fn quote(text: impl AsRef<[u8]>, out: &mut Vec<u8>) {
    out.push(b'"');
    out.extend_from_slice(text.as_ref());
    out.push(b'"');
}

fn needs_escape(byte: u8) -> bool {
    (byte < b' ') | (byte == b'"') | (byte == b'\\')
}

fn hex(bytes: &[u8], out: &mut Vec<u8>) {
    let digit = |half: u8| b"0123456789abcdef"[usize::from(half)];
    out.push(b'"');
    out.extend(bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]));
    out.push(b'"');
}

fn base64(bytes: &[u8], out: &mut Vec<u8>) {
    quote(BASE64_STANDARD.encode(bytes), out);
}

impl EncoderFactory for Lossless {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        use DataType::*;
        let flavour = self.0;
        let binary = if flavour == Flavour::Debezium { base64 } else { hex };
        let encoder = match array.data_type() {
            Float32 => {
                let values = array.as_primitive::<Float32Type>();
                boxed(move |row, out| float(values.value(row), flavour, out))
            }
            Float64 => {
                let values = array.as_primitive::<Float64Type>();
                boxed(move |row, out| float(values.value(row), flavour, out))
            }
            FixedSizeBinary(16) if field.extension_type_name() == Some("arrow.uuid") => {
                let values = array.as_fixed_size_binary();
                boxed(|row, out| {
                    let uuid = Uuid::from_slice(values.value(row)).unwrap_or_default();
                    quote(uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()), out);
                })
            }
            FixedSizeBinary(_) => {
                boxed(move |row, out| binary(array.as_fixed_size_binary().value(row), out))
            }
            Binary => boxed(move |row, out| binary(array.as_binary::<i32>().value(row), out)),
            LargeBinary => boxed(move |row, out| binary(array.as_binary::<i64>().value(row), out)),
            Utf8 => {
                let texts = array.as_string::<i32>();
                if any_byte(all_text(texts.value_offsets(), texts.value_data()), needs_escape) {
                    return Ok(None);
                }
                boxed(|row, out| quote(texts.value(row), out))
            }
            Decimal32(..) | Decimal64(..) | Decimal128(..) | Decimal256(..) => {
                let formatter = ArrayFormatter::try_new(array, &FormatOptions::new())?;
                boxed(move |row, out| quote(formatter.value(row).to_string(), out))
            }
            Date32 | Date64 | Time64(_) | Timestamp(..) => temporal(array)?,
            kind if is_variant(kind) => {
                let texts = variant_to_json(array)
                    .map_err(|error| ArrowError::ExternalError(error.into()))?;
                boxed(move |row, out| {
                    let text = if texts.is_null(row) { "null" } else { texts.value(row) };
                    out.extend_from_slice(text.as_bytes());
                })
            }
            Struct(fields) => {
                let mut object = object(fields, array.as_struct().columns(), options)?;
                boxed(move |row, out| object.encode(row, out))
            }
            // Arrow passes the parent's field down, which hides an element's UUID mark.
            List(element) => {
                let list = array.as_list::<i32>();
                let mut values = make_encoder(element, list.values(), options)?;
                boxed(move |row, out| elements(&mut values, span(list.value_offsets(), row), out))
            }
            Map(..) => map(array, flavour, options)?,
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.logical_nulls())))
    }
}

/// JSON has no number for NaN and the infinities, and `null` would be another value.
fn float<T: Into<f64> + Copy + std::fmt::Debug + Serialize>(
    value: T,
    flavour: Flavour,
    out: &mut Vec<u8>,
) {
    match value.into() {
        f64::INFINITY => quote("Infinity", out),
        f64::NEG_INFINITY => quote("-Infinity", out),
        number if number.is_nan() => quote("NaN", out),
        number if flavour == Flavour::Database && number == 0.0 && number.is_sign_negative() => {
            quote("-0.0", out);
        }
        _ => write_float(value, out),
    }
}

/// ISO 8601, or the stored number for a value beyond the calendar's range.
fn temporal(array: &dyn Array) -> Result<Box<dyn Encoder + '_>, ArrowError> {
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::new())?;
    let stored = cast(array, &DataType::Int64)?.as_primitive::<Int64Type>().clone();
    let (mut text, mut calendar) = (String::new(), Calendar::default());
    let is_date = *array.data_type() == DataType::Date32;
    let unit_and_ending = match array.data_type() {
        DataType::Timestamp(unit, None) => Some((*unit, "\"")),
        DataType::Timestamp(unit, Some(zone)) if matches!(&**zone, "UTC" | "+00:00") => {
            Some((*unit, "Z\""))
        }
        _ => None,
    };
    Ok(boxed(move |row, out| {
        if is_date && let Some(date) = calendar.date(stored.value(row)) {
            return quote(date, out);
        }
        if let Some((unit, ending)) = unit_and_ending {
            out.push(b'"');
            if calendar.write_timestamp(stored.value(row), unit, out) {
                return out.extend_from_slice(ending.as_bytes());
            }
            out.pop();
        }
        text.clear();
        match formatter.value(row).write(&mut text) {
            Ok(()) => quote(&text, out),
            Err(_) => out.extend(stored.value(row).to_string().bytes()),
        }
    }))
}

fn span(offsets: &[i32], row: usize) -> Range<usize> {
    offsets[row] as usize..offsets[row + 1] as usize
}

fn elements(
    values: &mut NullableEncoder<'_>,
    indices: impl Iterator<Item = usize>,
    out: &mut Vec<u8>,
) {
    out.push(b'[');
    for (nth, index) in indices.enumerate() {
        if nth > 0 {
            out.push(b',');
        }
        encode(values, index, out);
    }
    out.push(b']');
}

/// An object if the keys are strings, else `{"keys": [...], "values": [...]}`.
fn map<'a>(
    array: &'a dyn Array,
    flavour: Flavour,
    options: &'a EncoderOptions,
) -> Result<Box<dyn Encoder + 'a>, ArrowError> {
    let map = array.as_map();
    let (fields, offsets) = (map.entries().fields(), map.value_offsets());
    let mut keys = make_encoder(&fields[0], map.keys(), options)?;
    let mut values = make_encoder(&fields[1], map.values(), options)?;
    let (is_object, mut entries) = (map.key_type().is_string(), Vec::new());
    Ok(boxed(move |row, out| {
        entries.clear();
        entries.extend(span(offsets, row));
        if flavour == Flavour::Database {
            entries.sort_by_cached_key(|index| {
                let mut key = Vec::new();
                keys.encode(*index, &mut key);
                key
            });
        }
        if is_object {
            out.push(b'{');
            for (nth, index) in entries.iter().enumerate() {
                if nth > 0 {
                    out.push(b',');
                }
                keys.encode(*index, out);
                out.push(b':');
                encode(&mut values, *index, out);
            }
        } else {
            out.extend(br#"{"keys":"#);
            elements(&mut keys, entries.iter().copied(), out);
            out.extend(br#","values":"#);
            elements(&mut values, entries.iter().copied(), out);
        }
        out.push(b'}');
    }))
}
