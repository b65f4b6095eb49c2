//! The 128 bits by which a replica without a key finds a row. They are stored: never change them.
//!
//! Rows that the feed takes for equal hash alike. Fields count by id and NULL ones not at all, and
//! numbers count at their widest, so a rename, a widening or a new column changes no hash.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeBinaryArray, StructArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use itertools::Itertools;

use super::schema::field_id;
use crate::model::{Error, Result};

const HASH_BYTES: usize = 16;

/// Appends the value in a row, which is not NULL, so that it is the prefix of no other value.
type Encode = Box<dyn Fn(usize, &mut Vec<u8>)>;

pub(crate) fn row_hashes(rows: &StructArray) -> Result<ArrayRef> {
    let (encode, mut bytes) = (record(rows)?, Vec::new());
    let mut hashes = Vec::with_capacity(rows.len() * HASH_BYTES);
    for row in 0..rows.len() {
        bytes.clear();
        encode(row, &mut bytes);
        hashes.extend_from_slice(&blake3::hash(&bytes).as_bytes()[..HASH_BYTES]);
    }
    Ok(Arc::new(FixedSizeBinaryArray::try_new(HASH_BYTES as i32, hashes.into(), None)?))
}

fn record(rows: &StructArray) -> Result<Encode> {
    let mut members = Vec::new();
    for ((field, values), position) in rows.fields().iter().zip(rows.columns()).zip(0..) {
        // The two parts of a variant have no ids.
        let id: i32 = field_id(field).unwrap_or(position);
        members.push((id, values.logical_nulls(), value(values)?));
    }
    members.sort_by_key(|(id, ..)| *id);
    Ok(Box::new(move |row, out| {
        for (id, nulls, encode) in &members {
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                out.push(1);
                out.extend(id.to_le_bytes());
                encode(row, out);
            }
        }
        out.push(0);
    }))
}

fn nullable(values: &ArrayRef) -> Result<Encode> {
    let (nulls, encode) = (values.logical_nulls(), value(values)?);
    Ok(Box::new(move |row, out| {
        let is_valid = nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
        out.push(is_valid.into());
        if is_valid {
            encode(row, out);
        }
    }))
}

fn value(values: &ArrayRef) -> Result<Encode> {
    use DataType::*;
    Ok(match values.data_type() {
        Null => Box::new(|_, _| {}),
        Boolean | Int32 | Int64 | Date32 | Time64(_) | Timestamp(..) => {
            let numbers = cast(values, &Int64)?.as_primitive::<Int64Type>().clone();
            Box::new(move |row, out| out.extend(numbers.value(row).to_le_bytes()))
        }
        Float32 | Float64 => {
            let numbers = cast(values, &Float64)?.as_primitive::<Float64Type>().clone();
            Box::new(move |row, out| {
                let number = numbers.value(row);
                out.extend(if number.is_nan() { u64::MAX } else { number.to_bits() }.to_le_bytes());
            })
        }
        Decimal128(..) => {
            let numbers = values.as_primitive::<Decimal128Type>().clone();
            Box::new(move |row, out| out.extend(numbers.value(row).to_le_bytes()))
        }
        Utf8 | Binary | LargeBinary | FixedSizeBinary(_) => {
            let bytes = cast(values, &LargeBinary)?.as_binary::<i64>().clone();
            Box::new(move |row, out| {
                push_length(bytes.value(row).len(), out);
                out.extend_from_slice(bytes.value(row));
            })
        }
        Struct(_) => record(values.as_struct())?,
        List(_) => {
            let list = values.as_list::<i32>().clone();
            let element = nullable(list.values())?;
            Box::new(move |row, out| {
                let elements = span(list.value_offsets(), row);
                push_length(elements.len(), out);
                elements.for_each(|at| element(at, out));
            })
        }
        Map(..) => {
            let map = values.as_map().clone();
            let (key, value) = (nullable(map.keys())?, nullable(map.values())?);
            Box::new(move |row, out| {
                let entries = span(map.value_offsets(), row);
                push_length(entries.len(), out);
                let encoded = entries.map(|at| {
                    let mut entry = Vec::new();
                    key(at, &mut entry);
                    value(at, &mut entry);
                    entry
                });
                out.extend(encoded.sorted().flatten());
            })
        }
        other => return Err(Error::bug(format!("a replica cannot hash the type {other}"))),
    })
}

fn span(offsets: &[i32], row: usize) -> Range<usize> {
    offsets[row] as usize..offsets[row + 1] as usize
}

fn push_length(length: usize, out: &mut Vec<u8>) {
    out.extend((length as u64).to_le_bytes());
}
