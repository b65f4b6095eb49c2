//! Reads a database's URI as SQLAlchemy, which PyIceberg uses, or JDBC does.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx::sqlite::SqliteConnectOptions;
use url::form_urlencoded;

use crate::storage::Properties;

pub(crate) enum Address {
    Sqlite(Box<SqliteConnectOptions>),
    Postgres(Box<PgConnectOptions>),
}

type Parameters = BTreeMap<String, String>;

impl Address {
    /// `properties` may add JDBC's parameters, as `jdbc.user` and the like. An error quotes no secret.
    pub fn parse(uri: &str, properties: &Properties) -> Result<Self, String> {
        let jdbc = uri.strip_prefix("jdbc:");
        let (scheme, rest) = jdbc.unwrap_or(uri).split_once(':').unwrap_or_default();
        let given =
            properties.iter().filter_map(|(key, value)| Some((key.strip_prefix("jdbc.")?, value)));
        // A configuration's keys come in lower case.
        let spelled = |key: &str| {
            let mut known = ["currentSchema", "ApplicationName"].into_iter();
            known.find(|name| name.eq_ignore_ascii_case(key)).unwrap_or(key).to_owned()
        };
        let parameters = given.map(|(key, value)| (spelled(key), value.to_owned())).collect();
        match scheme.split_once('+').map_or(scheme, |(dialect, _driver)| dialect) {
            "sqlite" => Ok(Address::Sqlite(sqlite(rest, jdbc.is_some(), parameters)?.into())),
            "postgresql" | "postgres" => Ok(Address::Postgres(postgres(rest, parameters)?.into())),
            _ => Err("`uri` must start with http, https, sqlite or postgresql".to_owned()),
        }
    }
}

/// `rest` without its query, which goes into `parameters`.
fn take_query<'a>(rest: &'a str, parameters: &mut Parameters) -> &'a str {
    let (before, query) = rest.split_once('?').unwrap_or((rest, ""));
    parameters.extend(form_urlencoded::parse(query.as_bytes()).into_owned());
    before
}

