//! Bytes by location: stores, moved tables and caches.

mod cache;
mod cloud;
mod files;

pub(crate) use cache::Cache;
pub use cache::{CacheBudgets, Caches};
pub use cloud::LakeStores;
#[cfg(any(feature = "rest-catalog", feature = "sql-catalog"))]
pub(crate) use cloud::Properties;
pub(crate) use files::{Backend, Files, Relocation, locate, read_failed, split_remote};
