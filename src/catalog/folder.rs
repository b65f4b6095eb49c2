//! Finds the current metadata file of a table that is named by a path or URL.

use std::path::{Component, PathBuf};
use std::sync::Arc;

use itertools::Itertools;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};

use crate::model::{Error, Result};
use crate::storage::{read_failed, split_remote};
use crate::table::{SUFFIXES, TableMetadata, version_of};

/// The metadata file to read.
pub(super) struct Found {
    pub location: String,
    pub meta: ObjectMeta,
    /// It was picked as the highest version, for want of a usable hint.
    pub guessed: bool,
}

/// Whether `location` names one version of a table for good.
pub(super) fn is_metadata_file(location: &str) -> bool {
    location.ends_with(".json") || location.ends_with(".json.gz")
}

/// A typed path or URL as an absolute location without a trailing slash.
pub(super) fn normalize(typed: &str) -> Result<String> {
    if let Some((_, authority, key)) = split_remote(typed) {
        let has_password = authority.split_once('@').is_some_and(|(user, _)| user.contains(':'));
        if has_password || key.contains('?') || authority.contains('?') {
            return Err(Error::invalid(
                "a table's URL cannot hold a password or a query; give credentials to the object store",
            ));
        }
        return Ok(typed.trim_end_matches('/').to_owned());
    }
    let path =
        match (typed.strip_prefix("file:"), typed.strip_prefix("~/").zip(std::env::home_dir())) {
            (Some(path), _) => url::Url::parse(typed)
                .ok()
                .and_then(|url| url.to_file_path().ok())
                .unwrap_or_else(|| path.into()),
            (_, Some((path, home))) => home.join(path),
            _ => typed.into(),
        };
    let absolute = std::path::absolute(path)
        .map_err(|error| Error::invalid(format!("'{typed}' is not a usable path: {error}")))?;
    let has_parent_steps = absolute.components().any(|part| part == Component::ParentDir);
    let absolute: PathBuf = match has_parent_steps {
        true => absolute.canonicalize().map_err(|_| no_table(typed))?,
        false => absolute.components().collect(),
    };
    Ok(absolute.to_string_lossy().into_owned())
}

fn no_table(location: &str) -> Error {
    Error::invalid(format!(
        "there is no Iceberg table at {location}; \
         name a table's folder, or one of its *.metadata.json files"
    ))
}

/// A folder in a store.
struct Folder {
    store: Arc<dyn ObjectStore>,
    path: Path,
    location: String,
}

/// Finds the table at `location`, which is `path` in `store`.
pub(super) async fn find(store: Arc<dyn ObjectStore>, path: Path, location: &str) -> Result<Found> {
    if is_metadata_file(location) {
        let meta = present(location, store.head(&path).await)?.ok_or_else(|| no_table(location))?;
        return Ok(Found { location: location.to_owned(), meta, guessed: false });
    }
    let inner = Folder {
        store: store.clone(),
        path: path.clone().join("metadata"),
        location: format!("{location}/metadata"),
    };
    let mut found = inner.current().await?;
    if found.is_none() && path.filename() == Some("metadata") {
        found = Folder { store, path, location: location.to_owned() }.current().await?;
    }
    found.ok_or_else(|| no_table(location))
}

impl Folder {
    async fn current(&self) -> Result<Option<Found>> {
        let Some(hinted) = self.hinted().await? else {
            return Ok(self.highest_above(None).await?.map(|meta| self.found(meta, true)));
        };
        // Only names like `v3` can be probed forward. For others the folder shows a stale hint.
        let name = hinted.location.filename().unwrap_or_default();
        let later = match name.starts_with('v') && !name.contains('-') {
            true => None,
            false => self.highest_above(version_of(name)).await?,
        };
        Ok(Some(later.map_or_else(|| self.found(hinted, false), |meta| self.found(meta, true))))
    }

    fn found(&self, meta: ObjectMeta, guessed: bool) -> Found {
        let location =
            format!("{}/{}", self.location, meta.location.filename().unwrap_or_default());
        Found { location, meta, guessed }
    }

    /// The hinted version, or a later one: writers update the hint after they commit.
    async fn hinted(&self) -> Result<Option<ObjectMeta>> {
        let path = self.path.clone().join("version-hint.text");
        let hint = async { self.store.get(&path).await?.bytes().await };
        let Some(hint) = present(&self.location, hint.await)? else { return Ok(None) };
        let hint = String::from_utf8_lossy(&hint);
        // Some writers hint at a file's name.
        let stem = hint.trim().trim_end_matches(SUFFIXES[0]);
        let Ok(mut version) = stem.trim_start_matches('v').parse::<u32>().map(u64::from) else {
            return self.named(stem).await;
        };
        let mut latest = None;
        while let Some(meta) = self.named(&format!("v{version}")).await? {
            latest = Some(meta);
            version += 1;
        }
        Ok(latest)
    }

    async fn named(&self, stem: &str) -> Result<Option<ObjectMeta>> {
        for suffix in SUFFIXES {
            let path = self.path.clone().join(format!("{stem}{suffix}"));
            if let Some(meta) = present(&self.location, self.store.head(&path).await)? {
                return Ok(Some(meta));
            }
        }
        Ok(None)
    }

    async fn highest_above(&self, floor: Option<u64>) -> Result<Option<ObjectMeta>> {
        let listing =
            present(&self.location, self.store.list_with_delimiter(Some(&self.path)).await)?;
        let files = listing.into_iter().flat_map(|listing| listing.objects);
        let versions =
            files.filter_map(|meta| Some((version_of(meta.location.filename()?)?, meta)));
        let versions = versions.collect_vec();
        let newest =
            versions.iter().map(|(_, meta)| meta).max_by_key(|meta| meta.last_modified).cloned();
        let mut highest = versions
            .into_iter()
            .filter(|(version, _)| Some(*version) > floor)
            .max_set_by_key(|(version, _)| *version);
        if highest.len() > 1 {
            let names = highest
                .iter()
                .filter_map(|(_, meta)| meta.location.filename())
                .sorted()
                .join(" and ");
            return Err(Error::invalid(format!(
                "{names} in {} have the same version; name the current file, or use the table's catalog",
                self.location
            )));
        }
        let Some(((_, highest), newest)) = highest.pop().zip(newest) else { return Ok(None) };
        // A table that is dropped and created again counts from 0, beside the old one's files.
        if newest.last_modified > highest.last_modified
            && let Some((old, new)) =
                self.uuid_in(&highest).await?.zip(self.uuid_in(&newest).await?)
            && old != new
        {
            return Err(Error::invalid(format!(
                "{} holds the metadata of two tables; name the current file, or use the table's catalog",
                self.location
            )));
        }
        Ok(Some(highest))
    }

    /// `None` if the file is gone, or is not written in full yet.
    async fn uuid_in(&self, file: &ObjectMeta) -> Result<Option<String>> {
        let bytes = async { self.store.get(&file.location).await?.bytes().await };
        let bytes = present(&self.location, bytes.await)?;
        Ok(bytes.and_then(|bytes| TableMetadata::parse(&self.location, &bytes).ok()?.0.uuid))
    }
}

fn present<T>(location: &str, result: object_store::Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        Err(error) => Err(read_failed(location, error)),
    }
}
