//! What a caller asks of a stream, and what the stream yields.

use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::prelude::SessionContext;
use futures::stream::BoxStream;

use super::reader::FeedReader;
use super::{Cursor, CursorFile};
use crate::catalog::TableSource;
use crate::model::{Bound, ChangesOptions, Result};

/// A table's changes as a stream of steps, each with the cursor to resume from.
///
/// ```
/// use datafusion::prelude::SessionContext;
/// use datafusion_iceberg_changes::{ChangeFeed, ChangesOptions, FeedEvent, TableSource};
/// use futures::TryStreamExt;
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), datafusion_iceberg_changes::Error> {
/// let table = TableSource::path("tests/fixtures/tables/appends/table");
/// let mut events = ChangeFeed::new(table, ChangesOptions::new()).stream(&SessionContext::new());
/// while let Some(event) = events.try_next().await? {
///     match event {
///         FeedEvent::Rows(batch) => println!("apply {} rows", batch.num_rows()),
///         FeedEvent::End(cursor) => println!("commit them with {cursor:?}"),
///         _ => {}
///     }
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct ChangeFeed {
    pub(super) source: TableSource,
    pub(super) options: ChangesOptions,
    pub(super) from: Bound,
    pub(super) to: Bound,
    pub(super) cursor: Option<Cursor>,
    pub(super) unfinished: Option<Cursor>,
    pub(super) poll_interval: Option<Duration>,
    pub(super) retries: usize,
    pub(super) first_retry_delay: Duration,
    pub(super) may_discard: bool,
}

/// What a [`ChangeFeed`] yields: `Start`, then `Begin`, any `Rows` and `End` for each step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum FeedEvent {
    /// The table and the request are valid.
    Start {
        /// The schema of the first step, if there is one.
        schema: SchemaRef,
        /// Where the stream starts, with `from` resolved.
        cursor: Cursor,
    },
    /// A step starts.
    Begin(FeedStep),
    /// Rows of the current step, in apply order. `_change_ordinal` counts the stream's steps.
    Rows(RecordBatch),
    /// Drop everything since `Begin`: reading failed, and starts over.
    /// Comes only after [`ChangeFeed::with_discards`].
    Discard,
    /// The step is complete.
    End(Cursor),
    /// A poll of a followed branch found nothing new.
    Idle,
}

/// A step that is about to be delivered.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FeedStep {
    /// The schema of its rows, which follows the table's from one step to the next.
    pub schema: SchemaRef,
    /// The snapshot that it starts from; `None` for the empty table.
    pub base_snapshot_id: Option<i64>,
    /// The cursor once it has ended.
    pub cursor: Cursor,
    /// How many more steps are known to follow.
    pub steps_left: usize,
}

impl ChangeFeed {
    /// A feed of `source` from the empty table to its current snapshot.
    pub fn new(source: impl Into<TableSource>, options: ChangesOptions) -> Self {
        ChangeFeed {
            source: source.into(),
            options,
            from: Bound::Open,
            to: Bound::Open,
            cursor: None,
            unfinished: None,
            poll_interval: None,
            retries: 5,
            first_retry_delay: Duration::from_millis(250),
            may_discard: false,
        }
    }

    /// Starts after `from`, unless there is a cursor.
    pub fn with_from(mut self, from: impl Into<Bound>) -> Self {
        self.from = from.into();
        self
    }

    /// Ends at `to`, or follows it.
    pub fn with_to(mut self, to: impl Into<Bound>) -> Self {
        self.to = to.into();
        self
    }

    /// Starts at `cursor`, which was stored in one transaction with the rows before it.
    pub fn with_cursor(mut self, cursor: Cursor) -> Self {
        self.cursor = Some(cursor);
        self
    }

    /// Starts at the file's cursor, if it has one. An [unfinished](CursorFile::unfinished) step
    /// comes again first, even if the table has rolled it back.
    pub fn with_cursor_file(mut self, file: &CursorFile) -> Self {
        self.cursor = file.cursor().cloned();
        self.unfinished = file.unfinished().cloned();
        self
    }

    /// Never ends, but waits for commits on the branch `to`, by default `main`.
    pub fn with_follow(mut self, poll_interval: Duration) -> Self {
        self.poll_interval = Some(poll_interval);
        self
    }

    /// Retries a [retryable](crate::Error::is_retryable) error up to `times` in a row. The delay
    /// doubles each time, up to a minute. The default is 5 times, from 250 ms.
    pub fn with_retries(mut self, times: usize, first_delay: Duration) -> Self {
        self.retries = times;
        self.first_retry_delay = first_delay;
        self
    }

    /// Promises that the caller handles [`FeedEvent::Discard`].
    ///
    /// The first 16 MiB of a step are held back, so a smaller step is retried unseen. A later
    /// failure ends the stream, unless the caller can discard what it has been given.
    pub fn with_discards(mut self) -> Self {
        self.may_discard = true;
        self
    }

    /// Runs the feed with the stores, memory pool and caches of `ctx`. An error ends the stream.
    pub fn stream(self, ctx: &SessionContext) -> BoxStream<'static, Result<FeedEvent>> {
        Box::pin(FeedReader::new(self, ctx.clone()).events())
    }
}
