//! The SQL catalog of PyIceberg and the JDBC catalog of Iceberg Java, on SQLite or Postgres.
//!
//! It only ever runs `SELECT`.

mod catalog;
mod database;
mod failure;
mod uri;

pub(super) use catalog::SqlCatalog;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) use {failure::DatabaseKind, failure::is_lasting, uri::Address};
