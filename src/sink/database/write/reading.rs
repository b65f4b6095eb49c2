//! The changes that bring a replica to one version of its table.

use datafusion::prelude::SessionContext;
use futures::stream::BoxStream;

use crate::feed::{ChangeFeed, Cursor, FeedEvent, ReplicaFeed};
use crate::model::{Bound, ChangesOptions, FIRST_RETRY_DELAY, Result};
use crate::table::LoadedTable;

#[derive(Clone)]
pub(crate) struct Reading {
    pub ctx: SessionContext,
    pub table: LoadedTable,
    pub to: Bound,
    /// A commit of the branch `to` at which to end, short of its head.
    pub earlier_head: Option<i64>,
    pub options: ChangesOptions,
    pub must_reload: bool,
}

impl Reading {
    /// It does not retry, since the whole transaction starts again.
    pub fn events(&self, cursor: Option<&Cursor>) -> BoxStream<'static, Result<FeedEvent>> {
        let to = self.earlier_head.map_or_else(|| self.to.clone(), Bound::Snapshot);
        let feed = ChangeFeed::new(self.table.clone(), self.options.clone());
        let mut feed = feed.with_to(to).with_retries(0, FIRST_RETRY_DELAY).with_discards();
        feed.cursor = cursor.cloned();
        let mut feed = ReplicaFeed::new(feed);
        if self.earlier_head.is_some() {
            feed = feed.in_schema(self.table.current_schema_id());
        }
        if self.must_reload { feed.with_reload_first() } else { feed }.stream(&self.ctx)
    }

    pub fn name_mapping(&self) -> Option<&str> {
        self.table.metadata.name_mapping.as_deref()
    }
}
