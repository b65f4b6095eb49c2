//! The delivery loop: reads a feed from a sink's cursor, which moves only with a whole step.

use std::pin::pin;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use datafusion::prelude::SessionContext;
use futures::future::{BoxFuture, Either, pending, select};
use futures::{FutureExt, TryStreamExt};

use super::destination::Sink;
use crate::feed::{ChangeFeed, Cursor, FeedEvent, Reloads};
use crate::model::{Bound, Error, Result, printable};

/// Delivers a [`ChangeFeed`] to a [`Sink`], from the sink's cursor if it has one.
pub struct Delivery {
    feed: ChangeFeed,
    merges_steps: bool,
    sink_retries: usize,
    stop: BoxFuture<'static, ()>,
    report: Box<dyn FnMut(&CommitReport) + Send>,
    report_idle: Box<dyn FnMut() + Send>,
    /// The sink's cursor.
    committed: Option<Cursor>,
    transaction: Option<Transaction>,
    /// When the reading of the next step starts.
    reads_from: Instant,
    /// Failures since the sink last worked.
    failures: usize,
}

/// How a [`Delivery`] ended without an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// The sink has the whole window.
    Complete,
    /// It was asked to stop, and did so between two commits of the sink.
    Stopped,
}

/// What one commit of a sink held.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CommitReport {
    /// Where the sink now stands.
    pub cursor: Cursor,
    /// How many steps it held: one, unless they are merged.
    pub steps: usize,
    /// How many rows or events they had.
    pub rows: u64,
    /// How many more steps are known to follow.
    pub steps_left: usize,
    /// The time that reading and delivering them took, without the wait for a poll.
    pub elapsed: Duration,
    /// The time since the table's writer committed the last step.
    pub lag: Duration,
}

impl CommitReport {
    /// For a commit that has just been made, after which no step is known.
    pub(super) fn new(cursor: Cursor, steps: usize, rows: u64, started: Instant) -> Self {
        let written_at =
            u64::try_from(cursor.timestamp_ms).ok().filter(|_| cursor.snapshot_id.is_some());
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let lag =
            written_at.map_or(Duration::ZERO, |ms| now.saturating_sub(Duration::from_millis(ms)));
        CommitReport { cursor, steps, rows, steps_left: 0, elapsed: started.elapsed(), lag }
    }
}

/// What the sink has been given since its last commit.
struct Transaction {
    started: Instant,
    steps: usize,
    rows: u64,
    steps_left: usize,
    /// The cursor after its last step; `None` within a step.
    end: Option<Cursor>,
}

/// Why a pass over the feed ended early.
enum Failure {
    /// The stream has used its own retries.
    Feed(Error),
    Sink(Error),
    /// The stream goes back one step, but the sink can only go back to its last commit.
    LostMergedSteps,
}

impl Delivery {
    /// One commit for each step of `feed`, with no retries of the sink.
    pub fn new(feed: impl Into<ChangeFeed>) -> Self {
        Delivery {
            feed: feed.into(),
            merges_steps: false,
            sink_retries: 0,
            stop: pending().boxed(),
            report: Box::new(|_| {}),
            report_idle: Box::new(|| {}),
            committed: None,
            transaction: None,
            reads_from: Instant::now(),
            failures: 0,
        }
    }

    /// Gives a sink that [can abort](Sink::can_abort) all known steps in one transaction.
    pub fn with_merged_steps(mut self) -> Self {
        self.merges_steps = true;
        self
    }

    /// Retries a sink's [retryable](Error::is_retryable) error up to `times` in a row, with the
    /// feed's delays.
    pub fn with_sink_retries(mut self, times: usize) -> Self {
        self.sink_retries = times;
        self
    }

    /// Ends once `stop` is ready: at once if the sink can abort, and else after the current step.
    /// A call of the sink is never cancelled.
    pub fn with_stop(mut self, stop: impl Future<Output = ()> + Send + 'static) -> Self {
        self.stop = stop.boxed();
        self
    }

    /// Calls `report` after each commit of steps.
    pub fn with_reports(mut self, report: impl FnMut(&CommitReport) + Send + 'static) -> Self {
        self.report = Box::new(report);
        self
    }

    /// Calls `report` after each poll that finds nothing new.
    pub fn with_idle_reports(mut self, report: impl FnMut() + Send + 'static) -> Self {
        self.report_idle = Box::new(report);
        self
    }

    /// Runs the feed with the stores, memory pool and caches of `ctx`, and then closes `sink`.
    pub async fn run(mut self, ctx: &SessionContext, sink: &mut dyn Sink) -> Result<Ending> {
        self.feed.may_discard = sink.can_abort();
        self.merges_steps &= sink.can_abort();
        let outcome = self.deliver(ctx, sink).await;
        let is_complete = match &outcome {
            Ok(Ending::Stopped) => self.feed.poll_interval.is_some(),
            Ok(Ending::Complete) | Err(Error::SchemaChanged { .. }) => true,
            Err(_) => false,
        };
        let closed = sink.close(is_complete).await;
        if is_complete {
            closed.and(outcome)
        } else {
            outcome.and_then(|ending| closed.map(|()| ending))
        }
    }

