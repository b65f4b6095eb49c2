//! The REST catalog: its handshake, loading a table, and listing.

mod client;
mod http;
mod login;

pub(super) use client::RestCatalog;
