//! Reads a metadata file in one request, and does not download again what has not changed.

use std::sync::Arc;

use crate::model::{Error, Result};
use crate::storage::{Files, Stamp};
use crate::table::{LoadedTable, TableMetadata};

/// A parsed metadata file.
pub(super) struct MetadataFile {
    pub location: String,
    pub stamp: Stamp,
    pub metadata: Arc<TableMetadata>,
}

/// What lies at the location of a metadata file.
pub(super) enum Contents {
    Whole(Arc<MetadataFile>),
    Missing(Error),
    /// It is damaged, or its writer is not done.
    Unparsed {
        location: String,
        stamp: Stamp,
        error: Error,
    },
}

impl Contents {
    pub fn whole(self) -> Result<Arc<MetadataFile>> {
        match self {
            Contents::Whole(file) => Ok(file),
            Contents::Missing(error) | Contents::Unparsed { error, .. } => Err(error),
        }
    }
}

/// Reads `location`, unless `last` or the session's cache has the same content.
pub(super) async fn read(
    files: &Files,
    location: &str,
    last: Option<&Arc<MetadataFile>>,
) -> Result<Contents> {
    let (cache, key) = (&files.caches.table_metadata, format!("file {location}"));
    let known = match last.filter(|last| last.location == location) {
        Some(last) => Some(last.clone()),
        None => cache.get::<MetadataFile>(&key).await?,
    };
    // A table that is dropped and created again reuses the names of its metadata files.
    if let Some(known) = known.filter(|known| known.stamp.is_telling())
        && if_present(files.stamp(location).await)?.as_ref() == Some(&known.stamp)
    {
        return Ok(Contents::Whole(known));
    }
    let (bytes, stamp) = match files.read_stamped(location).await {
        Err(error @ Error::Damaged(_)) => return Ok(Contents::Missing(error)),
        outcome => outcome?,
    };
    let location = location.to_owned();
    let (metadata, size) = match TableMetadata::parse(&location, &bytes) {
        // A writer that has closed the JSON is done.
        Err(error @ Error::Damaged(_))
            if serde_json::from_slice::<serde::de::IgnoredAny>(&bytes).is_err() =>
        {
            return Ok(Contents::Unparsed { location, stamp, error });
        }
        outcome => outcome?,
    };
    let file = Arc::new(MetadataFile { location, stamp, metadata: Arc::new(metadata) });
    cache.insert(key, file.clone(), size).await;
    Ok(Contents::Whole(file))
}

/// The outcome of a request to [`Files`], with `None` for a missing file.
pub(super) fn if_present<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Damaged(_)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The table with this metadata, whose files are read through `files`.
pub(super) fn loaded(
    name: &str,
    metadata: Arc<TableMetadata>,
    location: Option<&str>,
    files: Files,
) -> LoadedTable {
    LoadedTable {
        name: name.to_owned(),
        files: Files {
            cache_scope: metadata.uuid.clone().unwrap_or_default(),
            is_look_up: false,
            ..files
        },
        metadata,
        location: location.map(str::to_owned),
        guessed_file: None,
        loaded_at: chrono::Utc::now(),
        recalled: Vec::new(),
    }
}
