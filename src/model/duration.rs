//! Lengths of time as people type them, alike in flags and in SQL.

use std::time::Duration;

/// Reads `500ms`, `1.5 Seconds` or `1h 30m`. A number alone is seconds.
pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    // To `humantime`, a capital `M` is a month, and `1 5s` is fifteen seconds.
    let text =
        text.trim().to_lowercase().replace("milliseconds", "ms").replace("millisecond", "ms");
    let is_number = |word: &str| word.ends_with(|last: char| last.is_ascii_digit());
    let words: Vec<_> = text.split_whitespace().collect();
    if words.windows(2).any(|pair| is_number(pair[0]) && !pair[1].starts_with(char::is_alphabetic))
    {
        return None;
    }
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) if text.starts_with('.') => humantime::parse_duration(&format!("0{text}")).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_spelt_as_in_flags_or_as_in_intervals() {
        let millis = |text| parse_duration(text).map(|duration| duration.as_millis());
        for text in ["500ms", " 500 MS", "0.5", ".5s", "0.5 second", "500 milliseconds"] {
            assert_eq!(millis(text), Some(500), "{text}");
        }
        for text in ["90m", "90M", "90 min", "1.5h", "1h 30m", "1 hour 30 minutes"] {
            assert_eq!(millis(text), Some(5_400_000), "{text}");
        }
        for text in ["", "soon", "-1", "-1s", "nan", "inf", "1 5s", "5 parsecs"] {
            assert_eq!(millis(text), None, "{text}");
        }
    }
}
