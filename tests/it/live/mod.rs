//! The command line, the stream API and real servers.

#![cfg(all(feature = "cli", unix))]

mod catalogs;
mod command;
mod faults;
mod following;
mod formats;
mod mock;
mod reading;
mod replica;
mod secrets;
mod servers;
mod stream;
