//! The changes that bring a replica to one version of its table or view.

use datafusion::prelude::SessionContext;
use futures::stream::BoxStream;

use super::view::ViewReading;
use crate::feed::{ChangeFeed, Cursor, FeedEvent, ReplicaFeed};
use crate::model::{Bound, ChangesOptions, FIRST_RETRY_DELAY, Result};
use crate::table::LoadedTable;

#[derive(Clone)]
pub(crate) struct Reading {
    pub source: Source,
    pub to: Bound,
    pub must_reload: bool,
}

#[derive(Clone)]
pub(crate) enum Source {
    Table(Box<TableReading>),
    View(Box<ViewReading>),
}

#[derive(Clone)]
pub(crate) struct TableReading {
    pub ctx: SessionContext,
    pub table: LoadedTable,
    /// A commit of the branch `to` at which to end, short of its head.
    pub earlier_head: Option<i64>,
    pub options: ChangesOptions,
}

impl Reading {
    pub fn name_mapping(&self) -> Option<&str> {
        match &self.source {
            Source::Table(reading) => reading.table.metadata.name_mapping.as_deref(),
            Source::View(_) => None,
        }
    }
}

impl TableReading {
    /// It does not retry, since the whole transaction starts again.
    pub fn events(
        &self,
        asked: &Reading,
        cursor: Option<&Cursor>,
    ) -> BoxStream<'static, Result<FeedEvent>> {
        let to = self.earlier_head.map_or_else(|| asked.to.clone(), Bound::Snapshot);
        let feed = ChangeFeed::new(self.table.clone(), self.options.clone());
        let mut feed = feed.with_to(to).with_retries(0, FIRST_RETRY_DELAY).with_discards();
        feed.cursor = cursor.cloned();
        let mut feed = ReplicaFeed::new(feed);
        if self.earlier_head.is_some() {
            feed = feed.in_schema(self.table.current_schema_id());
        }
        if asked.must_reload { feed.with_reload_first() } else { feed }.stream(&self.ctx)
    }
}
