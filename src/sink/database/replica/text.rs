//! Values as text, for the types that a database lacks. Times have a fixed width, so they sort.

use std::fmt::Display;
use std::io::Write;

use arrow::array::AsArray;
use arrow::datatypes::{
    Date32Type, Decimal128Type, Time64MicrosecondType, TimestampMicrosecondType,
    TimestampNanosecondType,
};
use chrono::{DateTime, NaiveDate, NaiveTime};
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
            displayed(move |row| {
                // Arrow would cut its digits.
                let fits = numbers.value(row).unsigned_abs() < limit;
                fits.then(|| numbers.value_as_string(row)).ok_or("more digits than its type")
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
                Ok(format!("{}{zone}", time.format("%F %T%.6f")))
            })
        }
        ValueKind::TimestampNs | ValueKind::TimestamptzNs => {
            let nanos = values.as_primitive::<TimestampNanosecondType>();
            displayed(move |row| {
                let time = DateTime::from_timestamp_nanos(nanos.value(row));
                Ok(format!("{}{zone}", time.format("%F %T%.9f")))
            })
        }
        ValueKind::Unknown => Box::new(|_, _| Ok(())),
        other => return Err(Error::bug(format!("the type {other:?} is not stored as text"))),
    })
}

fn displayed<'a, T: Display>(value: impl Fn(usize) -> Result<T, Unfit> + 'a) -> Encode<'a> {
    Box::new(move |row, out| {
        // A `Vec` takes every write.
        write!(out, "{}", value(row)?).ok();
        Ok(())
    })
}
