//! Connections to PostgreSQL and SQLite, for the SQL catalog and for replicas.

// The catalog needs only a part of it.
#![cfg_attr(not(all(feature = "postgres", feature = "sqlite")), allow(dead_code, unused_imports))]

mod address;
mod failure;
mod postgres;
mod sqlite;

pub(crate) use address::Address;
pub(crate) use failure::DriverError;
pub(crate) use postgres::{PostgresClient, PostgresServer};
pub(crate) use sqlite::{SqliteFile, bound_statement};
