//! Delivers a feed to a destination that owns its cursor.
//!
//! A new destination implements [`Sink`]. A new database for `sync` is a `Connection` in `database`.

mod command;
mod cursor_store;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod database;
mod delivery;
mod destination;
mod stdout;

pub use command::CommandSink;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use database::{
    Database, DatabaseSync, ReplicaStatus, SyncReport, TableOutcome, TableSync, Verification,
};
pub use delivery::{CommitReport, Delivery, Ending};
pub use destination::{Sink, SinkCursor};
pub use stdout::{StdoutSink, unbuffered_stdout};
