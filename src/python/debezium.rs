//! A feed's events as Debezium's messages.

use datafusion_iceberg_changes::{
    BatchWriter, FeedEvent, FeedStep, OutputFormat, OutputStyle, Result,
};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::engine::{Held, wait};
use crate::errors::invalid;
use crate::source::Events;

/// Gives the command's lines, some at a time.
#[pyclass(module = "iceberg_changes._native")]
pub struct Messages {
    /// The mutex is never locked: it only makes the stream `Sync`.
    events: Held<Mutex<Events>>,
    format: OutputFormat,
    step: Option<FeedStep>,
    /// So that asking again cannot pass for the end of the messages.
    has_failed: bool,
}

impl Messages {
    pub fn new(events: Events, is_keyed: bool) -> Self {
        let format = if is_keyed { OutputFormat::DebeziumKeyed } else { OutputFormat::Debezium };
        let events = Held::new(Mutex::new(events.fuse().boxed()));
        Self { events, format, step: None, has_failed: false }
    }

    async fn next_lines(&mut self) -> Result<Option<Vec<u8>>> {
        if self.has_failed {
            return Err(invalid("this read has failed or was interrupted; start another"));
        }
        let rows = match self.events.get_mut()?.get_mut().try_next().await? {
            None => return Ok(None),
            Some(FeedEvent::Begin(step)) => {
                self.step = Some(step);
                None
            }
            Some(FeedEvent::Rows(rows)) => Some(rows),
            Some(_) => None,
        };
        let mut lines = Vec::new();
        if let Some(step) = &mut self.step {
            let (style, schema) = (OutputStyle::default(), step.schema.clone());
            let mut writer = BatchWriter::new(&mut lines, self.format, style, schema)?;
            writer.begin_step(step)?;
            // Its truncate event comes once.
            step.is_reload = false;
            rows.iter().try_for_each(|rows| writer.write(rows))?;
            writer.finish()?;
        }
        Ok(Some(lines))
    }
}

#[pymethods]
impl Messages {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&mut self, py: Python<'_>) -> PyResult<Option<Vec<u8>>> {
        wait(py, self.next_lines()).inspect_err(|_| self.has_failed = true)
    }
}
