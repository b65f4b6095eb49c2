//! The command line, the stream API and real servers.

#![cfg(all(feature = "cli", unix))]

mod catalogs;
pub mod command;
mod costs;
mod encoding;
mod faults;
mod following;
mod formats;
pub mod mock;
mod reading;
mod replica;
mod schema_changes;
mod secrets;
mod servers;
mod sinks;
mod stream;
