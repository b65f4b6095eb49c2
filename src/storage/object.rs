//! Requests for one file or folder.

use std::error::Error as StdError;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use datafusion::execution::object_store::ObjectStoreRegistry;
use futures::{TryStreamExt, future};
use iceberg::io::FileIO;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use url::Url;

use super::answer::StoreAnswer;
use super::failure::{failed, kind_of, missing};
use super::location::Location;
use crate::model::{Error, Result};

/// A location, and the means to reach it.
pub(super) struct Object {
    pub location: String,
    pub access: Access,
}

pub(super) enum Access {
    Store {
        store: Arc<dyn ObjectStore>,
        key: Path,
        /// When the store's credentials end, if a catalog vended them and said so.
        expiry: Option<DateTime<Utc>>,
    },
    FileIo(FileIO),
}

/// Tells one content of a location from another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub size: u64,
    modified: Option<DateTime<Utc>>,
    e_tag: Option<String>,
}

impl Stamp {
    /// Whether it holds more than a size, which is all that a `FileIO` tells.
    pub fn is_telling(&self) -> bool {
        self.modified.is_some()
    }

    pub fn is_younger_than(&self, age: Duration) -> bool {
        self.modified.is_some_and(|modified| modified + age > Utc::now())
    }

    fn of_size(size: u64) -> Self {
        Stamp { size, modified: None, e_tag: None }
    }
}

impl From<&ObjectMeta> for Stamp {
    fn from(meta: &ObjectMeta) -> Self {
        Stamp { size: meta.size, modified: Some(meta.last_modified), e_tag: meta.e_tag.clone() }
    }
}

/// A file in a folder.
#[derive(Clone, Debug)]
pub(crate) struct Listed {
    pub name: String,
    pub modified: DateTime<Utc>,
}

impl From<ObjectMeta> for Listed {
    fn from(meta: ObjectMeta) -> Self {
        let name = meta.location.filename().unwrap_or_default().to_owned();
        Listed { name, modified: meta.last_modified }
    }
}

impl Object {
    pub fn in_stores(
        stores: &dyn ObjectStoreRegistry,
        location: &str,
        expiry: Option<DateTime<Utc>>,
    ) -> Result<Self> {
        let parsed = Location::parse(location);
        let (store, key) = (store_at(stores, parsed.store_url()?, location)?, parsed.key()?);
        Ok(Object { location: location.to_owned(), access: Access::Store { store, key, expiry } })
    }

    pub async fn read(&self) -> Result<(Bytes, Stamp)> {
        match &self.access {
            Access::Store { store, key, .. } => {
                let found = store.get(key).await.map_err(|error| self.failed(error))?;
                let stamp = Stamp::from(&found.meta);
                Ok((found.bytes().await.map_err(|error| self.failed(error))?, stamp))
            }
            Access::FileIo(io) => {
                let read = async { io.new_input(&self.location)?.read().await };
                let bytes = self.through_file_io(io, read).await?;
                let stamp = Stamp::of_size(bytes.len() as u64);
                Ok((bytes, stamp))
            }
        }
    }

    pub async fn stamp(&self) -> Result<Stamp> {
        match &self.access {
            Access::Store { store, key, .. } => Ok(Stamp::from(
                &head(store.as_ref(), key).await.map_err(|error| self.failed(error))?,
            )),
            Access::FileIo(io) => {
                let metadata = async { io.new_input(&self.location)?.metadata().await };
                Ok(Stamp::of_size(self.through_file_io(io, metadata).await?.size))
            }
        }
    }

    /// The pieces may be shorter than asked for. A local store reads all in one trip to a thread.
    pub async fn read_ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        match &self.access {
            Access::Store { store, key, .. } => {
                store.get_ranges(key, ranges).await.map_err(|error| self.failed(error))
            }
            Access::FileIo(io) => {
                let read = async {
                    let reader = io.new_input(&self.location)?.reader().await?;
                    let mut pieces = Vec::with_capacity(ranges.len());
                    for range in ranges {
                        pieces.push(reader.read(range.clone()).await?);
                    }
                    Ok(pieces)
                };
                self.through_file_io(io, read).await
            }
        }
    }

    /// The files in this folder.
    pub async fn list(&self) -> Result<Vec<Listed>> {
        let (store, key) = self.listable()?;
        let listing = store.list_with_delimiter(Some(key)).await;
        let listing = listing.map_err(|error| self.failed(error))?;
        Ok(listing.objects.into_iter().map(Listed::from).collect())
    }

    /// The files between two names, on a store that lists in order. Later pages are not fetched.
    pub async fn list_between(&self, names: Range<String>) -> Result<Vec<Listed>> {
        let (store, key) = self.listable()?;
        let (start, end) = (key.clone().join(names.start), key.clone().join(names.end));
        let files = store
            .list_with_offset(Some(key), &start)
            .try_take_while(move |meta| future::ok(meta.location < end));
        files.map_ok(Listed::from).try_collect().await.map_err(|error| self.failed(error))
    }

    fn listable(&self) -> Result<(&dyn ObjectStore, &Path)> {
        let Access::Store { store, key, .. } = &self.access else {
            return Err(Error::bug("a FileIO was asked to list a folder"));
        };
        if Location::parse(&self.location).has_double_slash() {
            return Err(Error::invalid(format!(
                "{} has no hinted vN.metadata.json, and a folder with `//` in its key cannot be \
                 listed; check the URL, name the metadata file, or use the table's catalog",
                self.location
            )));
        }
        Ok((store.as_ref(), key))
    }

    /// iceberg's own storages keep only the text of an error, so ask whether the file exists.
    async fn through_file_io<T>(
        &self,
        io: &FileIO,
        request: impl Future<Output = iceberg::Result<T>>,
    ) -> Result<T> {
        let error = match request.await {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        if kind_of(&error).is_none() && matches!(io.exists(&self.location).await, Ok(false)) {
            return Err(missing(&self.location).caused_by(error));
        }
        Err(self.failed(error))
    }

    fn failed(&self, error: impl StdError + Send + Sync + 'static) -> Error {
        let has_expired = matches!(self.access, Access::Store { expiry: Some(expiry), .. } if expiry <= Utc::now());
        failed(&self.location, has_expired, error)
    }
}

/// A refused HEAD has no body, so a GET then fetches the reason.
async fn head(store: &dyn ObjectStore, key: &Path) -> object_store::Result<ObjectMeta> {
    let is_bare = |answer: StoreAnswer| answer.may_refuse_credentials() && answer.reason.is_empty();
    match store.head(key).await {
        Err(error) if StoreAnswer::of(&error).is_some_and(is_bare) => {
            Err(store.get_range(key, 0..1).await.err().unwrap_or(error))
        }
        outcome => outcome,
    }
}

fn store_at(
    stores: &dyn ObjectStoreRegistry,
    mut url: Url,
    location: &str,
) -> Result<Arc<dyn ObjectStore>> {
    let mut found = stores.get_store(&url);
    if found.is_err() && matches!(url.scheme(), "s3a" | "s3n") && url.set_scheme("s3").is_ok() {
        found = stores.get_store(&url);
    }
    found.map_err(|error| match Error::find(&error) {
        Some(ours) => ours.clone(),
        None => Error::invalid(format!(
            "cannot read {location}: the session has no object store for {url}; \
             register one with `register_object_store`"
        ))
        .caused_by(error),
    })
}
