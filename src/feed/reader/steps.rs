//! Turns the rows of an open window into events, and keeps track of what the caller has seen.
//!
//! Memory is [`HELD_BYTES`] of one step.

use std::sync::Arc;

use arrow::array::{Int32Array, RecordBatch};
use async_stream::try_stream;
use futures::{Stream, TryStreamExt};
use itertools::Itertools;

use super::next_window::lacks_schema;
use super::open_window::OpenWindow;
use super::place::Place;
use crate::exec::Ordered;
use crate::feed::change_feed::ChangeFeed;
use crate::feed::cursor::Cursor;
use crate::feed::event::{FeedEvent, FeedStep};
use crate::model::{Error, Result, printable, relabelled};
use crate::plan::Step;
use crate::table::LoadedTable;

/// How much of a step is held back, so that it can be read again without the caller seeing it.
const HELD_BYTES: usize = 16 << 20;

/// What the caller has been given.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Progress {
    /// Not even `Start`.
    NotStarted,
    BetweenSteps,
    /// A `Begin` without its `End`, which only a `Discard` takes back.
    InStep,
}

/// The state that outlasts a window.
pub(super) struct Steps {
    pub place: Place,
    pub progress: Progress,
    /// The `_change_ordinal` of the next step.
    pub ordinal: i32,
}

impl Steps {
    /// The events of `window`, which is one of `table`.
    pub fn of_window(
        &mut self,
        feed: &ChangeFeed,
        table: &LoadedTable,
        mut window: OpenWindow,
    ) -> impl Stream<Item = Result<FeedEvent>> {
        try_stream! {
            let schema_id = window.bound.schema_id();
            let start = Cursor::at(table, window.part.plan.from, schema_id, &feed.options);
            if self.progress == Progress::NotStarted {
                self.progress = Progress::BetweenSteps;
                yield FeedEvent::Start { schema: window.schema.clone(), cursor: self.place.pin(&start) };
            }
            let needs_a_step = self.place.is_reloading() || lacks_schema(feed, &self.place, schema_id);
            if window.part.plan.steps.is_empty() && needs_a_step {
                yield FeedEvent::Begin(self.describe(table, &mut window, start.snapshot_id, &start, 0)?);
                yield self.end(start);
            }
            loop {
                let plan = window.part.plan.clone();
                for (index, step) in plan.steps.iter().enumerate() {
                    let fallbacks = plan.fell_back.iter().chain(&step.fell_back);
                    let mut cursor = Cursor::at(table, Some(step.head), schema_id, &feed.options);
                    cursor.fell_back = fallbacks.map(ToString::to_string).collect();
                    let steps_left = plan.steps.len() - index - 1 + window.part.steps_after;
                    let described = self.describe(table, &mut window, step.base, &cursor, steps_left)?;
                    let (mut held, mut bytes) = (vec![FeedEvent::Begin(described)], 0);
                    loop {
                        let batch = next_rows(&mut window, index).await?;
                        if let Some(batch) = &batch {
                            bytes += batch.get_array_memory_size();
                            held.push(FeedEvent::Rows(self.labelled(batch, &window, step)?));
                        }
                        if batch.is_none() || bytes > HELD_BYTES {
                            self.progress = Progress::InStep;
                            for event in held.drain(..) {
                                yield event;
                            }
                        }
                        if batch.is_none() {
                            break;
                        }
                    }
                    yield self.end(cursor);
                }
                let Some(rest) = window.part.rest.take() else { break };
                window.part = rest.await?;
            }
        }
    }

    fn end(&mut self, cursor: Cursor) -> FeedEvent {
        self.place.advance(cursor.clone());
        self.ordinal = self.ordinal.wrapping_add(1);
        self.progress = Progress::BetweenSteps;
        FeedEvent::End(cursor)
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
            let changes = schema_changes.iter().format(", ");
            let news = format!("{}: the schema changed: {changes}", table.name());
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
            is_reload: self.place.is_reloading(),
            base_snapshot_id,
            cursor: cursor.clone(),
            steps_left,
        })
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
        let Some(position) = window.ordinal_at.filter(|_| step.ordinal != self.ordinal) else {
            return Ok(batch);
        };
        let (schema, mut columns, rows) = batch.into_parts();
        columns[position] = Arc::new(Int32Array::from_value(self.ordinal, rows));
        Ok(RecordBatch::try_new(schema, columns)?)
    }
}

/// More rows of the step at `index` of the window's current part; `None` at its end.
async fn next_rows(window: &mut OpenWindow, index: usize) -> Result<Option<RecordBatch>> {
    match window.part.rows.try_next().await? {
        Some(Ordered::Rows(batch)) => Ok(Some(batch)),
        Some(Ordered::End { step }) if step == index => Ok(None),
        _ => Err(Error::bug("a step's rows did not end")),
    }
}
