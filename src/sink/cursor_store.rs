//! The cursor of a sink that cannot store it with its rows.

use std::path::Path;

use super::destination::SinkCursor;
use crate::feed::{Cursor, CursorFile};
use crate::model::Result;

pub(super) enum CursorStore {
    /// Its lock keeps other readers out, so the cursor is always the expected one.
    File(Box<CursorFile>),
    Memory(Option<Cursor>),
}

impl CursorStore {
    pub fn new(file: Option<CursorFile>) -> Self {
        file.map_or(CursorStore::Memory(None), |file| CursorStore::File(file.into()))
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            CursorStore::File(file) => Some(file.path()),
            CursorStore::Memory(_) => None,
        }
    }

    pub fn get(&self) -> SinkCursor {
        match self {
            CursorStore::File(file) => SinkCursor {
                committed: file.cursor().cloned(),
                unfinished: file.unfinished().cloned(),
            },
            CursorStore::Memory(cursor) => cursor.clone().into(),
        }
    }

    /// Must come before any row of the step to `next` can be read.
    pub fn begin(&mut self, next: &Cursor) -> Result<()> {
        match self {
            CursorStore::File(file) => file.begin(next),
            CursorStore::Memory(_) => Ok(()),
        }
    }

    pub fn commit(&mut self, next: &Cursor) -> Result<()> {
        match self {
            CursorStore::File(file) => file.commit(next)?,
            CursorStore::Memory(cursor) => *cursor = Some(next.clone()),
        }
        Ok(())
    }
}
