//! An exact change feed for Apache Iceberg tables, in DataFusion.
//!
//! ```
//! use datafusion::prelude::SessionContext;
//! use datafusion_iceberg_changes::{TableSource, register, register_table};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let ctx = SessionContext::new();
//! register(&ctx)?;
//! register_table(&ctx, "people", TableSource::path("tests/fixtures/tables/copy_on_write/table")).await?;
//!
//! // The last commit rewrote a file to update two of its rows.
//! let changes = ctx.sql("SELECT * FROM changes('people', 'main~1', key => 'id')").await?;
//! assert_eq!(changes.count().await?, 4);
//! # Ok(())
//! # }
//! ```
//!
//! A feed is a list of steps, and a step's rows are the multiset difference of two states of the
//! table. A feed is exact, or it fails with an [`Error`]. A filter on a feed never drops a delete
//! that it cannot judge.
//!
//! - [`register`] adds the SQL functions; [`register_table`] and [`register_catalog`] name tables.
//! - [`ChangesTableProvider`] is the same feed with typed [`Bound`]s and [`ChangesOptions`].
//! - [`ChangeFeed`] streams it in apply order, with a [`Cursor`] after each step.
//! - [`DeltaPlan`] says what a feed will read.

// The command names the library as any other program does.
#[cfg(feature = "command")]
extern crate self as datafusion_iceberg_changes;

mod catalog;
#[cfg(feature = "command")]
mod cli;
#[cfg(feature = "sql-catalog")]
mod driver;
mod exec;
mod feed;
mod format;
mod model;
mod output;
mod plan;
#[cfg(feature = "proto")]
mod proto;
mod request;
mod sink;
mod sql;
mod storage;
mod table;

pub use catalog::{CatalogRef, ExternalTable, TableLocation, TablePattern, TableSource};
#[cfg(feature = "lake-catalog")]
pub use catalog::{LakeCatalog, TableResolver};
#[cfg(feature = "command")]
pub use cli::{default_memory_limit, parse_size, run_command};
pub use feed::{
    AcceptSchema, ChangeFeed, Cursor, CursorFile, FeedEvent, FeedStep, Lag, ReplicaFeed,
    StoredCursor,
};
pub use model::{
    Bound, ChangeType, ChangesOptions, Compactions, Deletes, Detail, Dialect, Error, Remedy,
    Result, SchemaChange, SchemaChangeKind, Shape, Steps, escape_controls, variant_to_json,
};
#[doc(hidden)]
pub use model::{FIRST_RETRY_DELAY, default_retries};
pub use output::{BatchWriter, OutputFormat, OutputStyle, schema_with_field_ids};
pub use plan::{DeltaPlan, Fallback, FileChange, Step, Strategy};
#[cfg(feature = "proto")]
pub use proto::{ChangesLogicalCodec, ChangesPhysicalCodec};
pub use sink::{
    CommandSink, CommitReport, Delivery, Ending, Sink, SinkCursor, StdoutSink, unbuffered_stdout,
};
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use sink::{
    Database, DatabaseSync, ReplicaStatus, SyncReport, TableOutcome, TableSync, Verification,
};
pub use sql::{
    ChangesTableProvider, Distributed, SnapshotRange, is_live, list_snapshots, list_steps,
    register, register_catalog, register_table, sql,
};
pub use storage::{CacheBudgets, Caches, LakeStores};
pub use table::{Content, ContentFile, LoadedTable, Snapshot, SnapshotRef};

/// Compiles the manual's examples.
#[cfg(all(doctest, feature = "ballista"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/rust.md")]
#[doc = include_str!("../docs/following.md")]
#[doc = include_str!("../docs/ballista.md")]
struct Manual;
