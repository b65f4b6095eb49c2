//! Times as people say them: `2 hours ago` and `yesterday`.

use chrono::{DateTime, Months, NaiveTime, TimeDelta, Utc};
use itertools::Itertools;

/// The time that `text` means at `now`. A day starts at midnight in UTC.
pub(super) fn relative_time(text: &str, now: DateTime<Utc>) -> Option<DateTime<Utc>> {
    let midnight = now.date_naive().and_time(NaiveTime::MIN).and_utc();
    let text = text.to_lowercase();
    let (count, unit): (u32, _) = match text.split_whitespace().collect_vec()[..] {
        ["today"] => return Some(midnight),
        ["yesterday"] => return midnight.checked_sub_signed(TimeDelta::days(1)),
        ["a" | "an", unit, "ago"] => (1, unit),
        [count, unit, "ago"] => (count.parse().ok()?, unit),
        _ => return None,
    };
    let seconds: i64 = match unit.strip_suffix('s').unwrap_or(unit) {
        "second" | "sec" => 1,
        "minute" | "min" => 60,
        "hour" => 3600,
        "day" => 86_400,
        "week" => 7 * 86_400,
        "month" => return now.checked_sub_months(Months::new(count)),
        "year" => return now.checked_sub_months(Months::new(count.checked_mul(12)?)),
        _ => return None,
    };
    now.checked_sub_signed(TimeDelta::try_seconds(seconds * i64::from(count))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_count_back_from_now() {
        let time = |text: &str| text.parse::<DateTime<Utc>>().ok();
        let now = time("2024-03-31T01:30:00Z").unwrap();
        for (text, expected) in [
            ("2 Hours ago", "2024-03-30T23:30:00Z"),
            ("a week ago", "2024-03-24T01:30:00Z"),
            ("1 month ago", "2024-02-29T01:30:00Z"),
            ("yesterday", "2024-03-30T00:00:00Z"),
            ("today", "2024-03-31T00:00:00Z"),
            ("-1 day ago", ""),
            ("4000000000 weeks ago", ""),
            ("2 hours", ""),
        ] {
            assert_eq!(relative_time(text, now), time(expected), "{text}");
        }
    }
}
