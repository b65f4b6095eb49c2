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
//! - [`ChangesExtension`] is the same as values, for an engine, whose [`TableAccess`] says who reads what.
//! - [`ChangesTableProvider`] is the same feed with typed [`Bound`]s and [`ChangesOptions`].
//! - [`ChangeFeed`] streams it in apply order, with a [`Cursor`] after each step.
//! - [`DeltaPlan`] says what a feed will read.

#![forbid(unsafe_code)]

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
mod view;

pub use catalog::{CatalogRef, ExternalTable, TableLocation, TablePattern, TableSource};
#[cfg(feature = "lake-catalog")]
pub use catalog::{LakeCatalog, TableResolver};
#[cfg(feature = "command")]
pub use cli::{run_command, run_command_with};
pub use feed::{
    AcceptSchema, ChangeFeed, Cursor, CursorFile, FeedEvent, FeedStep, Lag, ReplicaFeed,
    StoredCursor, TableCursor, ViewCursor,
};
pub use model::{
    Bound, ChangeType, ChangesOptions, Compactions, Deletes, Detail, Dialect, Error, Result,
    SchemaChange, SchemaChangeKind, Shape, Steps, variant_to_json,
};
pub use output::{BatchWriter, OutputFormat, OutputStyle};
pub use plan::{DeltaPlan, Fallback, FileChange, Step, Strategy};
#[cfg(feature = "proto")]
pub use proto::{ChangesLogicalCodec, ChangesPhysicalCodec};
pub use sink::{CommandSink, CommitReport, Delivery, Ending, Sink, SinkCursor, StdoutSink};
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use sink::{
    Database, DatabaseSync, ReplicaStatus, SyncReport, TableOutcome, TableSync, Verification,
};
pub use sql::{
    ChangesExtension, ChangesTableProvider, Distributed, Grant, Place, Placed, SnapshotRange,
    TableAccess, TableRequest, TableRowsProvider, is_live, list_steps, load_tables, parse_sql,
    register, register_catalog, register_table, sql, sql_with_options,
};
pub use storage::{CacheBudgets, Caches, LakeStores};
pub use table::{Content, ContentFile, LoadedTable, Snapshot, SnapshotRef};

// For the command and the Python package, which may change them in any release.
#[cfg(feature = "command")]
#[doc(hidden)]
pub use self::cli::{command_session, parse_size, reader_config};
#[doc(hidden)]
pub use self::{
    model::{FIRST_RETRY_DELAY, Remedy, default_retries, escape_controls, relabelled},
    output::schema_with_field_ids,
    request::snapshot_at,
    sink::unbuffered_stdout,
    sql::{LogEntry, commit_log, list_snapshots},
};

/// Compiles the manual's examples.
#[cfg(all(doctest, feature = "ballista"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/rust.md")]
#[doc = include_str!("../docs/following.md")]
#[doc = include_str!("../docs/ballista.md")]
struct Manual;
