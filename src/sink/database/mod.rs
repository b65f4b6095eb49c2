//! Keeps tables of PostgreSQL or SQLite equal to Iceberg tables.
//!
//! `run` decides when which replicas are written together, `write` is one transaction, and
//! `replica` has their columns and rows. A new kind of database is a folder with a `Connection`,
//! and an arm in `pool.rs`.

// Each database uses only a part of what they share.
#![cfg_attr(not(all(feature = "postgres", feature = "sqlite")), allow(dead_code, unused_imports))]

mod connection;
mod pool;
mod position;
#[cfg(feature = "postgres")]
mod postgres;
mod replica;
mod run;
#[cfg(feature = "sqlite")]
mod sqlite;
mod verify;
mod write;

pub use pool::{Database, ReplicaStatus};
pub use run::{DatabaseSync, SyncReport, TableOutcome, TableSync};
pub use verify::Verification;
