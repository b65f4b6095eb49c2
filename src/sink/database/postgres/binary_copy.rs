//! Rows in the binary format of PostgreSQL's `COPY`.

use arrow::array::{Array, ArrayRef, ArrowPrimitiveType, AsArray};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type,
    Time64MicrosecondType, TimestampMicrosecondType,
};
use itertools::Itertools;

use crate::model::Result;
use crate::sink::database::replica::{
    ColumnValues, Encode, OUT_OF_RANGE, Rows, Unfit, ValueKind, as_text, time_of_day,
};

/// The signature, no flags, and no extension.
pub(super) const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
pub(super) const TRAILER: &[u8] = &[0xff, 0xff];

/// PostgreSQL counts from 2000-01-01.
const EPOCH_DAY: i64 = 10_957;
const MICROS_PER_DAY: i64 = 86_400_000_000;
/// From 4714-11-24 BC to the end of the year 5874897, in its own days.
const DAYS: std::ops::Range<i64> = -2_451_545..2_145_031_949;
const LONGEST_VALUE: usize = (1 << 30) - 1024;
const NUL: Unfit = "a NUL character";

pub(super) fn encode(rows: &Rows) -> Result<Vec<u8>> {
    let mut encoders: Vec<Encode> = rows.columns.iter().map(encoder).try_collect()?;
    let nulls = rows.columns.iter().map(|column| column.values.logical_nulls()).collect_vec();
    let mut out = Vec::with_capacity(rows.count * rows.columns.len() * 16);
    for row in 0..rows.count {
        out.extend((rows.columns.len() as u16).to_be_bytes());
        for (at, (encode, nulls)) in encoders.iter_mut().zip(&nulls).enumerate() {
            out.extend((-1_i32).to_be_bytes());
            if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                continue;
            }
            let unfit = |what| rows.cannot_hold("PostgreSQL", &rows.columns[at].column, row, what);
            let start = out.len();
            encode(row, &mut out).map_err(unfit)?;
            let length = out.len() - start;
            if length > LONGEST_VALUE {
                return Err(unfit("a gigabyte of data"));
            }
            out[start - 4..start].copy_from_slice(&(length as i32).to_be_bytes());
        }
    }
    Ok(out)
}

fn encoder(column: &ColumnValues) -> Result<Encode<'_>> {
    let values = &column.values;
    Ok(match column.column.kind {
        ValueKind::Boolean => {
            let flags = values.as_boolean();
            Box::new(move |row, out| {
                out.push(flags.value(row).into());
                Ok(())
            })
        }
        ValueKind::Int => fixed::<Int32Type, 4>(values, |number| Ok(number.to_be_bytes())),
        ValueKind::Long => fixed::<Int64Type, 8>(values, |number| Ok(number.to_be_bytes())),
        ValueKind::Float => fixed::<Float32Type, 4>(values, |number| Ok(number.to_be_bytes())),
        ValueKind::Double => fixed::<Float64Type, 8>(values, |number| Ok(number.to_be_bytes())),
        ValueKind::Date => fixed::<Date32Type, 4>(values, |day| {
            let day = Some(i64::from(day) - EPOCH_DAY).filter(|day| DAYS.contains(day));
            Ok((day.ok_or(OUT_OF_RANGE)? as i32).to_be_bytes())
        }),
        ValueKind::Time => fixed::<Time64MicrosecondType, 8>(values, |micros| {
            time_of_day(micros).map(|_| micros.to_be_bytes())
        }),
        ValueKind::Timestamp | ValueKind::Timestamptz => {
            fixed::<TimestampMicrosecondType, 8>(values, |micros| {
                let micros = micros.checked_sub(EPOCH_DAY * MICROS_PER_DAY);
                let micros = micros.filter(|micros| *micros >= DAYS.start * MICROS_PER_DAY);
                Ok(micros.ok_or(OUT_OF_RANGE)?.to_be_bytes())
            })
        }
        ValueKind::Decimal { scale, .. } => {
            let numbers = values.as_primitive::<Decimal128Type>();
            Box::new(move |row, out| {
                numeric(numbers.value(row), scale.unsigned_abs().into(), out);
                Ok(())
            })
        }
        ValueKind::Uuid | ValueKind::Binary => Box::new(move |row, out| {
            out.extend_from_slice(match values.data_type() {
                DataType::FixedSizeBinary(_) => values.as_fixed_size_binary().value(row),
                DataType::Binary => values.as_binary::<i32>().value(row),
                _ => values.as_binary::<i64>().value(row),
            });
            Ok(())
        }),
        ValueKind::String if values.as_string::<i32>().value_data().contains(&0) => {
            checked(as_text(column)?, |text| text.contains(&0))
        }
        ValueKind::String
        | ValueKind::TimestampNs
        | ValueKind::TimestamptzNs
        | ValueKind::Unknown => as_text(column)?,
        ValueKind::Json { .. } => {
            const JSONB_VERSION: u8 = 1;
            let mut json = checked(as_text(column)?, has_escaped_nul);
            Box::new(move |row, out| {
                out.push(JSONB_VERSION);
                json(row, out)
            })
        }
    })
}

fn fixed<'a, T: ArrowPrimitiveType, const BYTES: usize>(
    values: &'a ArrayRef,
    bytes: impl Fn(T::Native) -> Result<[u8; BYTES], Unfit> + 'a,
) -> Encode<'a> {
    let values = values.as_primitive::<T>().values();
    Box::new(move |row, out| {
        out.extend_from_slice(&bytes(values[row])?);
        Ok(())
    })
}

fn checked(mut encode: Encode<'_>, has_nul: fn(&[u8]) -> bool) -> Encode<'_> {
    Box::new(move |row, out| {
        let start = out.len();
        encode(row, out)?;
        if has_nul(&out[start..]) { Err(NUL) } else { Ok(()) }
    })
}

fn has_escaped_nul(mut json: &[u8]) -> bool {
    while let Some(at) = json.iter().position(|byte| *byte == b'\\') {
        if json[at..].starts_with(br"\u0000") {
            return true;
        }
        json = json.get(at + 2..).unwrap_or_default();
    }
    false
}

/// A count of digits, the first one's weight, the sign, the scale, and the digits in base 10,000.
fn numeric(unscaled: i128, scale: u16, out: &mut Vec<u8>) {
    let (mut digits, mut count, mut rest) = ([0_u16; 11], 0, unscaled.unsigned_abs());
    // The decimal point lies between two digits, so the last may need zeros after it.
    let odd_decimals = u32::from(scale % 4);
    if odd_decimals > 0 {
        let unit = 10_u128.pow(odd_decimals);
        digits[0] = (rest % unit) as u16 * 10_u16.pow(4 - odd_decimals);
        (count, rest) = (1, rest / unit);
    }
    while rest > 0 {
        digits[count] = (rest % 10_000) as u16;
        (count, rest) = (count + 1, rest / 10_000);
    }
    let weight = count as i16 - 1 - scale.div_ceil(4) as i16;
    let sign: u16 = if unscaled < 0 { 0x4000 } else { 0 };
    for word in
        [count as u16, weight as u16, sign, scale].iter().chain(digits[..count].iter().rev())
    {
        out.extend(word.to_be_bytes());
    }
}
