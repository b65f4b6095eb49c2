//! `TableSource` and its kinds: a folder, a metadata file, and a table of any catalog.

mod catalog_table;
mod external;
mod folder;
mod iceberg_catalog;
mod metadata_file;
mod path_table;
mod pattern;
mod table_source;

pub use external::{ExternalTable, TableLocation};
pub use pattern::TablePattern;
#[cfg(feature = "lake-catalog")]
pub(crate) use table_source::GuessVersions;
pub use table_source::TableSource;
