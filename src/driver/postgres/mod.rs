//! Connects to PostgreSQL with the settings, files and TLS modes of libpq, as `psql` does.

mod client;
mod files;
mod server;
mod settings;
mod tls;

pub(crate) use client::PostgresClient;
pub(crate) use server::PostgresServer;
pub(super) use settings::Parameters;
