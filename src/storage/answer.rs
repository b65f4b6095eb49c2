//! What a server said when it failed a request: its status, its reason, and when to come back.

// Which of these have a caller depends on the cargo features.
#![cfg_attr(not(feature = "lakes"), allow(dead_code))]

use std::error::Error as StdError;
use std::io;
use std::time::Duration;

use chrono::{DateTime, Utc};
use http::HeaderMap;
use http::header::{DATE, RETRY_AFTER};
use itertools::Itertools;
use serde_json::Value as Json;

/// A store's answer to a request that failed.
pub(super) struct StoreAnswer {
    pub status: u16,
    /// `Code: message`. It is empty if there was no body, as in S3's answer to a HEAD.
    pub reason: String,
}

impl StoreAnswer {
    /// `object_store` keeps the type private, so this reads the one cause that is just the answer.
    pub fn of(error: &(dyn StdError + 'static)) -> Option<Self> {
        causes(error).find_map(|cause| {
            let text = cause.to_string();
            let answer = text.strip_prefix("Server returned non-2xx status code: ")?;
            let (status, body) = answer.split_once(": ")?;
            // Our own stores have cut the body down already, and an engine's have not.
            let is_whole = body.trim_start_matches('\u{feff}').trim_start().starts_with(['<', '{']);
            let reason = if is_whole { reason_in(body) } else { first_line(body).to_owned() };
            Some(StoreAnswer { status: status.get(..3)?.parse().ok()?, reason })
        })
    }

    pub fn code(&self) -> &str {
        self.reason.split(':').next().unwrap_or_default()
    }

    /// Whether other credentials may do. S3 answers an expired token with status 400.
    pub fn may_refuse_credentials(&self) -> bool {
        matches!(self.status, 400 | 401 | 403)
    }
}

/// The code and message of an error in XML or JSON. The rest may echo the request's credentials.
pub(super) fn reason_in(body: &str) -> String {
    if let Ok(json) = serde_json::from_str::<Json>(body) {
        let error = &json["error"];
        let parts = [error, &json["error_description"], &error["status"], &error["message"]];
        return parts.into_iter().filter_map(Json::as_str).map(first_line).join(": ");
    }
    let element = |name| {
        let (_, rest) = body.split_once(&format!("<{name}>"))?;
        rest.split('<').next().map(first_line)
    };
    // Only Google has the last, and names the missing permission there.
    ["Code", "Message", "Details"].into_iter().filter_map(element).join(": ")
}

pub(super) fn first_line(text: &str) -> &str {
    text.lines().next().unwrap_or_default()
}

/// The wait that `Retry-After` asks for, in seconds or as a date by the server's own clock.
pub(crate) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let date = |name| Some(DateTime::parse_from_rfc2822(header(name)?).ok()?.to_utc());
    match header(RETRY_AFTER)?.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => (date(RETRY_AFTER)? - date(DATE).unwrap_or_else(Utc::now)).to_std().ok(),
    }
}

/// `error` and its causes, with those that an [`io::Error`] wraps and its `source` skips.
pub(crate) fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |error| match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => (*error).source(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_by_the_servers_clock() {
        let wait = |value: &str| {
            let date = "Mon, 01 Jan 2024 00:00:00 GMT".parse().unwrap();
            let headers = [(RETRY_AFTER, value.parse().unwrap()), (DATE, date)];
            retry_after(&headers.into_iter().collect()).map(|wait| wait.as_secs())
        };
        assert_eq!(wait("3"), Some(3));
        assert_eq!(wait("Mon, 01 Jan 2024 00:01:30 GMT"), Some(90));
        for unusable in ["Sun, 31 Dec 2023 23:59:59 GMT", "-1", "soon", "inf", ""] {
            assert_eq!(wait(unusable), None, "{unusable}");
        }
    }
}
