//! Finding a table and fetching its bytes: sources, stores, moved tables and caches.

mod cache;
mod files;
mod folder;
mod metadata;
mod source;
mod table;

pub(crate) use cache::Cache;
pub use cache::{CacheBudgets, Caches};
pub(crate) use files::{Backend, Files, Relocation};
pub(crate) use metadata::{PartitionField, TableMetadata};
pub use metadata::{Snapshot, SnapshotRef};
pub use source::TableSource;
pub(crate) use source::catalog_failed;
pub use table::LoadedTable;
