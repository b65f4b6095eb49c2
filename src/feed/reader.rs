//! Runs a [`ChangeFeed`]: load the table, read the window from the cursor, and go round again
//! after a poll or a failure.
//!
//! No row is yielded twice without a `Discard`. Memory is one window's plan and [`HELD_BYTES`].

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Int32Array, RecordBatch};
use async_stream::try_stream;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use datafusion::prelude::SessionContext;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};

use super::cursor::fingerprint;
use super::resume::{check_columns, check_identity, check_not_ahead};
use super::{ChangeFeed, Cursor, FeedEvent, FeedStep};
use crate::exec::{Ordered, PlannedFeed};
use crate::model::{Bound, Dialect, Error, Result, Shape, one_of};
use crate::plan::{DeltaPlan, Step};
use crate::request::{BoundFeed, Bounds};
use crate::table::LoadedTable;

/// How much of a step is held back, so that it can be read again without the caller seeing it.
const HELD_BYTES: usize = 16 << 20;
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(60);

pub(super) struct FeedReader {
    /// Its cursor moves with each step.
    feed: ChangeFeed,
    ctx: SessionContext,
    started: bool,
    steps_ended: i32,
    /// Whether the caller has seen a `Begin` and not its `End`.
    mid_step: bool,
    /// Whether the last window led to an unfinished step's head, not to `to`.
    on_detour: bool,
    /// The delays left before giving up. Any progress restores them.
    delays: ExponentialBackoff,
}

/// A planned window whose rows are being read.
struct OpenWindow {
    plan: Arc<DeltaPlan>,
    bound: BoundFeed,
    rows: BoxStream<'static, Result<Ordered>>,
}

impl FeedReader {
    pub fn new(feed: ChangeFeed, ctx: SessionContext) -> Self {
        let delays = delays(&feed);
        FeedReader {
            feed,
            ctx,
            started: false,
            steps_ended: 0,
            mid_step: false,
            on_detour: false,
            delays,
        }
    }

    pub fn events(mut self) -> impl Stream<Item = Result<FeedEvent>> {
        try_stream! {
            if self.feed.poll_interval.is_some() && self.feed.source.is_frozen() {
                let problem = "one version of a table cannot be followed; name its folder, or use its catalog";
                Err(Error::invalid(problem).in_table(self.feed.source.name()))?;
            }
            loop {
                let (steps_before, mut table, mut failure) = (self.steps_ended, None, None);
                match self.feed.source.load(&self.ctx.state()).await {
                    Err(error) => failure = Some(error),
                    Ok(loaded) => {
                        let table = &*table.insert(loaded);
                        let mut events = self.catch_up(table).boxed();
                        while let Some(event) = events.next().await {
                            match event {
                                Ok(event) => yield event,
                                Err(error) => failure = Some(error.in_table(table.name())),
                            }
                        }
                    }
                }

                if let Some(error) = failure {
                    let delay = self.retry_delay(error, table.as_ref()).await?;
                    if std::mem::take(&mut self.mid_step) {
                        yield FeedEvent::Discard;
                    }
                    tokio::time::sleep(delay).await;
                } else if !self.on_detour {
                    let Some(interval) = self.feed.poll_interval else { break };
                    self.delays = delays(&self.feed);
                    if self.steps_ended == steps_before {
                        yield FeedEvent::Idle;
                        tokio::time::sleep(interval).await;
                    }
                }
            }
        }
    }

    /// How long to wait before going round again, or else `error`.
    async fn retry_delay(&mut self, error: Error, table: Option<&LoadedTable>) -> Result<Duration> {
        let may_pass = match (&error, table) {
            (Error::Damaged(_), Some(table)) => self.lost_snapshots_since(table).await,
            _ => error.is_retryable(),
        };
        let may_repeat = !self.mid_step || self.feed.may_discard;
        let Some(delay) = self.delays.next().filter(|_| may_pass && may_repeat) else {
            return Err(error);
        };
        tracing::warn!("retrying in {delay:.1?}: {error}");
        Ok(delay)
    }

    /// Whether snapshots of `table` have expired meanwhile, which explains a missing file.
    async fn lost_snapshots_since(&self, table: &LoadedTable) -> bool {
        self.feed.source.load(&self.ctx.state()).await.is_ok_and(|now| {
            table.snapshots().iter().any(|snapshot| now.snapshot(snapshot.snapshot_id).is_none())
        })
    }

