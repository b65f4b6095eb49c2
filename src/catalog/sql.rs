//! The SQL catalog, on SQLite or Postgres.

use std::sync::Arc;

use iceberg::{Catalog, CatalogBuilder};
use iceberg_catalog_sql::{SqlCatalog, SqlCatalogBuilder};

use super::file_io::LakeStorage;
use super::lake::{Connection, Failure, causes};
use crate::storage::Properties;

pub(super) struct Sql(SqlCatalog);

impl Sql {
    pub async fn open(name: &str, uri: &str, properties: &Properties) -> Result<Self, Failure> {
        let uri = sqlx_uri(uri).ok_or_else(|| {
            Failure::Refused("`uri` must start with http, https, sqlite or postgresql".to_owned())
        })?;
        let storage = LakeStorage::new([(String::new(), properties.clone())]);
        let pool_settings = properties.iter().filter(|(key, _)| key.starts_with("pool."));
        let settings = pool_settings.chain([("uri", uri.as_str())]);
        let settings = settings.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
        let builder = SqlCatalogBuilder::default().with_storage_factory(Arc::new(storage));
        builder.load(name, settings).await.map(Sql).map_err(|error| match diagnose(&error) {
            Failure::Unreadable(problem) => Failure::Refused(problem),
            failure => failure,
        })
    }
}

/// Translates SQLAlchemy's URI, which PyIceberg uses, or JDBC's.
fn sqlx_uri(uri: &str) -> Option<String> {
    let (scheme, rest) = uri.trim_start_matches("jdbc:").split_once(':')?;
    match scheme.split('+').next()? {
        // SQLAlchemy's path follows the third slash, so an absolute one makes four.
        "sqlite" => Some(format!("sqlite:{}", rest.strip_prefix("///").unwrap_or(rest))),
        "postgresql" | "postgres" => Some(format!("postgresql:{rest}")),
        _ => None,
    }
}

fn diagnose(error: &iceberg::Error) -> Failure {
    let Some(cause) = causes(error).find_map(|cause| cause.downcast_ref::<sqlx::Error>()) else {
        return Failure::Unreadable(error.to_string());
    };
    let lasting = match cause {
        sqlx::Error::Configuration(_) | sqlx::Error::Tls(_) => true,
        sqlx::Error::Database(error) => error.code().is_some_and(|code| match code.len() {
            // Postgres's classes for a wrong login, database, schema or privilege.
            5 => ["28", "3D", "3F", "42"].iter().any(|class| code.starts_with(class)),
            // SQLite's codes for a file that is forbidden, read-only, missing or no database.
            _ => ["3", "8", "14", "26"].contains(&code.as_ref()),
        }),
        _ => false,
    };
    if lasting {
        Failure::Refused(cause.to_string())
    } else {
        Failure::Transient(cause.to_string())
    }
}

impl Connection for Sql {
    fn catalog(&self) -> &dyn Catalog {
        &self.0
    }

    fn diagnose(&self, error: &iceberg::Error) -> Failure {
        diagnose(error)
    }
}
