//! Our own clients of catalogs: REST, SQL, Glue and Hive.

#[cfg(feature = "glue-catalog")]
mod glue;
#[cfg(feature = "hive-catalog")]
mod hive;
#[cfg(any(feature = "rest-catalog", feature = "glue-catalog"))]
mod http;
mod lake;
#[cfg(any(feature = "glue-catalog", feature = "hive-catalog"))]
mod metastore;
#[cfg(feature = "rest-catalog")]
mod rest;
mod settings;
#[cfg(any(feature = "glue-catalog", all(feature = "rest-catalog", feature = "aws")))]
mod sigv4;
#[cfg(feature = "sql-catalog")]
mod sql;

pub use lake::LakeCatalog;
#[cfg(feature = "rest-catalog")]
pub(super) use {rest::renewed_stores, settings::Settings};