    /// The steps from the cursor to `to` in `table`.
    fn catch_up(&mut self, table: &LoadedTable) -> impl Stream<Item = Result<FeedEvent>> {
        try_stream! {
            self.on_detour = false;
            let Some(mut window) = self.next_window(table).await? else { return };
            let plan = window.plan.clone();
            if !std::mem::replace(&mut self.started, true) {
                let start = self.cursor_at(table, plan.from, window.bound.schema_id());
                let cursor = self.feed.cursor.get_or_insert(start).clone();
                yield FeedEvent::Start { schema: window.bound.schema.clone(), cursor };
            }
            for (index, step) in plan.steps.iter().enumerate() {
                let cursor = self.cursor_after(table, &window, step);
                let mut held = vec![FeedEvent::Begin(FeedStep {
                    schema: window.bound.schema.clone(),
                    base_snapshot_id: step.base,
                    cursor: cursor.clone(),
                    steps_left: plan.steps.len() - index - 1,
                })];
                let (mut bytes, mut complete) = (0, false);
                while !complete {
                    match window.rows.try_next().await? {
                        Some(Ordered::Rows(batch)) => {
                            bytes += batch.get_array_memory_size();
                            held.push(FeedEvent::Rows(self.numbered(batch, step)?));
                        }
                        Some(Ordered::End { step }) if step == index => complete = true,
                        _ => Err(Error::bug("a step's rows did not end"))?,
                    }
                    if complete || bytes > HELD_BYTES {
                        self.mid_step = true;
                        for event in held.drain(..) {
                            yield event;
                        }
                    }
                }
                self.advance(cursor.clone());
                yield FeedEvent::End(cursor);
            }
        }
    }

    /// `None` when a poll shows from the metadata alone that there is nothing to read.
    async fn next_window(&mut self, table: &LoadedTable) -> Result<Option<OpenWindow>> {
        if let Some(cursor) = &self.feed.cursor {
            check_identity(cursor, table, &self.feed.options)?;
            check_not_ahead(cursor, table)?;
        }
        // A first step for another table or other options was meant for another replica.
        (self.feed.unfinished)
            .take_if(|next| check_identity(next, table, &self.feed.options).is_err());

        let at = self.feed.cursor.as_ref().map(|cursor| cursor.snapshot_id);
        let head = self.branch_head(table)?;
        if self.started && self.feed.unfinished.is_none() && at.is_some() && at == head {
            return Ok(None);
        }
        let from = at.map_or_else(|| self.feed.from.clone(), Bound::from);
        let to = if head == Some(None) { Bound::Open } else { self.feed.to.clone() };
        let bridge_back = at.is_some() && head.is_some();
        let window = self.open(table, from.clone(), to, None, bridge_back).await?;

        let Some(next) = self.feed.unfinished.clone() else { return Ok(Some(window)) };
        // With no cursor, that step began at the empty table, and a `from` overrules it.
        let overruled = at.is_none() && window.plan.from.is_some();
        let next_head = next.snapshot_id.filter(|id| !overruled && Some(*id) != window.plan.from);
        let Some(next_head) = next_head else {
            self.feed.unfinished = None;
            return Ok(Some(window));
        };
        check_not_ahead(&next, table)?;
        check_columns(&next, table, &window.bound)?;
        if window.plan.steps.first().is_some_and(|step| step.head == next_head) {
            return Ok(Some(window));
        }
        if table.snapshot(next_head).is_none() {
            return Err(Error::needs_full_reload(format!(
                "the step to snapshot {next_head} was begun and not finished, and has expired"
            )));
        }
        // The replica may hold any part of that step, so only its head is a known state. A
        // step short of that would take its place as the unfinished one.
        let schema_id = window.bound.schema_id();
        drop(window);
        self.on_detour = true;
        self.open(table, from, next_head.into(), Some(schema_id), true).await.map(Some)
    }