fn decoded(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

fn is_true(value: Option<&String>) -> bool {
    value.is_some_and(|value| ["", "true", "1"].contains(&value.to_lowercase().as_str()))
}

/// Read-only whatever the URI says, so the options for writers do not matter.
fn sqlite(
    rest: &str,
    is_jdbc: bool,
    mut parameters: Parameters,
) -> Result<SqliteConnectOptions, String> {
    let path = take_query(rest, &mut parameters);
    // SQLAlchemy's path follows the third slash, so an absolute one makes four. JDBC's is literal.
    let path = if is_jdbc {
        Cow::Borrowed(path)
    } else {
        decoded(path.strip_prefix("///").or(path.strip_prefix("//")).unwrap_or(path))
    };
    let path = match path.strip_prefix("file:") {
        Some(file) => decoded(file.strip_prefix("//localhost").unwrap_or(file)),
        None => Cow::Borrowed(path.as_ref()),
    };
    let mut options = SqliteConnectOptions::new()
        .filename(path.as_ref())
        .read_only(true)
        .immutable(is_true(parameters.get("immutable")));
    for (name, unit) in [("timeout", 1.0), ("busy_timeout", 0.001)] {
        if let Some(value) = parameters.get(name) {
            let seconds = value.parse::<f64>().map(|number| number * unit).ok();
            let timeout = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            let timeout = timeout.ok_or(format!("`{name}` in `uri` must be a number"))?;
            // sqlx panics on more milliseconds than SQLite takes.
            options = options.busy_timeout(timeout.min(Duration::from_millis(i32::MAX as u64)));
        }
    }
    Ok(options)
}

fn postgres(rest: &str, mut parameters: Parameters) -> Result<PgConnectOptions, String> {
    /// sqlx would log any other with its value.
    const UNDERSTOOD: [&str; 12] = [
        "host",
        "hostaddr",
        "port",
        "dbname",
        "user",
        "password",
        "options",
        "application_name",
        "sslmode",
        "sslrootcert",
        "sslcert",
        "sslkey",
    ];
    const IGNORED_SAFEGUARDS: [&str; 5] =
        ["channel_binding", "gssencmode", "require_auth", "sslcrl", "target_session_attrs"];
    let mut in_uri = Parameters::new();
    let database = match rest.strip_prefix("//") {
        Some(rest) => {
            let rest = take_query(take_login(rest, &mut in_uri), &mut parameters);
            let (server, database) = rest.split_once('/').unwrap_or((rest, ""));
            take_server(server, &mut in_uri)?;
            database
        }
        // JDBC's `postgresql:database`.
        None => take_query(rest, &mut parameters),
    };
    in_uri.insert("dbname".to_owned(), decoded(database).into_owned());
    in_uri.retain(|_, value| !value.is_empty());
    in_uri.append(&mut parameters);
    let mut parameters = in_uri;

    if is_true(parameters.get("ssl")) {
        parameters.entry("sslmode".to_owned()).or_insert_with(|| "verify-full".to_owned());
    }
    settle_tls(&mut parameters)?;
    for key in parameters.keys().filter(|key| !UNDERSTOOD.contains(&key.as_str())) {
        let plain = key.to_lowercase().replace(['_', '-'], "");
        if UNDERSTOOD.contains(&plain.as_str()) {
            return Err(format!("`uri` has no option `{key}`; did you mean `{plain}`?"));
        }
        if IGNORED_SAFEGUARDS.contains(&key.as_str()) {
            tracing::warn!("the PostgreSQL option `{key}` is not supported, and has no effect");
        }
    }
    if let Some(name) = parameters.remove("ApplicationName") {
        parameters.insert("application_name".to_owned(), name);
    }
    let understood = parameters.iter().filter(|(key, _)| UNDERSTOOD.contains(&key.as_str()));
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(understood).finish();
    let options: PgConnectOptions = format!("postgresql:///?{query}")
        .parse()
        .map_err(|error| format!("`uri` is unusable: {error}"))?;
    Ok(match parameters.get("currentSchema") {
        // Postgres splits its start-up options at spaces.
        Some(schemas) => {
            options.options([("search_path", schemas.replace('\\', "\\\\").replace(' ', "\\ "))])
        }
        None => options,
    })
}

/// Makes `sslmode` mean what it does to libpq. sqlx would pass over a mistyped variable, and not
/// check the server under `require` although it has a root certificate.
fn settle_tls(parameters: &mut Parameters) -> Result<(), String> {
    let setting = |key: &str| {
        let variable = std::env::var(format!("PG{}", key.to_uppercase())).ok();
        parameters.get(key).cloned().or(variable).filter(|value| !value.is_empty())
    };
    let Some(mut mode) = setting("sslmode") else { return Ok(()) };
    if mode.parse::<PgSslMode>().is_err() {
        return Err("`sslmode` or PGSSLMODE must be disable, allow, prefer, require, verify-ca or verify-full".to_owned());
    }
    if mode.eq_ignore_ascii_case("require") && setting("sslrootcert").is_some() {
        mode = "verify-ca".to_owned();
    }
    parameters.insert("sslmode".to_owned(), mode);
    Ok(())
}

/// `rest` without its `user:password@`, in which SQLAlchemy needs no `/`, `?` or `#` escaped.
fn take_login<'a>(rest: &'a str, parameters: &mut Parameters) -> &'a str {
    let authority = rest.split(['/', '?']).next().unwrap_or(rest);
    let is_server = take_server(authority, &mut Parameters::new()).is_ok();
    // In `me:12/3@db` the start of a password looks like a port, but in `db:12/?user=a@b` it is one.
    let ends_login = |at: &usize| {
        let is_in_query = rest[..*at].split_once('?').is_some_and(|(_, query)| query.contains('='));
        !is_server || (authority.contains(':') && !is_in_query)
    };
    let Some(at) = authority.rfind('@').or(rest.find('@').filter(ends_login)) else {
        return rest;
    };
    let (user, password) = rest[..at].split_once(':').unwrap_or((&rest[..at], ""));
    parameters.insert("user".to_owned(), decoded(user).into_owned());
    parameters.insert("password".to_owned(), decoded(password).into_owned());
    &rest[at + 1..]
}

