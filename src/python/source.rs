//! What gives the same rows each time that it is opened.

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion_iceberg_changes::{FeedEvent, FeedStep, Result};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use crate::errors::invalid;

pub type BatchStream = BoxStream<'static, Result<RecordBatch>>;
pub type Events = BoxStream<'static, Result<FeedEvent>>;

#[async_trait]
pub trait Source: Send + Sync {
    /// Plans the read, so that its errors and warnings come before any row.
    async fn open(&self) -> Result<BatchStream>;

    /// Its rows, with a `Begin` before those of each step.
    async fn events(&self) -> Result<Events> {
        Err(invalid("these rows are not a feed's"))
    }

    /// It as a table of a query, if that need not hold its rows.
    fn provider(&self) -> Option<Arc<dyn TableProvider>> {
        None
    }

    /// Whether reading a few rows, unasked, would end and change nothing.
    fn can_preview(&self) -> bool {
        true
    }
}

pub fn one_step(step: FeedStep, rows: BatchStream) -> Events {
    stream::iter([Ok(FeedEvent::Begin(step))]).chain(rows.map_ok(FeedEvent::Rows)).boxed()
}
