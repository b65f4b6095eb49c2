//! Runs the [`ChangeFeed`] of a view: each round is one step to where its tables then stand.

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_stream::try_stream;
use datafusion::execution::SessionState;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};

use super::change_feed::{ChangeFeed, Purpose, Reloads};
use super::cursor::Cursor;
use super::event::FeedEvent;
use super::view_step::{ViewStep, head_of};
use crate::exec::LookupCache;
use crate::model::{Bound, Error, Result};
use crate::request::Bounds;
use crate::storage::Caches;
use crate::view::{State, Types, View};

pub(super) struct ViewReader {
    feed: ChangeFeed,
    state: SessionState,
    view: Option<View>,
    cache: Option<Arc<LookupCache>>,
    /// Where the caller stands, once that is known.
    cursor: Option<Cursor>,
    /// Whether the next step replaces the replica.
    is_reloading: bool,
    has_started: bool,
    ordinal: i32,
}

/// What a round found.
struct Round {
    start: Option<FeedEvent>,
    step: Option<(ViewStep, BoxStream<'static, Result<RecordBatch>>)>,
    /// Whether the step only ends one that an earlier reader began.
    is_repeat: bool,
}

impl ViewReader {
    pub fn new(feed: ChangeFeed, mut state: SessionState) -> Self {
        let caches = Caches::of(state.config());
        state.config_mut().set_extension(caches);
        state.mark_start_execution();
        let is_new = feed.cursor.is_none() && feed.from == Bound::Open;
        Self {
            is_reloading: feed.reloads == Reloads::First
                || (feed.reloads == Reloads::WhenNeeded && is_new),
            cursor: feed.cursor.clone(),
            ordinal: feed.first_ordinal,
            view: None,
            cache: (feed.poll_interval.is_some() && feed.disk_cache_bytes > 0)
                .then(|| LookupCache::new(feed.disk_cache_bytes, &state.task_ctx()).into()),
            has_started: false,
            feed,
            state,
        }
    }

    pub fn events(mut self) -> impl Stream<Item = Result<FeedEvent>> {
        try_stream! {
            let mut delays = self.feed.retry_delays(self.feed.retries);
            loop {
                let (error, is_in_step) = match self.round().await {
                    Err(error) => (error, false),
                    Ok(Round { start, step, is_repeat }) => {
                        if let Some(start) = start {
                            self.has_started = true;
                            yield start;
                        }
                        let (mut failure, has_step) = (None, step.is_some());
                        if let Some((ViewStep { described, .. }, mut rows)) = step {
                            let cursor = described.cursor.clone();
                            yield FeedEvent::Begin(described);
                            while let Some(batch) = rows.next().await {
                                match batch {
                                    Ok(batch) => yield FeedEvent::Rows(batch),
                                    Err(error) => {
                                        failure = Some(error);
                                        break;
                                    }
                                }
                            }
                            if failure.is_none() {
                                (self.cursor, self.feed.unfinished) = (Some(cursor.clone()), None);
                                (self.is_reloading, self.ordinal) = (false, self.ordinal.wrapping_add(1));
                                yield FeedEvent::End(cursor);
                            }
                        }
                        if let Some(error) = failure {
                            (error, true)
                        } else {
                            delays = self.feed.retry_delays(self.feed.retries);
                            match self.feed.poll_interval {
                                None if !is_repeat => break,
                                Some(interval) if !has_step => {
                                    yield FeedEvent::Idle;
                                    tokio::time::sleep(interval).await;
                                }
                                _ => {}
                            }
                            continue;
                        }
                    }
                };
                let may_repeat = !is_in_step || self.feed.may_discard;
                let may_reload = self.feed.reloads != Reloads::Never && self.cursor.is_some() && !self.is_reloading;
                let delay = match &error {
                    Error::NeedsFullReload(_) if may_repeat && may_reload => {
                        tracing::warn!("reloading the whole view: {error}");
                        self.is_reloading = true;
                        Some(std::time::Duration::ZERO)
                    }
                    _ => delays.next().filter(|_| may_repeat && error.is_retryable()).map(|delay| {
                        tracing::warn!("retrying in {:.1?}: {error}", error.retry_delay(delay));
                        error.retry_delay(delay)
                    }),
                };
                let delay = delay.ok_or_else(|| error.in_table(self.feed.source.name()))?;
                if is_in_step {
                    yield FeedEvent::Discard;
                }
                tokio::time::sleep(delay).await;
            }
        }
    }

    async fn round(&mut self) -> Result<Round> {
        let feed = &self.feed;
        let is_replica = feed.purpose != Purpose::EveryStep;
        let types = if is_replica { Types::OfTable } else { Types::OfQuery };
        let view = match &self.view {
            Some(view) => view.reopen(&self.state).await?,
            None => View::open(&feed.source, &feed.options, types, &self.state).await?,
        };
        let mut view = self.view.insert(view).clone().with_cache(self.cache.clone());
        let from = match &self.cursor {
            _ if self.is_reloading => None,
            Some(cursor) => cursor.point_in(&mut view).await?,
            None => {
                view.resolve(&Bounds {
                    from: feed.from.clone(),
                    to: feed.to.clone(),
                    may_rewind: false,
                })
                .await?
                .0
            }
        };
        if self.cursor.is_none() {
            self.cursor = Some(Cursor::of_view(&view, from.as_ref())?);
        }
        let start = self.cursor.clone().filter(|_| !self.has_started);
        let start = start
            .map(|cursor| FeedEvent::Start { schema: view.output.schema_with_field_ids(), cursor });

        // A step for another query was meant for another replica.
        let unfinished = feed
            .unfinished
            .as_ref()
            .filter(|next| !self.is_reloading && next.check_view(&view).is_ok());
        let unfinished = match unfinished {
            Some(next) => {
                next.point_in(&mut view).await?.filter(|next| Some(next) != from.as_ref())
            }
            None => None,
        };
        let is_repeat = unfinished.is_some();
        let to = match unfinished {
            Some(point) => point,
            None => head_of(&view, &feed.to, feed.poll_interval.is_some()).await?,
        };
        if from.as_ref() == Some(&to) {
            return Ok(Round { start, step: None, is_repeat });
        }
        let step = ViewStep::new(&view, from, to, self.is_reloading).await?;
        let mut rows = step.run(self.ordinal, !is_replica, State::Unkept).await?.rows.fuse();
        // Most failures of a first load come before its first row, and can be retried unseen.
        let first = rows.try_next().await?;
        let rows = futures::stream::iter(first.map(Ok)).chain(rows).boxed();
        Ok(Round { start, step: Some((step, rows)), is_repeat })
    }
}
