//! Runs a [`ChangeFeed`]: load the table, read the window from the cursor, and go round again
//! after a poll or a failure.
//!
//! No row is yielded twice without a `Discard`. Memory is one window's plan and [`HELD_BYTES`].

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Int32Array, RecordBatch};
use async_stream::try_stream;
use backon::ExponentialBackoff;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::prelude::SessionContext;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use itertools::Itertools;

use super::change_feed::ChangeFeed;
use super::cursor::{Cursor, fingerprint};
use super::event::{FeedEvent, FeedStep};
use super::head::Head;
use super::open_window::{OpenWindow, WindowOpener};
use super::resume::{
    another_table, check_not_ahead, check_version, is_of_table, options_in_schema, other_options,
};
use super::schema_changes::{changes_since, check_accepted};
use crate::exec::{FollowerCache, Ordered};
use crate::model::{Bound, ChangesOptions, Error, Label, Result, printable, relabelled};
use crate::plan::Step;
use crate::request::{Bounds, Window};
use crate::storage::Caches;
use crate::table::LoadedTable;

/// How much of a step is held back, so that it can be read again without the caller seeing it.
const HELD_BYTES: usize = 16 << 20;

impl ChangeFeed {
    /// Runs the feed with the stores, memory pool and caches of `ctx`. An error ends the stream.
    pub fn stream(self, ctx: &SessionContext) -> BoxStream<'static, Result<FeedEvent>> {
        Box::pin(FeedReader::new(self, ctx.state()).events())
    }

    /// Makes it start from the empty table, and returns the cursor that it had.
    fn forget_start(&mut self) -> Option<Cursor> {
        (self.from, self.unfinished) = (Bound::Open, None);
        self.cursor.take()
    }
}

struct FeedReader {
    /// Its cursor moves with each step.
    feed: ChangeFeed,
    state: SessionState,
    task: Arc<TaskContext>,
    started: bool,
    /// The `_change_ordinal` of the next step.
    ordinal: i32,
    /// Whether the caller has seen a `Begin` and not its `End`.
    mid_step: bool,
    /// Whether the last window led to an unfinished step's head, not to `to`.
    on_detour: bool,
    /// Whether the next step replaces the replica.
    is_reloading: bool,
    /// The cursor that a reload left behind, which still says what the options' names mean.
    replaced_cursor: Option<Cursor>,
    /// The delays left before giving up. Any progress restores them.
    delays: ExponentialBackoff,
}

