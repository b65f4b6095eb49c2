//! Writes a feed to stdout as one document.

use std::fs::File;
use std::io;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use itertools::Itertools;

use super::cursor_store::CursorStore;
use super::destination::{Sink, SinkCursor};
use crate::feed::{Cursor, CursorFile, FeedStep};
use crate::model::{Error, Result};
use crate::output::{BatchWriter, OutputFormat, OutputStyle, cannot_write};

/// Stdout as a file, since `io::Stdout` searches all that it writes for line ends.
pub fn unbuffered_stdout() -> Result<File> {
    #[cfg(unix)]
    let handle = std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned();
    #[cfg(windows)]
    let handle = std::os::windows::io::AsHandle::as_handle(&io::stdout()).try_clone_to_owned();
    handle.map(File::from).map_err(cannot_write)
}

/// Writes all steps to stdout, at least once. Its writes block the thread.
///
/// A cursor file moves once a step is written, and synced if stdout is a file. For Parquet, that
/// is when the footer is.
pub struct StdoutSink {
    format: OutputFormat,
    style: OutputStyle,
    stdout: File,
    cursor: CursorStore,
    writer: Option<BatchWriter<File>>,
    /// Whether the output holds part of a step.
    is_mid_step: bool,
    has_unsynced_rows: bool,
    flushes_each_step: bool,
    /// The cursor of steps that are not readable until the output is finished.
    deferred: Option<Cursor>,
}

impl StdoutSink {
    /// Writes nothing before the feed has started.
    pub fn new(
        format: OutputFormat,
        style: OutputStyle,
        cursor: Option<CursorFile>,
    ) -> Result<Self> {
        Ok(StdoutSink {
            format,
            style,
            stdout: unbuffered_stdout()?,
            flushes_each_step: cursor.is_some(),
            cursor: CursorStore::new(cursor),
            writer: None,
            is_mid_step: false,
            has_unsynced_rows: false,
            deferred: None,
        })
    }

    /// Makes each step readable as it ends, as a follower should, even without a cursor file.
    pub fn with_flush_after_each_step(mut self) -> Self {
        self.flushes_each_step = true;
        self
    }

    fn writer(&mut self) -> Result<&mut BatchWriter<File>> {
        self.writer.as_mut().ok_or_else(|| Error::bug("a sink was not started"))
    }

    fn has_cursor_file(&self) -> bool {
        self.cursor.path().is_some()
    }

    /// Pipes and terminals have nothing to sync.
    fn sync(&self) -> Result<()> {
        if self.has_cursor_file() && self.stdout.metadata().map_err(cannot_write)?.is_file() {
            self.stdout.sync_data().map_err(cannot_write)?;
        }
        Ok(())
    }

    fn cannot_go_on(&self, step: &FeedStep) -> Error {
        let changes = match step.schema_changes.as_slice() {
            [] => "its columns have another order or type".to_owned(),
            changes => changes.iter().join(", "),
        };
        let start = match step.base_snapshot_id {
            _ if self.has_cursor_file() => "the cursor".to_owned(),
            Some(base) => format!("snapshot {base}"),
            None => "the empty table".to_owned(),
        };
        let message = format!(
            "the schema changed: {changes}; {} output cannot go on in another schema, \
             so it ends here, complete; run again from {start}",
            self.format
        );
        Error::schema_changed(message, step.cursor.schema_id, &step.schema_changes)
    }
}

#[async_trait]
impl Sink for StdoutSink {
    async fn cursor(&mut self) -> Result<SinkCursor> {
        Ok(self.cursor.get())
    }

    async fn start(&mut self, schema: &SchemaRef) -> Result<()> {
        if self.writer.is_none() {
            let out = self.stdout.try_clone().map_err(cannot_write)?;
            self.writer = Some(BatchWriter::new(out, self.format, self.style, schema.clone())?);
        }
        Ok(())
    }

    async fn begin(&mut self, step: &FeedStep) -> Result<()> {
        if !self.writer()?.adopt(&step.schema)? {
            return Err(self.cannot_go_on(step));
        }
        if !self.format.is_readable_only_at_end() {
            self.cursor.begin(&step.cursor)?;
        }
        self.writer()?.begin_step(step)?;
        self.has_unsynced_rows |= step.is_reload;
        self.is_mid_step = true;
        Ok(())
    }

    async fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.has_unsynced_rows = true;
        self.writer()?.write(rows)
    }

    async fn commit(&mut self, _expected: Option<&Cursor>, next: &Cursor) -> Result<()> {
        if self.is_mid_step && self.format.is_readable_only_at_end() {
            self.deferred = Some(next.clone());
        } else {
            if self.flushes_each_step && std::mem::take(&mut self.has_unsynced_rows) {
                self.writer()?.flush()?;
                self.sync()?;
            }
            self.cursor.commit(next)?;
        }
        self.is_mid_step = false;
        Ok(())
    }

    async fn abort(&mut self) -> Result<()> {
        Ok(())
    }

    fn can_abort(&self) -> bool {
        false
    }

    async fn idle(&mut self) -> Result<()> {
        self.writer()?.flush()
    }

    async fn close(&mut self, is_complete: bool) -> Result<()> {
        let Some(writer) = self.writer.take() else { return Ok(()) };
        // With a cursor, whole steps are a valid result; without, nothing would show what is missing.
        if self.is_mid_step || !(is_complete || self.has_cursor_file()) {
            writer.abandon();
            return Ok(());
        }
        let Some(cursor) = self.deferred.take() else { return writer.finish() };
        self.cursor.begin(&cursor)?;
        writer.finish()?;
        self.sync()?;
        self.cursor.commit(&cursor)
    }
}
