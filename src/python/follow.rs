//! A feed step by step, and its cursor, which crosses to Python as JSON.

use std::path::PathBuf;

use datafusion::error::DataFusionError;
use datafusion_iceberg_changes as library;
use datafusion_iceberg_changes::{
    AcceptSchema, ChangeFeed, Cursor, Error, FIRST_RETRY_DELAY, FeedEvent, FeedStep, Result,
    parse_size,
};
use futures::TryStreamExt;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::engine::{Held, wait};
use crate::errors::{invalid, raised, to_json};
use crate::rows::Rows;
use crate::session::Session;
use crate::source::Events;
use crate::spool::SpoolWriter;
use crate::table::{Options, Table, poll_interval};

fn parse_cursor(json: &str) -> Result<Cursor> {
    serde_json::from_str(json).map_err(|error| {
        invalid(format!("that is not a cursor ({error}); pass what `step.cursor` gave"))
    })
}

fn write_cursor(cursor: &Cursor) -> Result<String> {
    to_json(serde_json::to_string(cursor))
}

/// A cursor's file, which is locked until `close`.
#[pyclass(module = "iceberg_changes._native")]
pub struct CursorFile(Option<library::CursorFile>);

impl CursorFile {
    fn file(&mut self) -> Result<&mut library::CursorFile> {
        self.0.as_mut().ok_or_else(|| invalid("the cursor's file is closed"))
    }
}

#[pymethods]
impl CursorFile {
    #[new]
    fn new(
        py: Python<'_>,
        session: &Session,
        table: Table,
        end: Option<&str>,
        path: PathBuf,
    ) -> PyResult<Self> {
        wait(py, async {
            let file = library::CursorFile::open(path)?;
            Ok(CursorFile(Some(file.with_source(&table.source(session)?, &end.into()))))
        })
    }

    fn cursor(&mut self, py: Python<'_>) -> PyResult<Option<String>> {
        wait(py, async { self.file()?.cursor().map(write_cursor).transpose() })
    }

    fn has_unfinished_step(&mut self, py: Python<'_>) -> PyResult<bool> {
        wait(py, async { Ok(self.file()?.unfinished().is_some()) })
    }

    fn begin(&mut self, py: Python<'_>, next: &str) -> PyResult<()> {
        wait(py, async { self.file()?.begin(&parse_cursor(next)?) })
    }

    fn commit(&mut self, py: Python<'_>, next: &str) -> PyResult<()> {
        wait(py, async { self.file()?.commit(&parse_cursor(next)?) })
    }

    fn close(&mut self) {
        self.0 = None;
    }
}

/// Where a follower starts, and how it goes on.
#[derive(FromPyObject)]
struct Following {
    start: Option<String>,
    end: Option<String>,
    cursor: Option<String>,
    file: Option<Py<CursorFile>>,
    /// In seconds. Without one, it ends when it has caught up.
    poll_interval: Option<f64>,
    disk_cache: String,
    accept_schema: Option<String>,
    reload: bool,
    retries: usize,
}

impl Following {
    fn apply(self, py: Python<'_>, feed: ChangeFeed) -> Result<ChangeFeed> {
        let accepted: Option<AcceptSchema> =
            self.accept_schema.map(|text| text.parse()).transpose()?;
        let disk_cache = match self.disk_cache.as_str() {
            "0" => 0,
            size => {
                parse_size(size).map_err(|problem| invalid(format!("disk_cache: {problem}")))?
            }
        };
        let mut feed = feed
            .with_from(self.start.as_deref())
            .with_to(self.end.as_deref())
            .with_accepted_schema(accepted.unwrap_or_default())
            .with_retries(self.retries, FIRST_RETRY_DELAY)
            .with_disk_cache(disk_cache as u64)
            .with_discards();
        if let Some(cursor) = self.cursor {
            feed = feed.with_cursor(parse_cursor(&cursor)?);
        }
        if let Some(file) = self.file {
            feed = feed.with_cursor_file(file.borrow_mut(py).file()?);
        }
        if let Some(seconds) = self.poll_interval {
            feed = feed.with_follow(poll_interval(seconds)?);
        }
        Ok(if self.reload { feed.with_reloads() } else { feed })
    }
}

/// The steps of a feed. Do not go on after an exception, which may have cut one short.
#[pyclass(module = "iceberg_changes._native")]
pub struct Steps {
    /// Where they start, with `start` resolved.
    #[pyo3(get)]
    start_cursor: String,
    /// The mutex is never locked: it only makes the stream `Sync`.
    events: Held<Mutex<Events>>,
}

#[pymethods]
impl Steps {
    #[new]
    fn new(
        py: Python<'_>,
        session: &Session,
        table: Table,
        options: Options,
        following: Following,
    ) -> PyResult<Self> {
        let feed =
            wait(py, async { Ok(ChangeFeed::new(table.source(session)?, options.parse()?)) })?;
        let feed = raised(py, following.apply(py, feed))?;
        wait(py, async {
            let mut events = feed.stream(session.ctx.get()?);
            let Some(FeedEvent::Start { cursor, .. }) = events.try_next().await? else {
                return Err(out_of_order());
            };
            Ok(Steps {
                start_cursor: write_cursor(&cursor)?,
                events: Held::new(Mutex::new(events)),
            })
        })
    }

    fn next_step(&mut self, py: Python<'_>) -> PyResult<Option<Step>> {
        let whole = wait(py, async { read_step(self.events.get_mut()?.get_mut()).await })?;
        let Some((step, spool)) = whole else { return Ok(None) };
        let num_rows = spool.rows;
        let rows = Rows::lazy(&step.schema, wait(py, async { spool.finish(step.clone()) })?);
        Ok(Some(Step {
            rows: Py::new(py, rows)?,
            num_rows,
            cursor: raised(py, write_cursor(&step.cursor))?,
            schema_changes: raised(py, to_json(serde_json::to_string(&step.schema_changes)))?,
            base_snapshot_id: step.base_snapshot_id,
            is_reload: step.is_reload,
            steps_left: step.steps_left,
        }))
    }
}

async fn read_step(events: &mut Events) -> Result<Option<(FeedStep, SpoolWriter)>> {
    let mut open = None;
    while let Some(event) = events.try_next().await? {
        match event {
            FeedEvent::Begin(step) => open = Some((step, SpoolWriter::default())),
            FeedEvent::Rows(batch) => open.as_mut().ok_or_else(out_of_order)?.1.push(batch)?,
            FeedEvent::Discard => open = None,
            FeedEvent::End(_) => return open.ok_or_else(out_of_order).map(Some),
            _ => {}
        }
    }
    if open.is_some() { Err(out_of_order()) } else { Ok(None) }
}

fn out_of_order() -> Error {
    DataFusionError::Internal("a feed's events came out of order".to_owned()).into()
}

/// A step that has been read whole.
#[pyclass(frozen, get_all, module = "iceberg_changes._native")]
pub struct Step {
    rows: Py<Rows>,
    num_rows: usize,
    cursor: String,
    schema_changes: String,
    base_snapshot_id: Option<i64>,
    is_reload: bool,
    steps_left: usize,
}
