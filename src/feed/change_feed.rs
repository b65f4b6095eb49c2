//! What a caller asks of a stream.

use std::time::Duration;

use backon::ExponentialBackoff;

use super::accept_schema::AcceptSchema;
use super::cursor::{Cursor, CursorFile};
use crate::catalog::TableSource;
use crate::model::{Bound, ChangesOptions, FIRST_RETRY_DELAY, default_retries, retry_delays};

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
    pub(crate) source: TableSource,
    pub(crate) options: ChangesOptions,
    pub(crate) from: Bound,
    pub(crate) to: Bound,
    pub(crate) cursor: Option<Cursor>,
    pub(crate) unfinished: Option<Cursor>,
    pub(crate) poll_interval: Option<Duration>,
    pub(crate) disk_cache_bytes: u64,
    pub(crate) retries: usize,
    pub(crate) first_retry_delay: Duration,
    pub(crate) accepted_schema: AcceptSchema,
    pub(crate) may_discard: bool,
    pub(crate) reloads: Reloads,
    pub(super) purpose: Purpose,
    /// The `_change_ordinal` of the first step.
    pub(crate) first_ordinal: i32,
    pub(super) selection: Option<Selection>,
}

/// The part of a feed's output that its consumer needs. It changes no row's label.
#[derive(Clone, Debug)]
pub(super) struct Selection {
    /// Places in the output.
    pub projection: Vec<usize>,
    /// Plain SQL on the output.
    pub condition: Option<String>,
}

/// When a step may replace all that the replica holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reloads {
    Never,
    /// With neither a cursor nor `from`, and when the cursor is of no use.
    WhenNeeded,
    /// Also as the first step, whatever the cursor.
    First,
}

/// Which states of the table a consumer must see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    EveryStep,
    /// Only the last of each window, in the schema `schema_id` or else that of `to`.
    Replica {
        schema_id: Option<i32>,
    },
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
            disk_cache_bytes: 2 << 30,
            retries: default_retries(false),
            first_retry_delay: FIRST_RETRY_DELAY,
            accepted_schema: AcceptSchema::default(),
            may_discard: false,
            reloads: Reloads::Never,
            purpose: Purpose::EveryStep,
            first_ordinal: 0,
            selection: None,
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

    /// Lets a follower keep up to `bytes` of the table's rows in temporary files, so that an upsert
    /// does not read the table again. The default is 2 GiB, and 0 keeps nothing.
    pub fn with_disk_cache(mut self, bytes: u64) -> Self {
        self.disk_cache_bytes = bytes;
        self
    }

    /// Retries a [retryable](crate::Error::is_retryable) error up to `times` in a row. The delay
    /// doubles each time, up to a minute, and is no shorter than a server's `Retry-After`. The
    /// default is 5 times, from 250 ms.
    pub fn with_retries(mut self, times: usize, first_delay: Duration) -> Self {
        self.retries = times;
        self.first_retry_delay = first_delay;
        self
    }

    /// Promises that the caller handles [`FeedEvent::Discard`](crate::FeedEvent::Discard).
    ///
    /// The first 16 MiB of a step are held back, so a smaller step is retried unseen. A later
    /// failure ends the stream, unless the caller can discard what it has been given.
    pub fn with_discards(mut self) -> Self {
        self.may_discard = true;
        self
    }

    /// Goes on through renames and new defaults, before which the stream otherwise ends with
    /// [`Error::SchemaChanged`](crate::Error::SchemaChanged).
    pub fn with_accepted_schema(mut self, accepted: AcceptSchema) -> Self {
        self.accepted_schema = accepted;
        self
    }

    /// Promises that the caller handles [`FeedStep::is_reload`](crate::FeedStep::is_reload).
    ///
    /// With neither a cursor nor `from`, the first step is then a reload: the table's current rows,
    /// and not its history. So is the next step wherever the stream would need a full reload,
    /// or finds that the table was created again.
    pub fn with_reloads(mut self) -> Self {
        self.reloads = self.reloads.max(Reloads::WhenNeeded);
        self
    }

    /// Gives only these columns of a frozen table's feed, and the rows for which `condition` is true.
    /// For the Python package.
    #[doc(hidden)]
    pub fn with_selection(mut self, projection: Vec<usize>, condition: Option<String>) -> Self {
        self.selection = Some(Selection { projection, condition });
        self
    }

    /// The waits before `times` retries in a row.
    pub(crate) fn retry_delays(&self, times: usize) -> ExponentialBackoff {
        retry_delays(self.first_retry_delay, times)
    }
}
