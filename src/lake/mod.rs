//! Catalogs and cloud stores, configured by the properties that PyIceberg and Iceberg Java use.
//!
//! Nothing connects until a table is read, and no secret reaches an error or `Debug` output.

#[cfg(feature = "azure")]
mod azure;
#[cfg(any(feature = "rest-catalog", feature = "sql-catalog"))]
mod catalog;
#[cfg(any(feature = "rest-catalog", feature = "sql-catalog"))]
mod file_io;
#[cfg(feature = "gcs")]
mod gcs;
#[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
mod http;
mod properties;
#[cfg(feature = "rest-catalog")]
mod rest;
#[cfg(feature = "s3")]
mod s3;
#[cfg(feature = "sql-catalog")]
mod sql;
mod stores;

#[cfg(any(feature = "rest-catalog", feature = "sql-catalog"))]
pub use catalog::LakeCatalog;
pub use stores::LakeStores;
