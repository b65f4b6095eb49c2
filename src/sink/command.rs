//! Runs a command on each step, which is written to a file in full and is then its stdin.
//!
//! So the command never mistakes a step that was cut short for a whole one, even if we are killed.

use std::fs::{File, TryLockError};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::process::Command;

use arrow::array::RecordBatch;
use async_trait::async_trait;

use super::cursor_store::CursorStore;
use super::destination::{Sink, SinkCursor};
use crate::feed::{Cursor, CursorFile, FeedStep};
use crate::model::{Error, Result};
use crate::output::{BatchWriter, OutputFormat, OutputStyle, cannot_write};

/// Runs a shell command on each step, at least once. The cursor moves only if it exits with 0.
///
/// The step's file lies beside the cursor file, or else in the temporary folder.
pub struct CommandSink {
    command: String,
    format: OutputFormat,
    cursor: CursorStore,
    /// Where steps are written, if there is a cursor file.
    step_path: Option<PathBuf>,
    spooled: Option<SpooledStep>,
    may_retry: bool,
}

/// One step on its way to the command.
struct SpooledStep {
    step: FeedStep,
    writer: BatchWriter<File>,
    file: File,
}

impl CommandSink {
    /// Waits for any command that an earlier reader of `cursor` left running.
    pub fn new(
        command: impl Into<String>,
        format: OutputFormat,
        cursor: Option<CursorFile>,
    ) -> Result<Self> {
        let (command, cursor) = (command.into(), CursorStore::new(cursor));
        // The shell would succeed, and the cursor would move past rows that nothing read.
        if command.trim().is_empty() {
            return Err(Error::invalid("the command is empty"));
        }
        let step_path = cursor.path().map(|cursor| cursor.with_added_extension("step"));
        if let Some(path) = &step_path {
            await_earlier_command(path).map_err(|error| cannot_use(path, error))?;
        }
        Ok(CommandSink { command, format, cursor, step_path, spooled: None, may_retry: false })
    }

    /// Makes a failure of the command [retryable](Error::is_retryable), for a delivery
    /// [with retries](crate::Delivery::with_sink_retries).
    pub fn with_retryable_failures(mut self) -> Self {
        self.may_retry = true;
        self
    }

    async fn run(&mut self, spooled: SpooledStep) -> Result<()> {
        let SpooledStep { step, writer, mut file } = spooled;
        writer.finish()?;
        file.rewind().map_err(cannot_write)?;
        let text = |id: Option<i64>| id.map(|id| id.to_string()).unwrap_or_default();
        let schema_changes = serde_json::to_string(&step.schema_changes)
            .map_err(|error| Error::bug(format!("schema changes are not JSON: {error}")))?;
        let mut command = shell(&self.command);
        command
            .env("ICEBERG_CHANGES_BASE_SNAPSHOT_ID", text(step.base_snapshot_id))
            .env("ICEBERG_CHANGES_SNAPSHOT_ID", text(step.cursor.snapshot_id))
            .env("ICEBERG_CHANGES_SCHEMA_ID", step.cursor.schema_id.to_string())
            .env("ICEBERG_CHANGES_SCHEMA_CHANGES", schema_changes)
            .env("ICEBERG_CHANGES_IS_RELOAD", step.is_reload.to_string())
            .stdin(file);

        self.cursor.begin(&step.cursor)?;
        let status = tokio::task::spawn_blocking(move || command.status()).await;
        self.remove_spool();
        let status = status.map_err(io::Error::from).flatten().map_err(|error| {
            Error::destination(format!("cannot run the command: {error}")).caused_by(error)
        })?;
        if status.success() {
            return Ok(());
        }
        // The command's text stays out of the message, since it may hold a password.
        let message = format!(
            "the command failed ({status}) on the step to snapshot {}; the cursor has not moved",
            text(step.cursor.snapshot_id)
        );
        Err(if self.may_retry { Error::unavailable(message) } else { Error::destination(message) })
    }

    fn remove_spool(&self) {
        if let Some(path) = &self.step_path {
            std::fs::remove_file(path).ok();
        }
    }
}

#[async_trait]
impl Sink for CommandSink {
    async fn cursor(&mut self) -> Result<SinkCursor> {
        Ok(self.cursor.get())
    }

    async fn begin(&mut self, step: &FeedStep) -> Result<()> {
        // Even among merged steps, each gets a run of its own.
        if let Some(earlier) = self.spooled.take() {
            let cursor = earlier.step.cursor.clone();
            self.run(earlier).await?;
            self.cursor.commit(&cursor)?;
        }
        let file = match &self.step_path {
            Some(path) => create_locked(path).map_err(|error| cannot_use(path, error))?,
            None => {
                tempfile::tempfile().map_err(|error| cannot_use(&std::env::temp_dir(), error))?
            }
        };
        let out = file.try_clone().map_err(cannot_write)?;
        let mut writer =
            BatchWriter::new(out, self.format, OutputStyle::default(), step.schema.clone())?;
        writer.begin_step(step)?;
        self.spooled = Some(SpooledStep { step: step.clone(), writer, file });
        Ok(())
    }

    async fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        let spooled =
            self.spooled.as_mut().ok_or_else(|| Error::bug("rows came outside a step"))?;
        spooled.writer.write(rows)
    }

    async fn commit(&mut self, _expected: Option<&Cursor>, next: &Cursor) -> Result<()> {
        if let Some(spooled) = self.spooled.take() {
            self.run(spooled).await?;
        }
        self.cursor.commit(next)
    }

    async fn abort(&mut self) -> Result<()> {
        self.spooled = None;
        Ok(())
    }
}

impl Drop for CommandSink {
    fn drop(&mut self) {
        self.remove_spool();
    }
}

/// The command shares the lock through its stdin, and so holds it if it outlives us.
fn create_locked(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options.read(true).write(true).create(true).truncate(true).open(path)?;
    file.lock()?;
    Ok(file)
}

/// A command left by a killed reader could otherwise apply its step after later ones.
fn await_earlier_command(path: &Path) -> io::Result<()> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        file => file?,
    };
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            tracing::warn!("waiting for an earlier command to close {}", path.display());
            file.lock()
        }
        outcome => Ok(outcome?),
    }
}

fn cannot_use(path: &Path, error: io::Error) -> Error {
    Error::destination(format!("cannot write {}: {error}", path.display())).caused_by(error)
}

#[cfg(unix)]
fn shell(command: &str) -> Command {
    let mut shell = Command::new("/bin/sh");
    // Ctrl-C reaches the whole process group, and the command should finish its step.
    shell.args(["-c", r#"trap '' INT; exec /bin/sh -c "$0""#, command]);
    shell
}

#[cfg(windows)]
fn shell(command: &str) -> Command {
    use std::os::windows::process::CommandExt;
    let mut shell = Command::new("cmd");
    shell.arg("/C").raw_arg(command);
    shell
}