fn take_server(server: &str, parameters: &mut Parameters) -> Result<(), String> {
    let with_port = server.rsplit_once(':').filter(|_| !server.ends_with(']'));
    let (host, port) = with_port.unwrap_or((server, ""));
    if host.contains(',') || (!port.is_empty() && port.parse::<u16>().is_err()) {
        return Err("`uri` must name one server, as HOST or HOST:PORT".to_owned());
    }
    parameters.insert("host".to_owned(), decoded(host.trim_matches(['[', ']'])).into_owned());
    parameters.insert("port".to_owned(), port.to_owned());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(uri: &str) -> Address {
        Address::parse(
            uri,
            &[("jdbc.user", "configured")]
                .into_iter()
                .filter(|_| uri.starts_with("jdbc"))
                .collect(),
        )
        .unwrap()
    }

    #[test]
    fn a_sqlite_path_means_what_it_means_to_its_driver() {
        for (uri, path) in [
            ("sqlite:///a.db?timeout=30&check_same_thread=false", "a.db"),
            ("sqlite+pysqlite:////tmp/a%20b.db", "/tmp/a b.db"),
            ("sqlite:///file:/tmp/a.db?mode=ro&uri=true", "/tmp/a.db"),
            ("jdbc:sqlite:a.db", "a.db"),
            ("jdbc:sqlite:///tmp/a.db?busy_timeout=100", "/tmp/a.db"),
            ("jdbc:sqlite:file:/tmp/a.db", "/tmp/a.db"),
        ] {
            let Address::Sqlite(options) = parse(uri) else { panic!("{uri}") };
            assert_eq!(options.get_filename(), std::path::Path::new(path), "{uri}");
        }
    }

    #[test]
    fn tls_is_never_weaker_than_it_was_asked_to_be() {
        let Address::Postgres(to) =
            parse("postgresql://db/lake?sslmode=require&sslrootcert=ca.pem")
        else {
            panic!("not PostgreSQL")
        };
        assert!(matches!(to.get_ssl_mode(), PgSslMode::VerifyCa));
        for query in ["sslmode=verify_full", "ssl_mode=verify-full", "sslMode=verify-full"] {
            let refused =
                Address::parse(&format!("postgresql://db/lake?{query}"), &Properties::default());
            assert!(refused.is_err_and(|problem| problem.contains("`sslmode`")), "{query}");
        }
    }

    #[test]
    fn jdbc_properties_match_in_any_letter_case() {
        let properties = [("jdbc.currentschema", "ice")].into_iter().collect();
        let address = Address::parse("jdbc:postgresql://db/lake", &properties).unwrap();
        let Address::Postgres(to) = address else { panic!("not PostgreSQL") };
        assert_eq!(to.get_options(), Some("-c search_path=ice"));
    }

    #[test]
    fn a_postgres_uri_means_what_it_means_to_its_driver() {
        for (uri, user, options) in [
            ("postgresql+psycopg2://me:a/b#c?@db:6000/lake", "me", None),
            ("postgresql://me:12/secret@db:6000/lake", "me", None),
            ("postgresql://me:?secret@db:6000/lake", "me", None),
            ("postgresql://me@/lake?host=db&port=6000&options=-cx%3Dy", "me", Some("-cx=y")),
            ("jdbc:postgresql://db:6000/lake?user=me&password=a@b&tcpKeepAlive=true", "me", None),
            (
                "jdbc:postgresql://db:6000/lake?currentSchema=a,+b",
                "configured",
                Some("-c search_path=a,\\ b"),
            ),
        ] {
            let Address::Postgres(to) = parse(uri) else { panic!("{uri}") };
            let found = (to.get_host(), to.get_port(), to.get_database(), to.get_username());
            assert_eq!(
                (found, to.get_options()),
                (("db", 6000, Some("lake"), user), options),
                "{uri}"
            );
        }
    }
}
