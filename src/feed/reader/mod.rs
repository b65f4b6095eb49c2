//! Runs a [`ChangeFeed`] in rounds: load the table, read the `next_window` from the reader's
//! `place`, give its `steps`, and go round again after a poll or a failure.
//!
//! No row is yielded twice without a `Discard`.

mod head;
mod next_window;
mod open_window;
mod parts;
mod place;
mod replica_method;
mod schema_changes;
mod steps;

use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use backon::ExponentialBackoff;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::prelude::SessionContext;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};

use self::next_window::{is_up_to_date, next_window};
use self::open_window::{Destination, OpenWindow, WindowOpener};
use self::place::Place;
use self::steps::{Progress, Steps};
use super::change_feed::{ChangeFeed, Purpose};
use super::event::FeedEvent;
use super::view_reader::ViewReader;
use crate::exec::FollowerCache;
use crate::model::{Error, Result};
use crate::storage::Caches;
use crate::table::LoadedTable;

impl ChangeFeed {
    /// Runs the feed with the stores, memory pool and caches of `ctx`. An error ends the stream.
    pub fn stream(self, ctx: &SessionContext) -> BoxStream<'static, Result<FeedEvent>> {
        if self.source.is_view() {
            return Box::pin(ViewReader::new(self, ctx.state()).events());
        }
        Box::pin(FeedReader::new(self, ctx.state()).events())
    }
}

struct FeedReader {
    feed: ChangeFeed,
    state: SessionState,
    task: Arc<TaskContext>,
    steps: Steps,
    /// The delays left before giving up. Any progress restores them.
    delays: ExponentialBackoff,
}

/// Why a round ended early.
enum Failure {
    Loading(Error),
    Reading(Error, Box<LoadedTable>),
}

impl FeedReader {
    fn new(feed: ChangeFeed, mut state: SessionState) -> Self {
        // A session without caches would otherwise get new ones at every poll.
        let caches = Caches::of(state.config());
        state.config_mut().set_extension(caches);
        if feed.poll_interval.is_some() && feed.disk_cache_bytes > 0 {
            let cache = FollowerCache::new(feed.disk_cache_bytes, &state.task_ctx());
            state.config_mut().set_extension(Arc::new(cache));
        }
        let (place, ordinal) = (Place::at_start_of(&feed), feed.first_ordinal);
        FeedReader {
            task: state.task_ctx(),
            state,
            steps: Steps { place, progress: Progress::NotStarted, ordinal },
            delays: feed.retry_delays(feed.retries),
            feed,
        }
    }

    fn events(mut self) -> impl Stream<Item = Result<FeedEvent>> {
        try_stream! {
            if self.feed.poll_interval.is_some() && self.feed.source.is_frozen() {
                let problem = "one version of a table cannot be followed; name its folder, or use its catalog";
                Err(Error::invalid(problem).in_table(self.feed.source.name()))?;
            }
            loop {
                let first_ordinal = self.steps.ordinal;
                let reached = match self.open().await {
                    Err(failure) => Err(failure),
                    Ok(None) => Ok(Destination::To),
                    Ok(Some((table, window))) => {
                        let mut reached = Ok(window.destination);
                        let mut events = self.steps.of_window(&self.feed, &table, window).boxed();
                        while let Some(event) = events.next().await {
                            match event {
                                Ok(event) => yield event,
                                Err(error) => reached = Err(Failure::Reading(error, table.clone().into())),
                            }
                        }
                        reached
                    }
                };
                let has_moved = self.steps.ordinal != first_ordinal;
                if has_moved || reached.is_ok() {
                    self.delays = self.feed.retry_delays(self.feed.retries);
                }
                match (reached, self.feed.poll_interval) {
                    (Err(failure), _) => {
                        let delay = self.retry_delay(failure).await?;
                        if self.steps.progress == Progress::InStep {
                            self.steps.progress = Progress::BetweenSteps;
                            yield FeedEvent::Discard;
                        }
                        tokio::time::sleep(delay).await;
                    }
                    (Ok(Destination::To), None) => break,
                    (Ok(Destination::To), Some(interval)) if !has_moved => {
                        yield FeedEvent::Idle;
                        tokio::time::sleep(interval).await;
                    }
                    (Ok(_), _) => {}
                }
            }
        }
    }

    /// The table as it stands, and what to read of it. `None` if a poll finds nothing new.
    async fn open(&mut self) -> Result<Option<(LoadedTable, OpenWindow)>, Failure> {
        let mut table = self.feed.source.load(&self.state).await.map_err(Failure::Loading)?;
        match self.open_in(&mut table).await {
            Ok(window) => Ok(window.map(|window| (table, window))),
            Err(error) => Err(Failure::Reading(error, table.into())),
        }
    }

    async fn open_in(&mut self, table: &mut LoadedTable) -> Result<Option<OpenWindow>> {
        let (feed, place) = (&self.feed, &mut self.steps.place);
        place.check(table)?;
        if self.steps.progress != Progress::NotStarted && is_up_to_date(feed, place, table)? {
            return Ok(None);
        }
        place.recall_in(table, &feed.to).await?;
        let opener = WindowOpener { feed, state: &self.state, task: &self.task, table };
        next_window(opener, place).await.map(Some)
    }

    /// How long to wait before going round again, or else the error that ends the stream.
    async fn retry_delay(&mut self, failure: Failure) -> Result<Duration> {
        let (may_pass, error) = match failure {
            // A replica outlasts the gap between dropping a table and creating it again.
            Failure::Loading(error @ Error::InvalidRequest(_)) => {
                let has_started = self.steps.progress != Progress::NotStarted;
                (has_started && self.feed.purpose != Purpose::EveryStep, error)
            }
            Failure::Loading(error) => (error.is_retryable(), error),
            Failure::Reading(error, table) => {
                let (may_pass, error) = self.explain(error, &table).await;
                (may_pass, error.in_table(table.name()))
            }
        };
        let may_repeat = self.steps.progress != Progress::InStep || self.feed.may_discard;
        let needs_reload = matches!(error, Error::NeedsFullReload(_));
        if needs_reload && may_repeat && self.steps.place.start_reload(&error) {
            return Ok(Duration::ZERO);
        }
        let Some(delay) = self.delays.next().filter(|_| may_pass && may_repeat) else {
            return Err(error);
        };
        let delay = error.retry_delay(delay);
        tracing::warn!("retrying in {delay:.1?}: {error}");
        Ok(delay)
    }

    /// Whether a failure to read `table` may pass, and what it means. Expiry explains a lost file.
    async fn explain(&self, error: Error, table: &LoadedTable) -> (bool, Error) {
        if !matches!(error, Error::Damaged(_)) {
            return (error.is_retryable(), error);
        }
        let has_expired_since = self.feed.source.load(&self.state).await.is_ok_and(|now| {
            table.snapshots().iter().any(|snapshot| now.snapshot(snapshot.snapshot_id).is_none())
        });
        let place = &self.steps.place;
        let ids = place.cursor().into_iter().chain(&place.unfinished).map(|at| at.snapshot_id);
        match ids.flatten().find(|id| table.is_recalled(*id)) {
            Some(id) if !has_expired_since => {
                let cause = format!("snapshot {id} has expired, and a file is lost ({error})");
                (false, Error::needs_full_reload(cause).caused_by(error))
            }
            _ => (has_expired_since, error),
        }
    }
}
