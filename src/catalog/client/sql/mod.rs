//! The SQL catalog of PyIceberg and the JDBC catalog of Iceberg Java, on SQLite or Postgres.
//!
//! It only ever runs `SELECT`.

mod catalog;
mod database;

pub(super) use catalog::SqlCatalog;
