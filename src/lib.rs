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

pub use catalog::*;
#[cfg(feature = "command")]
pub use cli::*;
pub use feed::*;
pub use model::*;
pub use output::*;
pub use plan::*;
#[cfg(feature = "proto")]
pub use proto::*;
pub use sink::*;
pub use sql::*;
pub use storage::*;
pub use table::*;

/// Compiles the manual's examples.
#[cfg(all(doctest, feature = "ballista"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/rust.md")]
#[doc = include_str!("../docs/following.md")]
#[doc = include_str!("../docs/ballista.md")]
struct Manual;
