//! Decides when which replicas are written, and which of them together.

mod database_sync;
mod job;
mod listing;
mod member;
mod moment;
mod scheduler;
mod spec;
mod subject;
mod survey;
mod table_sync;

pub use database_sync::DatabaseSync;
pub use member::{SyncReport, TableOutcome};
pub use table_sync::TableSync;
