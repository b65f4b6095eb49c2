//! What a destination does for a delivery.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;

use crate::feed::{Cursor, FeedStep};
use crate::model::Result;

/// A destination of a feed, which a [`Delivery`](crate::Delivery) drives.
///
/// A transaction is `begin`, any `write`s, and then `commit` or `abort`. With
/// [merged steps](crate::Delivery::with_merged_steps), it has a `begin` for each of its steps.
/// The sink owns the cursor: one that stores it in the transaction gets each row exactly once.
///
/// Return [`Error::Unavailable`](crate::Error::Unavailable) for a failure that may pass, and
/// [`Error::Destination`](crate::Error::Destination) for others. After the former, a delivery
/// with retries calls `abort` if a transaction is open, and starts again from `cursor`.
/// In a feed [with reloads](crate::ChangeFeed::with_reloads),
/// [`Error::NeedsFullReload`](crate::Error::NeedsFullReload) asks for one.
#[async_trait]
pub trait Sink: Send {
    /// Where the destination stands.
    async fn cursor(&mut self) -> Result<SinkCursor>;

    /// The table and the request are valid, and the first step, if any, will have `schema`.
    async fn start(&mut self, _schema: &SchemaRef) -> Result<()> {
        Ok(())
    }

    /// A step starts. Apply its [`schema_changes`](FeedStep::schema_changes) before its rows.
    async fn begin(&mut self, step: &FeedStep) -> Result<()>;

    /// Takes rows of the current step, in apply order.
    async fn write(&mut self, rows: &RecordBatch) -> Result<()>;

    /// Makes the rows durable and moves the cursor to `next`, or fails if it is not at `expected`.
    ///
    /// It also comes without a `begin`, to store a feed's `from` in a sink that has no cursor.
    async fn commit(&mut self, expected: Option<&Cursor>, next: &Cursor) -> Result<()>;

    /// Drops all since the last commit. It also follows a call that failed in a transaction.
    async fn abort(&mut self) -> Result<()>;

    /// Whether `abort` takes rows back. If not, a step is never cut short or repeated by choice.
    fn can_abort(&self) -> bool {
        true
    }

    /// A poll found nothing new.
    async fn idle(&mut self) -> Result<()> {
        Ok(())
    }

    /// The delivery is over. Unless it `is_complete`, it failed or was stopped early.
    async fn close(&mut self, _is_complete: bool) -> Result<()> {
        Ok(())
    }
}

/// Where a [`Sink`] stands. The default is a destination that has no cursor yet.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SinkCursor {
    /// The cursor of the last commit.
    pub committed: Option<Cursor>,
    /// In a destination without transactions, the cursor after a step that it may hold in part.
    pub unfinished: Option<Cursor>,
}

impl From<Option<Cursor>> for SinkCursor {
    fn from(committed: Option<Cursor>) -> Self {
        SinkCursor { committed, unfinished: None }
    }
}