    /// If `to` is a branch, its snapshot; `main` has none in an empty table.
    fn branch_head(&self, table: &LoadedTable) -> Result<Option<Option<i64>>> {
        let name = match &self.feed.to {
            Bound::Open => "main",
            Bound::Named(name) => name,
            _ => "",
        };
        if name == "main" {
            return Ok(Some(table.current_snapshot().map(|snapshot| snapshot.snapshot_id)));
        }
        let branches = || table.refs().filter(|(_, reference)| reference.is_branch());
        match branches().find(|(branch, _)| *branch == name) {
            Some((_, branch)) => Ok(Some(Some(branch.snapshot_id))),
            None if self.feed.poll_interval.is_none() => Ok(None),
            None => Err(Error::invalid(format!(
                "only a branch can be followed, and {} is not one; {}",
                self.feed.to,
                one_of(name, branches().map(|(branch, _)| branch))
            ))),
        }
    }

    /// With `bridge_back`, a `to` that is an ancestor of `from` is a rollback, not a mistake.
    async fn open(
        &self,
        table: &LoadedTable,
        from: Bound,
        to: Bound,
        schema_id: Option<i32>,
        bridge_back: bool,
    ) -> Result<OpenWindow> {
        let net = self.feed.options.net || self.on_detour;
        let (state, options) = (self.ctx.state(), self.feed.options.clone().with_net(net));
        let bounds = Bounds { from, to, may_rewind: bridge_back };
        let bound =
            BoundFeed::bind(&state, table.clone().into(), table, bounds, options, schema_id)
                .await?;
        if let Some(cursor) = &self.feed.cursor {
            check_columns(cursor, table, &bound)?;
        }
        let (query, window) = (bound.query(&state, None, &[], None)?, bound.window(table).await?);
        let planned = PlannedFeed::new(query, &window, &state.task_ctx(), false).await?;
        let (plan, rows) = planned.in_apply_order(state.task_ctx())?;
        Ok(OpenWindow { plan: Arc::new(plan), bound, rows })
    }

    fn cursor_at(&self, table: &LoadedTable, snapshot_id: Option<i64>, schema_id: i32) -> Cursor {
        let snapshot = snapshot_id.and_then(|id| table.snapshot(id));
        Cursor {
            version: Cursor::VERSION,
            table_uuid: table.uuid().map(str::to_owned),
            snapshot_id,
            sequence_number: snapshot.map_or(0, |snapshot| snapshot.sequence_number),
            timestamp_ms: snapshot.map_or(0, |snapshot| snapshot.timestamp_ms),
            schema_id,
            options_fingerprint: fingerprint(&self.feed.options),
            fell_back: Vec::new(),
        }
    }

    fn cursor_after(&self, table: &LoadedTable, window: &OpenWindow, step: &Step) -> Cursor {
        let fallbacks = window.plan.fell_back.iter().chain(&step.fell_back);
        Cursor {
            fell_back: fallbacks.map(ToString::to_string).collect(),
            ..self.cursor_at(table, Some(step.head), window.bound.schema_id())
        }
    }

    fn advance(&mut self, cursor: Cursor) {
        self.feed.unfinished.take_if(|next| next.snapshot_id == cursor.snapshot_id);
        self.feed.cursor = Some(cursor);
        self.steps_ended = self.steps_ended.wrapping_add(1);
        self.mid_step = false;
        self.delays = delays(&self.feed);
    }

    /// Each window counts its steps from 0; the stream's count runs on, so it stays a sort key.
    fn numbered(&self, batch: RecordBatch, step: &Step) -> Result<RecordBatch> {
        let name = match (self.feed.options.shape, self.feed.options.dialect) {
            _ if step.ordinal == self.steps_ended => return Ok(batch),
            (Shape::Events, _) => "ordinal",
            (Shape::Rows, Dialect::Iceberg) => "_change_ordinal",
            (Shape::Rows, Dialect::Spark) => return Ok(batch),
        };
        let (schema, mut columns, rows) = batch.into_parts();
        columns[schema.index_of(name)?] = Arc::new(Int32Array::from_value(self.steps_ended, rows));
        Ok(RecordBatch::try_new(schema, columns)?)
    }
}

fn delays(feed: &ChangeFeed) -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(feed.first_retry_delay)
        .with_max_delay(LONGEST_RETRY_DELAY)
        .with_max_times(feed.retries)
        .build()
}
