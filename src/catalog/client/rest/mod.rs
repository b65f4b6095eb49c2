//! The REST catalog: its handshake, loading a table, listing, and access to the table's files.

mod client;
mod lazy_vendor;
mod login;
mod responses;
mod session;
mod signer;
mod vending;

pub(super) use client::RestCatalog;
pub(in crate::catalog) use lazy_vendor::renewed_stores;
