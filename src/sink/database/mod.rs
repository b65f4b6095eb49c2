//! Keeps a table of PostgreSQL or SQLite equal to an Iceberg table.
//!
//! The SQL that applies a step is shared. A new kind of database is a file with an `Engine`, and
//! an arm in `address.rs`.

mod address;
#[cfg(feature = "postgres")]
mod binary_copy;
mod engine;
mod layout;
mod migration;
mod position;
#[cfg(feature = "postgres")]
mod postgres;
mod replica;
mod row_hash;
mod rows;
#[cfg(feature = "sqlite")]
mod sqlite;
mod step_writer;
mod table_sync;
mod target;
mod text;
mod verify;

pub use address::{Database, ReplicaStatus};
pub use table_sync::{SyncReport, TableSync};
pub use verify::Verification;
