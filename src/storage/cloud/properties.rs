//! Configuration that knows which of its values are secret.

// Which of these methods have a caller depends on the cargo features.
#![cfg_attr(not(feature = "lakes"), allow(dead_code))]

use std::collections::BTreeMap;
use std::fmt;

use chrono::{DateTime, Utc};
use itertools::Itertools;
use url::Url;
use url::form_urlencoded::byte_serialize;

/// Why a store's settings are unusable.
pub(super) type BuildError = Box<dyn std::error::Error>;

/// Settings that make sense only together, by how their keys begin.
struct Set {
    /// Whoever gives one of these gives the whole set.
    leading: &'static [&'static str],
    others: &'static [&'static str],
}

const SETS: [Set; 4] = [
    Set { leading: &["s3.region", "client.region"], others: &[] },
    Set {
        leading: &["s3.access-key-id", "client.access-key-id"],
        others: &[
            "s3.secret-access-key",
            "client.secret-access-key",
            "s3.session-token",
            "client.session-token",
            "s3.anonymous",
            "s3.role-arn",
            "client.role-arn",
        ],
    },
    Set { leading: &["gcs.oauth2.token"], others: &["gcs.no-auth"] },
    Set {
        leading: &[
            "adls.sas-token",
            "adls.token",
            "adls.account-key",
            "adls.auth.shared-key.account.key",
            "adls.client-secret",
        ],
        others: &["adls.anon"],
    },
];

/// Properties of a catalog or store. `Debug` shows the keys alone.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Properties(BTreeMap<String, String>);

impl Properties {
    /// The value of `key`. An empty value counts as unset.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn first_of(&self, keys: &[&str]) -> Option<&str> {
        keys.iter().find_map(|key| self.get(key))
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        self.get(key).map(is_true)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// These properties, overridden by `others`.
    pub fn with<'a>(&'a self, others: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        self.iter().chain(others).collect()
    }

    /// These properties, overridden by `others` a set at a time, so that one party's session
    /// token never joins another's keys, and `client.region` replaces `s3.region`.
    pub fn with_sets_of(&self, others: &Properties) -> Self {
        let is_in = |key: &str, starts: &[&str]| starts.iter().any(|start| key.starts_with(start));
        let given = || others.iter().filter(|(_, value)| !value.is_empty());
        let replaced =
            SETS.iter().filter(|set| given().any(|(key, _)| is_in(key, set.leading))).collect_vec();
        let is_kept = |(key, _): &(&str, &str)| {
            !replaced.iter().any(|set| is_in(key, set.leading) || is_in(key, set.others))
        };
        self.iter().filter(is_kept).chain(others.iter()).collect()
    }

    /// When the first of the credentials end, if the catalog that vended them said so.
    pub fn expiry(&self) -> Option<DateTime<Utc>> {
        let expiries = self.iter().filter(|(key, _)| key.contains("token-expires-at"));
        DateTime::from_timestamp_millis(expiries.filter_map(|(_, ms)| ms.parse().ok()).min()?)
    }

    /// `None` if they do not say.
    pub fn asks_for_remote_signing(&self) -> Option<bool> {
        self.flag("s3.remote-signing-enabled").or(self.get("s3.signer").map(|_| true))
    }

    pub fn has_secrets(&self) -> bool {
        self.iter().any(|(key, value)| !secrets(key, value).is_empty())
    }

    /// `text` without any of the secrets in these properties.
    pub fn redact(&self, text: &str) -> String {
        // Replacing anything shorter would garble the text, and show where the secret matches it.
        const SHORTEST: usize = 4;
        self.iter()
            .flat_map(|(key, value)| secrets(key, value))
            .filter(|secret| secret.len() >= SHORTEST)
            .sorted_by_key(|secret| std::cmp::Reverse(secret.len()))
            .fold(text.to_owned(), |text, secret| text.replace(&secret, "***"))
    }
}

pub(super) fn is_true(value: &str) -> bool {
    ["true", "t", "yes", "y", "on", "1"].iter().any(|truth| truth.eq_ignore_ascii_case(value))
}

/// The secret parts of one property.
fn secrets(key: &str, value: &str) -> Vec<String> {
    const MARKS: [&str; 8] =
        ["token", "secret", "password", "credential", "key", "connection", "authoriz", "cookie"];
    let key = key.to_lowercase();
    let is_marked = !key.ends_with("url") && MARKS.iter().any(|mark| key.contains(mark));
    if is_marked
        || key == "sig"
        || key.ends_with("assertion")
        || key.ends_with("signature")
        || key.starts_with("header.")
    {
        // A server may echo just the secret of `id:secret` or `Bearer secret`, or its form encoding.
        let last_part = value.rsplit([':', ' ']).next();
        let after_id = value.split_once(':').map(|(_, secret)| secret);
        let parts = [Some(value), after_id, last_part].into_iter().flatten();
        return parts
            .flat_map(|part| [part.to_owned(), byte_serialize(part.as_bytes()).collect()])
            .collect();
    }
    let Ok(url) = Url::parse(value.trim_start_matches("jdbc:")) else { return Vec::new() };
    let in_query = url.query_pairs().flat_map(|(key, value)| secrets(&key, &value));
    in_query.chain(url.password().map(str::to_owned)).collect()
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Properties {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Properties(pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

impl fmt::Debug for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
