//! libpq's settings: those of the URI, then those of its service, and then the variables.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::files::service;

pub(crate) type Parameters = BTreeMap<String, String>;

/// Each setting that counts, with its variable if it has one.
const UNDERSTOOD: [(&str, &str); 25] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("service", "PGSERVICE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("keepalives", ""),
    ("keepalives_idle", ""),
    ("keepalives_interval", ""),
    ("keepalives_count", ""),
    ("tcp_user_timeout", ""),
];
const IGNORED_SAFEGUARDS: [&str; 5] =
    ["gssencmode", "require_auth", "requirepeer", "sslcrldir", "ssl_min_protocol_version"];

/// No error of its quotes a value.
#[derive(Clone)]
pub(super) struct Settings(pub Parameters);

impl Settings {
    pub fn complete(mut given: Parameters) -> Result<Self, String> {
        let variable = |name: &str| std::env::var(name).ok();
        if let Some(name) = given.get("service").cloned().or_else(|| variable("PGSERVICE")) {
            for (key, value) in service(&name)? {
                given.entry(key).or_insert(value);
            }
        }
        let plain = |key: &str| key.to_lowercase().replace(['_', '-'], "");
        for (key, value) in &given {
            let meant = UNDERSTOOD.iter().find(|(known, _)| plain(known) == plain(key));
            // JDBC has a `connectTimeout` of its own.
            if let Some((meant, _)) =
                meant.filter(|(meant, _)| meant != key && !meant.contains('_'))
            {
                return Err(format!("there is no option `{key}`; did you mean `{meant}`?"));
            }
            if IGNORED_SAFEGUARDS.contains(&key.as_str()) && value != "disable" {
                tracing::warn!("the PostgreSQL option `{key}` is not supported, and has no effect");
            }
        }
        for (key, name) in UNDERSTOOD.into_iter().filter(|(_, name)| !name.is_empty()) {
            if let Some(value) = variable(name) {
                given.entry(key.to_owned()).or_insert(value);
            }
        }
        Ok(Settings(given))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn number<T: FromStr>(&self, key: &str) -> Result<Option<T>, String> {
        let number = self.get(key).map(|text| text.trim().parse());
        number.transpose().map_err(|_| format!("`{key}` must be a number"))
    }

    /// The value that the setting's word stands for.
    pub fn choice<T: Copy>(&self, key: &str, words: &[(&str, T)]) -> Result<Option<T>, String> {
        let Some(given) = self.get(key) else { return Ok(None) };
        let found = words.iter().find(|(word, _)| word.eq_ignore_ascii_case(given));
        found.map(|(_, value)| Some(*value)).ok_or_else(|| {
            let words: Vec<_> = words.iter().map(|(word, _)| *word).collect();
            let variable = UNDERSTOOD.iter().find(|(known, _)| *known == key).map_or("", |it| it.1);
            format!("`{key}` or {variable} must be one of {}", words.join(", "))
        })
    }
}
