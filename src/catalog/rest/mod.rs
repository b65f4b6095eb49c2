//! The REST catalog: its handshake, loading a table, listing, and access to the table's files.

mod client;
mod login;
mod responses;
mod session;
mod signer;
mod vending;

pub(super) use client::RestCatalog;