    async fn deliver(&mut self, ctx: &SessionContext, sink: &mut dyn Sink) -> Result<Ending> {
        loop {
            let outcome = self.pass(ctx, sink).await;
            let is_torn = self.transaction.is_some() && !sink.can_abort();
            if self.transaction.take().is_some()
                && let Err(error) = sink.abort().await
            {
                // Nothing was committed either way, and the first failure says more.
                tracing::debug!("cannot abort: {error}");
            }
            let (error, retries) = match outcome {
                Ok(ending) => return Ok(ending),
                Err(Failure::Sink(Error::NeedsFullReload(reason)))
                    if self.feed.reloads == Reloads::WhenNeeded && !is_torn =>
                {
                    let table = printable(self.feed.source.name());
                    tracing::warn!("reloading the whole table: {table}: {reason}");
                    self.feed.reloads = Reloads::First;
                    continue;
                }
                Err(Failure::Sink(error)) if error.is_retryable() && !is_torn => {
                    (error.in_table(self.feed.source.name()), self.sink_retries)
                }
                Err(Failure::Feed(error) | Failure::Sink(error)) => return Err(error),
                Err(Failure::LostMergedSteps) => {
                    let error = Error::unavailable("reading failed within a transaction");
                    (error.in_table(self.feed.source.name()), self.feed.retries)
                }
            };
            let Some(delay) = self.feed.retry_delays(retries).nth(self.failures) else {
                return Err(error);
            };
            self.failures += 1;
            let delay = error.retry_delay(delay);
            tracing::warn!("retrying in {delay:.1?}: {error}");
            if self.unless_stopped(tokio::time::sleep(delay)).await.is_none() {
                return Ok(Ending::Stopped);
            }
        }
    }

    /// One stream, from where the sink stands.
    async fn pass(&mut self, ctx: &SessionContext, sink: &mut dyn Sink) -> Result<Ending, Failure> {
        let stored = sink.cursor().await.map_err(Failure::Sink)?;
        let mut feed = self.feed.clone();
        feed.cursor = stored.committed.clone().or(feed.cursor);
        feed.unfinished = stored.unfinished.or(feed.unfinished);
        let has_unfinished = feed.unfinished.is_some();
        self.committed = stored.committed;
        self.reads_from = Instant::now();
        let mut events = feed.stream(ctx);
        loop {
            let event = if self.transaction.is_some() && !sink.can_abort() {
                Some(events.try_next().await)
            } else {
                self.unless_stopped(events.try_next()).await
            };
            let Some(event) = event else { return Ok(Ending::Stopped) };
            match event.map_err(Failure::Feed)? {
                Some(FeedEvent::Discard)
                    if self.transaction.as_ref().is_some_and(|open| open.steps > 1) =>
                {
                    return Err(Failure::LostMergedSteps);
                }
                Some(event) => {
                    self.apply(event, has_unfinished, sink).await.map_err(Failure::Sink)?
                }
                None => {
                    self.commit(sink).await.map_err(Failure::Sink)?;
                    return Ok(Ending::Complete);
                }
            }
        }
    }

    async fn unless_stopped<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        match select(&mut self.stop, pin!(work)).await {
            Either::Left(_) => None,
            Either::Right((done, _)) => Some(done),
        }
    }

    async fn apply(
        &mut self,
        event: FeedEvent,
        has_unfinished: bool,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let outside_a_step = || Error::bug("a stream went on outside a step");
        match event {
            FeedEvent::Start { schema, cursor } => {
                sink.start(&schema).await?;
                // Pins a `from` that moves, such as `main`, before there is any step. An unfinished
                // step from the empty table still comes first.
                let is_overruled = has_unfinished && cursor.snapshot_id.is_none();
                if self.committed.is_none() && self.feed.from != Bound::Open && !is_overruled {
                    sink.commit(None, &cursor).await?;
                    self.committed = Some(cursor);
                }
            }
            FeedEvent::Begin(step) => {
                let (started, steps, rows) = match &self.transaction {
                    Some(open) => (open.started, open.steps + 1, open.rows),
                    None => (self.reads_from, 1, 0),
                };
                let steps_left = step.steps_left;
                self.transaction =
                    Some(Transaction { started, steps, rows, steps_left, end: None });
                sink.begin(&step).await?;
            }
            FeedEvent::Rows(rows) => {
                self.transaction.as_mut().ok_or_else(outside_a_step)?.rows +=
                    rows.num_rows() as u64;
                sink.write(&rows).await?;
            }
            FeedEvent::Discard => {
                self.transaction = None;
                sink.abort().await?;
            }
            FeedEvent::End(cursor) => {
                let open = self.transaction.as_mut().ok_or_else(outside_a_step)?;
                open.end = Some(cursor);
                if !self.merges_steps || open.steps_left == 0 {
                    self.commit(sink).await?;
                }
            }
            FeedEvent::Idle => {
                // The steps that a transaction waited for may have been rolled back.
                self.commit(sink).await?;
                sink.idle().await?;
                (self.report_idle)();
                tracing::debug!("waiting for a commit");
                let now = Instant::now();
                let next_poll = self.feed.poll_interval.and_then(|wait| now.checked_add(wait));
                self.reads_from = next_poll.unwrap_or(now);
                self.failures = 0;
            }
        }
        Ok(())
    }

    /// Commits the open transaction, if there is one.
    async fn commit(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let Some(open) = &self.transaction else { return Ok(()) };
        let cursor = open.end.clone().ok_or_else(|| Error::bug("a step did not end"))?;
        sink.commit(self.committed.as_ref(), &cursor).await?;
        let report = CommitReport {
            steps_left: open.steps_left,
            ..CommitReport::new(cursor, open.steps, open.rows, open.started)
        };
        (self.report)(&report);
        self.feed.first_ordinal = self.feed.first_ordinal.wrapping_add(report.steps as i32);
        self.feed.reloads = self.feed.reloads.min(Reloads::WhenNeeded);
        self.committed = Some(report.cursor);
        self.transaction = None;
        self.reads_from = Instant::now();
        self.failures = 0;
        Ok(())
    }
}
