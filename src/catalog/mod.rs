//! From a table's name or path to its metadata and the stores of its files.
//!
//! A catalog only locates those two, and one parser reads the metadata, so a table opens alike by
//! every route. A new kind of catalog is a file with a `Locator`, an arm in `lake.rs` behind a
//! cargo feature, and its keys in `known_properties.rs`.

mod catalog_table;
mod external;
mod folder;
#[cfg(feature = "glue-catalog")]
mod glue;
#[cfg(feature = "hive-catalog")]
mod hive;
#[cfg(any(feature = "rest-catalog", feature = "glue-catalog"))]
mod http;
mod iceberg_catalog;
#[cfg(feature = "lake-catalog")]
mod known_properties;
#[cfg(feature = "lake-catalog")]
mod lake;
mod locator;
mod metadata_file;
#[cfg(any(feature = "glue-catalog", feature = "hive-catalog"))]
mod metastore;
mod path_table;
#[cfg(feature = "lake-catalog")]
mod pyiceberg;
#[cfg(feature = "lake-catalog")]
mod resolver;
#[cfg(feature = "rest-catalog")]
mod rest;
#[cfg(feature = "lake-catalog")]
mod settings;
#[cfg(any(feature = "glue-catalog", all(feature = "rest-catalog", feature = "aws")))]
mod sigv4;
mod source;
#[cfg(feature = "sql-catalog")]
mod sql;

pub use external::{ExternalTable, TableLocation};
#[cfg(feature = "lake-catalog")]
pub use lake::LakeCatalog;
pub use locator::CatalogRef;
#[cfg(feature = "lake-catalog")]
pub use resolver::TableResolver;
#[cfg(feature = "lake-catalog")]
pub(crate) use source::GuessVersions;
pub use source::TableSource;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) use sql::{Address, DatabaseKind, is_lasting};
