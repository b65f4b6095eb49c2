//! From a table's name or path to its metadata and the stores of its files.

#[cfg(any(feature = "rest-catalog", feature = "sql-catalog"))]
mod file_io;
mod folder;
#[cfg(any(feature = "rest-catalog", feature = "sql-catalog"))]
mod lake;
#[cfg(feature = "rest-catalog")]
mod rest;
mod source;
#[cfg(feature = "sql-catalog")]
mod sql;

#[cfg(any(feature = "rest-catalog", feature = "sql-catalog"))]
pub use lake::LakeCatalog;
pub use source::TableSource;
pub(crate) use source::catalog_failed;
