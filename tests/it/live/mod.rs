//! The command line, the stream API and real servers.

#![cfg(all(feature = "cli", unix))]

mod auditing;
mod catalog_answers;
mod catalogs;
pub mod command;
mod costs;
mod credentials;
mod encoding;
mod faults;
mod following;
mod formats;
mod hidden_history;
mod metastores;
pub mod mock;
mod reading;
mod replica;
mod schema_changes;
mod secrets;
mod servers;
mod shell;
mod sign_in;
mod sinks;
mod store_answers;
mod stream;
