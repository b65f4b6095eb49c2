//! The table providers: a feed, a table's rows, its history, and listings of its commits.

mod changes;
mod history;
mod listings;
mod query_tables;
mod summaries;
mod table_rows;

pub use changes::{ChangesTableProvider, Distributed, SnapshotRange};
pub(crate) use history::History;
#[cfg(feature = "proto")]
pub(crate) use listings::Listed;
pub(crate) use listings::Listing;
pub use listings::{list_snapshots, list_steps};
pub(crate) use query_tables::QueryTables;
pub(crate) use table_rows::CurrentRows;
pub use table_rows::register_table;
