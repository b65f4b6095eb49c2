//! Values as text, for the types that a database lacks. Times have a fixed width, so they sort.

use std::fmt::Display;
use std::io::Write;

use arrow::array::AsArray;
use arrow::datatypes::{
    Date32Type, Decimal128Type, Time64MicrosecondType, TimestampMicrosecondType,
    TimestampNanosecondType,
};
use chrono::{DateTime, NaiveDate, NaiveTime, Timelike, Utc};
use uuid::Uuid;

use super::rows::ColumnValues;
use super::schema::ValueKind;
use crate::model::{Error, Result};
use crate::output::{Flavour, encoder_in};

/// What is wrong with a value, such as "a NUL character".
pub(crate) type Unfit = &'static str;

/// Appends the value in a row, which is not NULL.
pub(crate) type Encode<'a> = Box<dyn FnMut(usize, &mut Vec<u8>) -> Result<(), Unfit> + 'a>;

pub(crate) const OUT_OF_RANGE: Unfit = "a date or time out of range";

pub(crate) fn time_of_day(micros: i64) -> Result<NaiveTime, Unfit> {
    let in_day = Some(micros).filter(|micros| (0..86_400_000_000).contains(micros));
    in_day.and_then(DateTime::from_timestamp_micros).map(|time| time.time()).ok_or(OUT_OF_RANGE)
}

pub(crate) fn as_text(column: &ColumnValues) -> Result<Encode<'_>> {
    let (kind, values) = (&column.column.kind, &column.values);
    let is_zoned = matches!(kind, ValueKind::Timestamptz | ValueKind::TimestamptzNs);
    let zone = if is_zoned { "+00:00" } else { "" };
    Ok(match kind {
        ValueKind::String => {
            let texts = values.as_string::<i32>();
            Box::new(move |row, out| {
                out.extend_from_slice(texts.value(row).as_bytes());
                Ok(())
            })
        }
        ValueKind::Json { .. } => {
            let mut json = encoder_in(Flavour::Database, &column.field, values)?;
            Box::new(move |row, out| {
                json.encode(row, out);
                Ok(())
            })
        }
        ValueKind::Decimal { precision, .. } => {
            let numbers = values.as_primitive::<Decimal128Type>();
            let limit = 10_u128.pow((*precision).into());
            Box::new(move |row, out| {
                let number = numbers.value(row);
                if number.unsigned_abs() >= limit {
                    return Err("more digits than its type");
                }
                write_decimal(number, numbers.scale(), out);
                Ok(())
            })
        }
        ValueKind::Uuid => {
            let ids = values.as_fixed_size_binary();
            displayed(move |row| Uuid::from_slice(ids.value(row)).map_err(|_| "no UUID"))
        }
        ValueKind::Date => {
            let days = values.as_primitive::<Date32Type>();
            displayed(move |row| NaiveDate::from_epoch_days(days.value(row)).ok_or(OUT_OF_RANGE))
        }
        ValueKind::Time => {
            let micros = values.as_primitive::<Time64MicrosecondType>();
            displayed(move |row| Ok(time_of_day(micros.value(row))?.format("%T%.6f")))
        }
        ValueKind::Timestamp | ValueKind::Timestamptz => {
            let micros = values.as_primitive::<TimestampMicrosecondType>();
            displayed(move |row| {
                let time =
                    DateTime::from_timestamp_micros(micros.value(row)).ok_or(OUT_OF_RANGE)?;
                Ok(timestamp(time, 6, zone))
            })
        }
        ValueKind::TimestampNs | ValueKind::TimestamptzNs => {
            let nanos = values.as_primitive::<TimestampNanosecondType>();
            displayed(move |row| {
                Ok(timestamp(DateTime::from_timestamp_nanos(nanos.value(row)), 9, zone))
            })
        }
        ValueKind::Unknown => Box::new(|_, _| Ok(())),
        other => return Err(Error::bug(format!("the type {other:?} is not stored as text"))),
    })
}

/// As Arrow writes it, without a string for each value.
fn write_decimal(number: i128, scale: i8, out: &mut Vec<u8>) {
    let decimals = scale.max(0) as usize;
    out.extend((number < 0).then_some(b'-'));
    write!(out, "{:01$}", number.unsigned_abs(), decimals + 1).ok();
    match scale {
        1.. => out.insert(out.len() - decimals, b'.'),
        _ => out.resize(out.len() + usize::from(scale.unsigned_abs()), b'0'),
    }
}

/// `%F %T` and the `decimals`, several times as fast as by that pattern.
fn timestamp(time: DateTime<Utc>, decimals: u32, zone: &'static str) -> impl Display {
    let time = time.naive_utc();
    let fraction = time.nanosecond() / 10_u32.pow(9 - decimals);
    let (date, hour, minute, second) = (time.date(), time.hour(), time.minute(), time.second());
    std::fmt::from_fn(move |f| {
        let width = decimals as usize;
        write!(f, "{date} {hour:02}:{minute:02}:{second:02}.{fraction:0width$}{zone}")
    })
}

fn displayed<'a, T: Display>(value: impl Fn(usize) -> Result<T, Unfit> + 'a) -> Encode<'a> {
    Box::new(move |row, out| {
        // A `Vec` takes every write.
        write!(out, "{}", value(row)?).ok();
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::DecimalType;

    use super::*;

    #[test]
    fn decimals_are_written_as_by_arrow() {
        for number in [0, 5, -5, 100, -12_345, 10_i128.pow(38) - 1] {
            for scale in [-2, 0, 2, 5, 38] {
                let mut text = b"x".to_vec();
                write_decimal(number, scale, &mut text);
                let expected = Decimal128Type::format_decimal(number, 38, scale);
                assert_eq!(String::from_utf8(text).unwrap(), format!("x{expected}"));
            }
        }
    }

    #[test]
    fn timestamps_are_written_as_by_their_pattern() {
        for micros in [0, -1, 1_700_000_000_000_120, 300 * 10_i64.pow(15), -70 * 10_i64.pow(15)] {
            let time = DateTime::from_timestamp_micros(micros).unwrap();
            for (decimals, pattern) in [(6, "%F %T%.6f+00:00"), (9, "%F %T%.9f+00:00")] {
                let expected = time.format(pattern).to_string();
                assert_eq!(timestamp(time, decimals, "+00:00").to_string(), expected);
            }
        }
    }
}
