//! The timestamps that the library would misread: those that Arrow's C++ writer stores with negative
//! nanoseconds, before 1970, and local times after its tables of summer time end.

use arrow::array::timezone::Tz;
use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, Offset, TimeZone};

const NANOS_PER_SECOND: i128 = 1_000_000_000;
/// The library knows the changes of offset up to this year.
const LAST_KNOWN_YEAR: i32 = 2099;
/// ORC counts seconds from the start of 2015, on the writer's clock.
const START_OF_2015: i64 = 1_420_070_400;
/// A day before the end of [`LAST_KNOWN_YEAR`], in those seconds.
const LAST_KNOWN_SECOND: i64 = 4_102_444_800 - 86_400 - START_OF_2015;

pub(super) fn is_past_known_offsets(stored_seconds: i64) -> bool {
    stored_seconds > LAST_KNOWN_SECOND
}

/// Turns stored pairs into nanoseconds since 1970, as the writer's clock showed them.
pub(super) struct Clock {
    zone: Option<Tz>,
    /// ORC's start, in seconds since 1970 in UTC.
    start: i64,
}

impl Clock {
    pub fn new(zone: Option<Tz>) -> Option<Self> {
        let start = DateTime::from_timestamp(START_OF_2015, 0)?.naive_utc();
        let start = match zone {
            Some(zone) => zone.from_local_datetime(&start).earliest()?.timestamp(),
            None => START_OF_2015,
        };
        Some(Self { zone, start })
    }

    /// `None` if it is out of range.
    pub fn nanoseconds(&self, stored_seconds: i64, stored_nanos: i64) -> Option<i128> {
        // The low bits count the zeros that were cut off, less one.
        let zeros = (stored_nanos & 7) as u32;
        let nanos = i128::from(stored_nanos >> 3) * 10i128.pow(zeros + u32::from(zeros > 0));
        let seconds = stored_seconds.checked_add(self.start)?;
        // Java's writer divides milliseconds, which rounds a time before 1970 up.
        let seconds = seconds.checked_sub((seconds < 0 && nanos > 999_999).into())?;
        let offset = match self.zone {
            Some(zone) => {
                let time = in_known_year(DateTime::from_timestamp(seconds, 0)?.naive_utc())?;
                zone.offset_from_utc_datetime(&time).fix().local_minus_utc()
            }
            None => 0,
        };
        Some((i128::from(seconds) + i128::from(offset)) * NANOS_PER_SECOND + nanos)
    }
}

/// `time`, or the same in the last known year with that calendar. A zone's last rule holds for ever.
fn in_known_year(time: NaiveDateTime) -> Option<NaiveDateTime> {
    if time.year() <= LAST_KNOWN_YEAR {
        return Some(time);
    }
    let calendar =
        |year| NaiveDate::from_yo_opt(year, 1).map(|day| (day.weekday(), day.leap_year()));
    let mut known_years = (LAST_KNOWN_YEAR - 27..=LAST_KNOWN_YEAR).rev();
    time.with_year(known_years.find(|year| calendar(*year) == calendar(time.year()))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn summer_time_goes_on_after_the_tables_end() {
        let clock = Clock::new(Some("Europe/Stockholm".parse().unwrap())).unwrap();
        for (time, hours_ahead) in [
            ("2050-07-01T12:00:00", 1),
            ("2150-01-01T12:00:00", 0),
            ("2150-03-29T01:59:59", 0),
            ("2150-03-29T02:00:00", 1),
            ("9999-07-01T12:00:00", 1),
        ] {
            let seconds = time.parse::<NaiveDateTime>().unwrap().and_utc().timestamp();
            let expected = i128::from(seconds + hours_ahead * 3600) * NANOS_PER_SECOND;
            assert_eq!(clock.nanoseconds(seconds - START_OF_2015, 0), Some(expected), "{time}");
        }
    }
}
