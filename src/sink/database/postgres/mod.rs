//! PostgreSQL. Whatever a transaction sets or makes for itself ends with it, as a pooler requires.

mod binary_copy;
mod connection;
mod failure;
mod freeze;
mod inspect;
mod migrate;
mod session;
mod types;

pub(super) use connection::Postgres;
