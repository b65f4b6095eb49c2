//! The text of floats and times, without the cost of `fmt`, which Rust and Arrow would write alike.

use std::fmt::Debug;
use std::io::Write;

use arrow::datatypes::TimeUnit;
use chrono::{Datelike, NaiveDate};
use serde::Serialize;

const SECONDS_PER_DAY: i64 = 86_400;
const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// Writes a finite float as `{:?}` does: the fewest digits that read back as the same value.
pub(super) fn write_float<T: Into<f64> + Copy + Debug + Serialize>(value: T, out: &mut Vec<u8>) {
    let (start, number) = (out.len(), value.into());
    // serde_json is faster, but has other rules for exponents and for ties.
    let has_no_exponent = number == 0.0 || (1e-4..1e12).contains(&number.abs());
    if has_no_exponent
        && serde_json::to_writer(&mut *out, &value).is_ok()
        && !is_tie(number, &out[start..])
    {
        return;
    }
    out.truncate(start);
    // A `Vec` takes every write.
    write!(out, "{value:?}").ok();
}

/// Whether `text` lacks just one decimal of the exact `number`. That decimal is always a 5.
fn is_tie(number: f64, text: &[u8]) -> bool {
    let bits = number.abs().to_bits();
    let lowest_bit = (bits | 1 << 52).trailing_zeros() as u64;
    let exact_decimals = 1075_u64.saturating_sub((bits >> 52) + lowest_bit) as usize;
    text.len().checked_sub(exact_decimals).and_then(|at| text.get(at)) == Some(&b'.')
}

/// Writes ISO 8601 for the years 0 to 9999, and keeps the last day's text for the next value.
#[derive(Default)]
pub(super) struct Calendar {
    day: Option<i64>,
    text: [u8; 10],
}

impl Calendar {
    /// The date so many days after 1970-01-01.
    pub fn date(&mut self, day: i64) -> Option<&[u8; 10]> {
        const EPOCH_FROM_YEAR_1: i32 = 719_163;
        if self.day != Some(day) {
            let from_year_1 = i32::try_from(day).ok()?.checked_add(EPOCH_FROM_YEAR_1)?;
            let date = NaiveDate::from_num_days_from_ce_opt(from_year_1)?;
            let year = u32::try_from(date.year()).ok().filter(|year| *year <= 9999)?;
            self.text = *b"0000-00-00";
            fill(&mut self.text[..4], year);
            fill(&mut self.text[5..7], date.month());
            fill(&mut self.text[8..], date.day());
            self.day = Some(day);
        }
        Some(&self.text)
    }

    /// Writes a timestamp with 0, 3, 6 or 9 decimals, or else nothing, and says which.
    pub fn write_timestamp(&mut self, value: i64, unit: TimeUnit, out: &mut Vec<u8>) -> bool {
        // A constant divisor in each arm is much faster than one that varies.
        let split = |per_second: i64| {
            let nanos = value.rem_euclid(per_second) * (NANOS_PER_SECOND / per_second);
            (value.div_euclid(per_second), nanos as u32)
        };
        let (seconds, nanos) = match unit {
            TimeUnit::Second => split(1),
            TimeUnit::Millisecond => split(1_000),
            TimeUnit::Microsecond => split(1_000_000),
            TimeUnit::Nanosecond => split(NANOS_PER_SECOND),
        };
        let Some(date) = self.date(seconds.div_euclid(SECONDS_PER_DAY)) else { return false };
        let second = seconds.rem_euclid(SECONDS_PER_DAY) as u32;
        let mut text = *b"0000-00-00T00:00:00.000000000";
        text[..10].copy_from_slice(date);
        fill(&mut text[11..13], second / 3600);
        fill(&mut text[14..16], second / 60 % 60);
        fill(&mut text[17..19], second % 60);
        fill(&mut text[20..], nanos);
        let length = match nanos {
            0 => 19,
            _ if nanos.is_multiple_of(1_000_000) => 23,
            _ if nanos.is_multiple_of(1_000) => 26,
            _ => 29,
        };
        out.extend_from_slice(&text[..length]);
        true
    }
}

#[inline]
fn fill(digits: &mut [u8], mut number: u32) {
    for digit in digits.iter_mut().rev() {
        *digit = b'0' + (number % 10) as u8;
        number /= 10;
    }
}

/// Whether any byte is special. It has no early exit, so that it compiles to vector instructions.
pub(super) fn any_byte(bytes: &[u8], is_special: impl Fn(u8) -> bool) -> bool {
    bytes.iter().fold(false, |found, byte| found | is_special(*byte))
}

/// The bytes of all values of a string array with these `offsets` into `data`.
pub(super) fn all_text<'a>(offsets: &[i32], data: &'a [u8]) -> &'a [u8] {
    match offsets {
        [first, .., last] => &data[*first as usize..*last as usize],
        _ => &[],
    }
}
