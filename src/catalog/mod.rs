//! From a table's name or path to its metadata and the stores of its files.
//!
//! A catalog only locates those two, and one parser reads the metadata, so a table opens alike by
//! every route. A new kind of catalog is a file in `client` with a `Locator`, an arm in
//! `client/lake.rs` behind a cargo feature, and its keys in `config/known_properties.rs`.

#[cfg(feature = "lake-catalog")]
mod client;
#[cfg(feature = "lake-catalog")]
mod config;
mod locator;
mod source;

#[cfg(feature = "lake-catalog")]
pub use client::LakeCatalog;
#[cfg(feature = "lake-catalog")]
pub use config::TableResolver;
pub use locator::CatalogRef;
#[cfg(feature = "lake-catalog")]
pub(crate) use source::GuessVersions;
pub use source::{ExternalTable, TableLocation, TablePattern, TableSource};
