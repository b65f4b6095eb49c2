//! A feed for a replica that needs the table's latest state, and none on the way there.

use datafusion::prelude::SessionContext;
use futures::stream::BoxStream;

use super::accept_schema::AcceptSchema;
use super::change_feed::{ChangeFeed, Purpose, Reloads};
use super::cursor::Cursor;
use super::event::FeedEvent;
use crate::model::Result;

/// The cheapest way to keep a copy of a table, for a destination with transactions.
///
/// Its events are those of a [`ChangeFeed`], and a [`Delivery`](crate::Delivery) takes it too.
/// In return for reading less, it asks more of its consumer:
///
/// | The feed | The consumer |
/// |---|---|
/// | Nets the commits that it finds into one step, unless single steps read less | Commits after a step with no [`steps_left`](crate::FeedStep::steps_left) |
/// | Pairs no updates | Applies a step's deletes and then its inserts, by [`key_field_ids`](crate::FeedStep::key_field_ids) if there are any |
/// | May give only the key of a deleted row | Deletes every row with that key, if it has one |
/// | Starts with the current rows, and does so again when the cursor is of no use | Replaces its rows in a step that [`is_reload`](crate::FeedStep::is_reload) |
/// | Goes through every schema change, and gives one a step even if no commit follows | Knows its columns by field id |
///
/// ```
/// use datafusion::prelude::SessionContext;
/// use datafusion_iceberg_changes::{ChangeFeed, ChangesOptions, FeedEvent, ReplicaFeed, TableSource};
/// use futures::TryStreamExt;
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), datafusion_iceberg_changes::Error> {
/// let table = TableSource::path("tests/fixtures/tables/copy_on_write/table");
/// let feed = ReplicaFeed::new(ChangeFeed::new(table, ChangesOptions::new().with_key(["id"])));
/// let events: Vec<_> = feed.stream(&SessionContext::new()).try_collect().await?;
/// assert!(matches!(&events[1], FeedEvent::Begin(step) if step.is_reload && step.steps_left == 0));
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct ReplicaFeed(ChangeFeed);

impl ReplicaFeed {
    /// Reads what `feed` asks for, from its cursor, in this way.
    pub fn new(feed: ChangeFeed) -> Self {
        let feed = feed.with_reloads().with_accepted_schema(AcceptSchema::ByFieldId);
        Self(ChangeFeed { purpose: Purpose::Replica { schema_id: None }, ..feed })
    }

    /// Starts with a reload, even if there is a cursor.
    pub fn with_reload_first(self) -> Self {
        Self(ChangeFeed { reloads: Reloads::First, ..self.0 })
    }

    /// Gives, as one reload, the rows that a replica at `cursor` must hold, in its schema.
    pub fn rows_at(self, cursor: &Cursor) -> Self {
        let purpose = Purpose::Replica { schema_id: Some(cursor.schema_id) };
        let feed = self.0.with_cursor(cursor.clone()).with_to(cursor.snapshot_id);
        Self(ChangeFeed { purpose, poll_interval: None, ..feed }).with_reload_first()
    }

    /// Gives the rows in this schema, in place of that of `to`.
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(crate) fn in_schema(self, schema_id: i32) -> Self {
        Self(ChangeFeed { purpose: Purpose::Replica { schema_id: Some(schema_id) }, ..self.0 })
    }

    /// As [`ChangeFeed::stream`].
    pub fn stream(self, ctx: &SessionContext) -> BoxStream<'static, Result<FeedEvent>> {
        self.0.stream(ctx)
    }
}

impl From<ReplicaFeed> for ChangeFeed {
    fn from(replica: ReplicaFeed) -> Self {
        replica.0
    }
}