impl FeedReader {
    fn new(mut feed: ChangeFeed, mut state: SessionState) -> Self {
        let replaced_cursor = if feed.must_reload { feed.forget_start() } else { None };
        // A session without caches would otherwise get new ones at every poll.
        let caches = Caches::of(state.config());
        state.config_mut().set_extension(caches);
        if feed.poll_interval.is_some() && feed.disk_cache_bytes > 0 {
            let cache = FollowerCache::new(feed.disk_cache_bytes, &state.task_ctx());
            state.config_mut().set_extension(Arc::new(cache));
        }
        FeedReader {
            task: state.task_ctx(),
            state,
            started: false,
            ordinal: feed.first_ordinal,
            mid_step: false,
            on_detour: false,
            replaced_cursor,
            is_reloading: feed.may_reload && feed.cursor.is_none() && feed.from == Bound::Open,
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
                let (ordinal_before, mut table, mut failure) = (self.ordinal, None, None);
                match self.feed.source.load(&self.state).await {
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
                    self.delays = self.feed.retry_delays(self.feed.retries);
                    if self.ordinal == ordinal_before {
                        yield FeedEvent::Idle;
                        tokio::time::sleep(interval).await;
                    }
                }
            }
        }
    }

    /// How long to wait before going round again, or else `error`.
    async fn retry_delay(&mut self, error: Error, table: Option<&LoadedTable>) -> Result<Duration> {
        let may_repeat = !self.mid_step || self.feed.may_discard;
        if matches!(error, Error::NeedsFullReload(_)) && may_repeat && self.start_reload(&error) {
            return Ok(Duration::ZERO);
        }
        let may_pass = match (&error, table) {
            (Error::Damaged(_), Some(table)) => self.lost_snapshots_since(table).await,
            // A replica outlasts the gap between dropping a table and creating it again.
            (Error::InvalidRequest(_), None) => self.started && self.feed.is_for_replica,
            _ => error.is_retryable(),
        };
        let Some(delay) = self.delays.next().filter(|_| may_pass && may_repeat) else {
            return Err(error);
        };
        let delay = error.retry_delay(delay);
        tracing::warn!("retrying in {delay:.1?}: {error}");
        Ok(delay)
    }

    /// Starts again from the empty table, if the caller can. A wrong `from` stays an error.
    fn start_reload(&mut self, reason: &dyn std::fmt::Display) -> bool {
        if !self.feed.may_reload || self.feed.cursor.is_none() || self.is_reloading {
            return false;
        }
        tracing::warn!("reloading the whole table: {reason}");
        self.replaced_cursor = self.feed.forget_start();
        self.is_reloading = true;
        true
    }

    /// Whether snapshots of `table` have expired meanwhile, which explains a missing file.
    async fn lost_snapshots_since(&self, table: &LoadedTable) -> bool {
        self.feed.source.load(&self.state).await.is_ok_and(|now| {
            table.snapshots().iter().any(|snapshot| now.snapshot(snapshot.snapshot_id).is_none())
        })
    }

    /// The steps from the cursor to `to` in `table`.
    fn catch_up(&mut self, table: &LoadedTable) -> impl Stream<Item = Result<FeedEvent>> {
        try_stream! {
            self.on_detour = false;
            let Some(mut window) = self.next_window(table).await? else { return };
            let plan = window.part.plan.clone();
            let start = self.cursor_at(table, plan.from, window.bound.schema_id());
            if !std::mem::replace(&mut self.started, true) {
                let cursor = self.feed.cursor.clone().unwrap_or(start.clone());
                if !self.is_reloading {
                    self.feed.cursor = Some(cursor.clone());
                }
                yield FeedEvent::Start { schema: window.schema.clone(), cursor };
            }
            if plan.steps.is_empty() && (self.is_reloading || self.lacks_schema(start.schema_id)) {
                yield FeedEvent::Begin(self.describe(table, &mut window, plan.from, &start, 0)?);
                self.advance(start.clone());
                yield FeedEvent::End(start);
            }
            loop {
                let mut events = self.deliver(table, &mut window).boxed();
                while let Some(event) = events.try_next().await? {
                    yield event;
                }
                drop(events);
                let Some(rest) = window.part.rest.take() else { break };
                window.part = rest.await?;
            }
        }
    }

    /// The steps of the window's current part.
    fn deliver(
        &mut self,
        table: &LoadedTable,
        window: &mut OpenWindow,
    ) -> impl Stream<Item = Result<FeedEvent>> {
        try_stream! {
            let plan = window.part.plan.clone();
            for (index, step) in plan.steps.iter().enumerate() {
                let cursor = self.cursor_after(table, window, step);
                let steps_left = plan.steps.len() - index - 1 + window.part.steps_after;
                let described = self.describe(table, window, step.base, &cursor, steps_left)?;
                let mut held = vec![FeedEvent::Begin(described)];
                let (mut bytes, mut complete) = (0, false);
                while !complete {
                    match window.part.rows.try_next().await? {
                        Some(Ordered::Rows(batch)) => {
                            bytes += batch.get_array_memory_size();
                            held.push(FeedEvent::Rows(self.labelled(&batch, window, step)?));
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

    fn describe(
        &self,
        table: &LoadedTable,
        window: &mut OpenWindow,
        base_snapshot_id: Option<i64>,
        cursor: &Cursor,
        steps_left: usize,
    ) -> Result<FeedStep> {
        let schema_changes = std::mem::take(&mut window.schema_changes);
        if !schema_changes.is_empty() {
            let news = format!(
                "{}: the schema changed: {}",
                table.name(),
                schema_changes.iter().format(", ")
            );
            tracing::warn!("{}", printable(&news));
        }
        let table_schema = table.schema(cursor.schema_id)?;
        Ok(FeedStep {
            table: table.name().to_owned(),
            schema: window.schema.clone(),
            columns: window.bound.output.columns.clone(),
            key_field_ids: window.key_field_ids.clone(),
            identifier_field_ids: table_schema.identifier_field_ids().sorted().collect(),
            schema_changes,
            is_reload: self.is_reloading,
            base_snapshot_id,
            cursor: cursor.clone(),
            steps_left,
        })
    }

    /// Whether a replica needs a step for this schema alone.
    fn lacks_schema(&self, schema_id: i32) -> bool {
        self.feed.is_for_replica
            && self.feed.cursor.as_ref().is_some_and(|cursor| cursor.schema_id != schema_id)
    }

    /// `None` when a poll shows from the metadata alone that there is nothing to read.
    async fn next_window(&mut self, table: &LoadedTable) -> Result<Option<OpenWindow>> {
        self.check_cursor(table)?;
        let at = self.feed.cursor.as_ref().map(|cursor| cursor.snapshot_id);
        let head = Head::of(&self.feed, table)?;
        let is_at_head =
            at.map(Head::At) == Some(head) && !self.lacks_schema(table.current_schema_id());
        if self.started && self.feed.unfinished.is_none() && is_at_head {
            return Ok(None);
        }
        let bounds = Bounds {
            from: at.map_or_else(|| self.feed.from.clone(), Bound::from),
            to: if head == Head::At(None) { Bound::Open } else { self.feed.to.clone() },
            // From a cursor, a branch that stands before it was rolled back.
            may_rewind: at.is_some() && head != Head::NoBranch,
        };
        let schema_id = match head {
            Head::At(_) => table.current_schema_id(),
            Head::NoBranch => {
                let only_to = Bounds { from: Bound::Open, ..bounds.clone() };
                let net = self.feed.options.clone().with_net(true);
                Window::resolve(table, &only_to, &net).await?.schema_id
            }
        };
        let schema_id = self.feed.pinned_schema_id.unwrap_or(schema_id);
        let mut options = self.options_in(table, schema_id)?;
        options.net |= self.is_reloading;
        if self.feed.is_for_replica {
            return self
                .opener(table)
                .open_for_replica(bounds, &options, schema_id)
                .await
                .map(Some);
        }
        let window = self.opener(table).open(bounds.clone(), options.clone(), None).await?;

        let Some(next) = self.feed.unfinished.clone() else { return Ok(Some(window)) };
        // With no cursor, that step began at the empty table, and a `from` or a reload overrules it.
        let overruled = at.is_none() && (window.part.plan.from.is_some() || self.is_reloading);
        let next_head =
            next.snapshot_id.filter(|id| !overruled && Some(*id) != window.part.plan.from);
        let Some(next_head) = next_head else {
            self.feed.unfinished = None;
            return Ok(Some(window));
        };
        check_not_ahead(&next, table)?;
        let accepted = self.feed.accepted_schema;
        let changes = changes_since(&next, table, &window.bound, &self.feed.options, accepted)?;
        check_accepted(&changes, &next, table, &window.bound, accepted)?;
        if window.part.plan.steps.first().is_some_and(|step| step.head == next_head) {
            return Ok(Some(window));
        }
        if table.snapshot(next_head).is_none() {
            return Err(Error::needs_full_reload(format!(
                "the step to snapshot {next_head} was begun and not finished, and has expired"
            )));
        }
        // The replica may hold any part of that step, so only its head is a known state. A
        // step short of that would take its place as the unfinished one.
        drop(window);
        self.on_detour = true;
        let detour = Bounds { to: next_head.into(), may_rewind: true, ..bounds };
        self.opener(table).open(detour, options.with_net(true), Some(schema_id)).await.map(Some)
    }

    fn check_cursor(&mut self, table: &LoadedTable) -> Result<()> {
        // A first step for another table was meant for another replica.
        (self.feed.unfinished)
            .take_if(|next| check_version(next).is_err() || !is_of_table(next, table));
        let Some(cursor) = &self.feed.cursor else { return Ok(()) };
        check_version(cursor)?;
        if is_of_table(cursor, table) {
            return check_not_ahead(cursor, table);
        }
        let error = another_table(cursor, table);
        let reason = format!("{}: it was dropped and created again", printable(table.name()));
        if self.start_reload(&reason) { Ok(()) } else { Err(error) }
    }

    /// The options, with the names that the schema `schema_id` has for the columns that they mean.
    fn options_in(&mut self, table: &LoadedTable, schema_id: i32) -> Result<ChangesOptions> {
        let (given, schema) = (&self.feed.options, table.schema(schema_id)?);
        let translated = |cursor| options_in_schema(given, cursor, table, &schema);
        let as_unfinished = self.feed.unfinished.as_ref().map(translated).transpose()?.flatten();
        let as_cursor = match &self.feed.cursor {
            Some(cursor) => {
                Some(translated(cursor)?.ok_or_else(|| other_options(self.feed.is_for_replica))?)
            }
            // Where a name has passed to another column, a reload takes that one.
            None => (self.replaced_cursor.as_ref())
                .filter(|cursor| is_of_table(cursor, table))
                .and_then(|cursor| translated(cursor).ok()?),
        };
        // A first step with other options was meant for another replica.
        if as_unfinished.is_none() {
            self.feed.unfinished = None;
        }
        Ok(as_cursor.or(as_unfinished).unwrap_or_else(|| given.clone()))
    }

    fn opener<'a>(&'a self, table: &'a LoadedTable) -> WindowOpener<'a> {
        WindowOpener { feed: &self.feed, state: &self.state, task: &self.task, table }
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
        let fallbacks = window.part.plan.fell_back.iter().chain(&step.fell_back);
        Cursor {
            fell_back: fallbacks.map(ToString::to_string).collect(),
            ..self.cursor_at(table, Some(step.head), window.bound.schema_id())
        }
    }

    fn advance(&mut self, cursor: Cursor) {
        self.feed.unfinished.take_if(|next| next.snapshot_id == cursor.snapshot_id);
        self.feed.cursor = Some(cursor);
        self.ordinal = self.ordinal.wrapping_add(1);
        self.mid_step = false;
        self.is_reloading = false;
        self.delays = self.feed.retry_delays(self.feed.retries);
    }

    /// Adds the field ids and the stream's ordinal. Each window counts its steps from 0, but the
    /// stream's count runs on, so that it stays a sort key.
    fn labelled(
        &self,
        batch: &RecordBatch,
        window: &OpenWindow,
        step: &Step,
    ) -> Result<RecordBatch> {
        let batch = relabelled(batch, &window.schema)?;
        let position = window.bound.output.position(Label::Ordinal);
        let Some(position) = position.filter(|_| step.ordinal != self.ordinal) else {
            return Ok(batch);
        };
        let (schema, mut columns, rows) = batch.into_parts();
        columns[position] = Arc::new(Int32Array::from_value(self.ordinal, rows));
        Ok(RecordBatch::try_new(schema, columns)?)
    }
}
