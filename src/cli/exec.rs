//! `--exec`: each step is written to a file in full, and that file is the command's stdin.
//!
//! So the command never mistakes a step that was cut short for a whole one, even if we are killed.

use std::fs::{File, TryLockError};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::process::Command;

use datafusion_iceberg_changes::FeedStep;

use crate::failure::{Failure, Result};
use crate::output::{Format, Output, Target};

pub struct Exec {
    command: String,
    format: Format,
    /// Where steps are written, if there is a cursor.
    step_path: Option<PathBuf>,
}

/// One step on its way to the command.
pub struct Spool {
    pub output: Output,
    file: File,
}

impl Exec {
    pub fn new(command: String, format: Format, cursor: Option<&Path>) -> Result<Self> {
        // The shell would succeed, and the cursor would move past rows that nothing read.
        if command.trim().is_empty() {
            return Err(Failure::WrongFlags("--exec has no command".to_owned()));
        }
        let step_path = cursor.map(|cursor| cursor.with_added_extension("step"));
        if let Some(path) = &step_path {
            await_earlier_command(path).map_err(|error| cannot_use(path, error))?;
        }
        Ok(Exec { command, format, step_path })
    }

    pub fn spool(&self, step: &FeedStep) -> Result<Spool> {
        let file = match &self.step_path {
            Some(path) => create_locked(path).map_err(|error| cannot_use(path, error))?,
            None => tempfile::tempfile()?,
        };
        let target = Target { file: file.try_clone()?, is_terminal: false };
        Ok(Spool { output: Output::new(self.format, target, step.schema.clone())?, file })
    }

    /// Runs the command on a complete step, once `begin` has recorded that.
    pub fn run(
        &self,
        spool: Spool,
        step: &FeedStep,
        begin: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Spool { output, mut file } = spool;
        output.finish()?;
        file.rewind()?;
        begin()?;
        let text = |id: Option<i64>| id.map(|id| id.to_string()).unwrap_or_default();
        let status = shell(&self.command)
            .env("ICEBERG_CHANGES_BASE_SNAPSHOT_ID", text(step.base_snapshot_id))
            .env("ICEBERG_CHANGES_SNAPSHOT_ID", text(step.cursor.snapshot_id))
            .env("ICEBERG_CHANGES_SCHEMA_ID", step.cursor.schema_id.to_string())
            .stdin(file)
            .status();
        self.remove_spool();
        let status =
            status.map_err(|error| Failure::Error(format!("cannot run --exec: {error}")))?;
        if status.success() {
            return Ok(());
        }
        // The command's text stays out of the message, since it may hold a password.
        Err(Failure::Error(format!(
            "the --exec command failed ({status}) on the step to snapshot {}; \
             the cursor has not moved",
            text(step.cursor.snapshot_id)
        )))
    }

    fn remove_spool(&self) {
        if let Some(path) = &self.step_path {
            std::fs::remove_file(path).ok();
        }
    }
}

impl Drop for Exec {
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
            tracing::warn!("waiting for an earlier --exec command to close {}", path.display());
            file.lock()
        }
        outcome => Ok(outcome?),
    }
}

fn cannot_use(path: &Path, error: io::Error) -> Failure {
    Failure::Error(format!("cannot write {}: {error}", path.display()))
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
