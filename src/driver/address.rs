//! Reads a database's URI as libpq, SQLAlchemy, which PyIceberg uses, or JDBC does.

use std::borrow::Cow;
use std::time::Duration;

use itertools::Itertools;
use percent_encoding::percent_decode_str;
use url::form_urlencoded;

use super::postgres::{Parameters, PostgresServer};
use super::sqlite::SqliteFile;
use crate::storage::Properties;

const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) enum Address {
    Sqlite(SqliteFile),
    Postgres(PostgresServer),
}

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
            "sqlite" => Ok(Address::Sqlite(sqlite(rest, jdbc.is_some(), parameters)?)),
            "postgresql" | "postgres" => Ok(Address::Postgres(postgres(rest, parameters)?)),
            _ => Err("it must start with http, https, sqlite or postgresql".to_owned()),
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

fn sqlite(rest: &str, is_jdbc: bool, mut parameters: Parameters) -> Result<SqliteFile, String> {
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
    let mut file = SqliteFile {
        path: path.as_ref().into(),
        is_immutable: is_true(parameters.get("immutable")),
        busy_timeout: BUSY_TIMEOUT,
    };
    for (name, unit) in [("timeout", 1.0), ("busy_timeout", 0.001)] {
        if let Some(value) = parameters.get(name) {
            let seconds = value.parse::<f64>().map(|number| number * unit).ok();
            let timeout = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            let timeout = timeout.ok_or(format!("`{name}` must be a number"))?;
            // SQLite takes no more milliseconds.
            file.busy_timeout = timeout.min(Duration::from_millis(i32::MAX as u64));
        }
    }
    Ok(file)
}

fn postgres(rest: &str, mut parameters: Parameters) -> Result<PostgresServer, String> {
    let mut in_uri = Parameters::new();
    let database = match rest.strip_prefix("//") {
        Some(rest) => {
            let rest = take_query(take_login(rest, &mut in_uri), &mut parameters);
            let (server, database) = rest.split_once('/').unwrap_or((rest, ""));
            take_servers(server, &mut in_uri)?;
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
    if let Some(name) = parameters.remove("ApplicationName") {
        parameters.insert("application_name".to_owned(), name);
    }
    let schemas = parameters.remove("currentSchema");
    let server = PostgresServer::new(parameters)?;
    Ok(match schemas {
        Some(schemas) => server.with_search_path(&schemas),
        None => server,
    })
}

/// `rest` without its `user:password@`, in which SQLAlchemy needs no `/`, `?` or `#` escaped.
fn take_login<'a>(rest: &'a str, parameters: &mut Parameters) -> &'a str {
    let authority = rest.split(['/', '?']).next().unwrap_or(rest);
    let is_server = take_servers(authority, &mut Parameters::new()).is_ok();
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

/// Reads `HOST[:PORT]`, or several with commas between them.
fn take_servers(servers: &str, parameters: &mut Parameters) -> Result<(), String> {
    let (hosts, ports): (Vec<_>, Vec<_>) = servers
        .split(',')
        .map(|server| {
            let with_port = server.rsplit_once(':').filter(|_| !server.ends_with(']'));
            with_port.unwrap_or((server, ""))
        })
        .unzip();
    if ports.iter().any(|port| !port.is_empty() && port.parse::<u16>().is_err()) {
        return Err("a server must be HOST or HOST:PORT".to_owned());
    }
    let mut hosts = hosts.into_iter().map(|host| decoded(host.trim_matches(['[', ']'])));
    parameters.insert("host".to_owned(), hosts.join(","));
    parameters.insert("port".to_owned(), ports.join(","));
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
            let Address::Sqlite(file) = parse(uri) else { panic!("{uri}") };
            assert_eq!(file.path, std::path::Path::new(path), "{uri}");
        }
    }

    #[test]
    fn tls_is_never_weaker_than_it_was_asked_to_be() {
        for query in [
            "sslmode=verify_full",
            "ssl_mode=verify-full",
            "sslMode=verify-full",
            "sslmode=require&sslrootcert=system",
        ] {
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
        assert_eq!(to.setting("options"), Some("-c search_path=ice"));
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
            let found = ["host", "port", "dbname", "user"].map(|key| to.setting(key).unwrap());
            assert_eq!(
                (found, to.setting("options")),
                (["db", "6000", "lake", user], options),
                "{uri}"
            );
        }
    }

    #[test]
    fn a_postgres_uri_may_name_several_servers() {
        let Address::Postgres(to) = parse("postgresql://me@one:6000,[::1]/lake") else { panic!() };
        assert_eq!((to.setting("host"), to.setting("port")), (Some("one,::1"), Some("6000,")));
    }
}
