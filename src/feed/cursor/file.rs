//! A cursor on disk, for a reader that cannot store it in one transaction with its rows.
//!
//! A step is written to `FILE.next` before it is delivered, and renamed to `FILE` after. Without
//! that, a reader that applied commit B and died, on a table then rolled back, would never undo B.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::format::Cursor;
use crate::catalog::TableSource;
use crate::model::{Bound, Error, Result};

/// Far more than any cursor takes.
const MOST_BYTES: u64 = 1 << 20;

/// A [`Cursor`] in a file that is replaced atomically, and locked while this value lives.
///
/// Call [`begin`](Self::begin) before a step's rows reach the replica, and
/// [`commit`](Self::commit) once they are durable there. Delivery is at least once.
#[derive(Debug)]
pub struct CursorFile {
    path: PathBuf,
    cursor: Option<Cursor>,
    unfinished: Option<Cursor>,
    source: Option<String>,
    branch: Option<String>,
    lock: File,
    locked_by: u32,
}

impl Drop for CursorFile {
    fn drop(&mut self) {
        // Closing would leave it locked while a forked child has it open, and the child must not unlock it.
        if self.locked_by == std::process::id() {
            _ = self.lock.unlock();
        }
    }
}

/// What a [`CursorFile`] holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StoredCursor {
    /// Where the reader is.
    #[serde(flatten)]
    pub cursor: Cursor,
    /// The [full name](TableSource::full_name) of its table, if the reader stored it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// What its `to` named, which may be a branch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
    /// The snapshot of the cursor that this one replaces.
    previous_snapshot_id: Option<i64>,
}

impl CursorFile {
    /// Locks and reads `path`, which need not exist yet.
    pub fn open(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        if path.is_dir() {
            return Err(Error::invalid(format!("the cursor {} is a folder", path.display())));
        }
        // Renaming onto a link would replace the link, and leave its target behind.
        let path = if path.is_symlink() { fs::canonicalize(&path).unwrap_or(path) } else { path };
        let lock = File::options().create(true).append(true).open(sibling(&path, "lock"));
        let lock = lock.map_err(|error| failed("lock", &path, error))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::Error(error) => failed("lock", &path, error),
            TryLockError::WouldBlock => Error::invalid(format!(
                "the cursor {} is in use by another process; stop it, or use another file",
                path.display()
            )),
        })?;
        let cursor = read(&path)?.map(|stored| stored.cursor);
        let at = cursor.as_ref().and_then(|cursor| cursor.snapshot_id);
        // One that follows another cursor is left from before the file was removed or replaced.
        let next = read(&sibling(&path, "next"))?.filter(|next| next.previous_snapshot_id == at);
        let unfinished = next.map(|next| next.cursor);
        Ok(CursorFile {
            path,
            cursor,
            unfinished,
            source: None,
            branch: None,
            lock,
            locked_by: std::process::id(),
        })
    }

    /// Stores with each cursor what it follows, so that its [`Lag`](crate::Lag) can be found.
    pub fn with_source(mut self, source: &TableSource, to: &Bound) -> Self {
        self.source = source.full_name().ok().filter(|_| !source.is_view());
        if let Bound::Named(branch) = to {
            self.branch = Some(branch.clone());
        }
        self
    }

    /// Reads `path` without locking it, so its reader may be running.
    pub fn peek(path: &Path) -> Result<StoredCursor> {
        read(path)?.ok_or_else(|| Error::invalid(format!("there is no cursor {}", path.display())))
    }

    /// The file's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The cursor after the last committed step.
    pub fn cursor(&self) -> Option<&Cursor> {
        self.cursor.as_ref()
    }

    /// The cursor after a step that was begun and not committed, of which the replica may hold
    /// all, some or nothing.
    pub fn unfinished(&self) -> Option<&Cursor> {
        self.unfinished.as_ref()
    }

    /// Records that the step that leads to `next` is about to be delivered.
    pub fn begin(&mut self, next: &Cursor) -> Result<()> {
        let previous_snapshot_id = self.cursor.as_ref().and_then(|cursor| cursor.snapshot_id);
        let (source, branch) = (self.source.clone(), self.branch.clone());
        let stored = StoredCursor { cursor: next.clone(), source, branch, previous_snapshot_id };
        let draft = sibling(&self.path, "draft");
        let write = || {
            let mut json = serde_json::to_vec_pretty(&stored)?;
            json.push(b'\n');
            let mut file = File::create(&draft)?;
            file.write_all(&json)?;
            file.sync_data()?;
            fs::rename(&draft, sibling(&self.path, "next"))?;
            sync_folder_of(&self.path)
        };
        write().map_err(|error| failed("write", &self.path, error))?;
        self.unfinished = Some(stored.cursor);
        Ok(())
    }

    /// Moves the cursor to `next`.
    pub fn commit(&mut self, next: &Cursor) -> Result<()> {
        let was_begun = self.unfinished.as_ref() == Some(next);
        if !was_begun {
            self.begin(next)?;
        }
        let cannot_write = |error| failed("write", &self.path, error);
        fs::rename(sibling(&self.path, "next"), &self.path).map_err(cannot_write)?;
        // If a power cut undoes the rename, a step that was begun just comes again.
        if !was_begun {
            sync_folder_of(&self.path).map_err(cannot_write)?;
        }
        self.cursor = self.unfinished.take();
        Ok(())
    }
}

fn sibling(path: &Path, extension: &str) -> PathBuf {
    path.with_added_extension(extension)
}

fn sync_folder_of(path: &Path) -> io::Result<()> {
    if cfg!(unix) {
        File::open(path.with_file_name("."))?.sync_all()?;
    }
    Ok(())
}

fn read(path: &Path) -> Result<Option<StoredCursor>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    let mut json = Vec::new();
    match File::open(path).and_then(|file| file.take(MOST_BYTES).read_to_end(&mut json)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        outcome => outcome.map_err(|error| failed("read", path, error))?,
    };
    let malformed = |error| {
        Error::invalid(format!(
            "{} is not a cursor ({error}); restore it, or remove it and reload the replica",
            path.display()
        ))
    };
    let Versioned { version } = serde_json::from_slice(&json).map_err(malformed)?;
    if !(Cursor::VERSION..=Cursor::VERSION_OF_VIEW).contains(&version) {
        return Err(Error::invalid(format!(
            "{} is a cursor of version {version}, and this release reads up to version {}; upgrade",
            path.display(),
            Cursor::VERSION_OF_VIEW
        )));
    }
    serde_json::from_slice(&json).map(Some).map_err(malformed)
}

fn failed(action: &str, path: &Path, error: io::Error) -> Error {
    Error::invalid(format!("cannot {action} the cursor {}: {error}", path.display()))
        .caused_by(error)
}
