//! SQLite. A file has one writer at a time, so rows are staged before the write lock is taken.

mod compare;
mod connection;
mod inspect;
mod migrate;
mod session;
mod types;

pub(super) use connection::Sqlite;
