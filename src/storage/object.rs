//! Requests for one file or folder, with each failure sorted by what the caller can do about it.
//!
//! A missing file is [`Error::Damaged`], and a forbidden one [`Error::InvalidRequest`].

use std::error::Error as StdError;
use std::io;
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
            Access::Store { store, key, .. } => {
                Ok(Stamp::from(&store.head(key).await.map_err(|error| self.failed(error))?))
            }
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
            return Err(self.missing().caused_by(error));
        }
        Err(self.failed(error))
    }

    fn failed(&self, error: impl StdError + Send + Sync + 'static) -> Error {
        use io::ErrorKind::{
            InvalidFilename, IsADirectory, NotADirectory, NotFound, PermissionDenied,
        };
        // It could not be built, or got no credentials or signature.
        if let Some(ours) = causes(&error).find_map(|cause| cause.downcast_ref::<Error>()) {
            return ours.clone();
        }
        let location = &self.location;
        let has_expired = matches!(self.access, Access::Store { expiry: Some(expiry), .. } if expiry <= Utc::now());
        let failure = match kind_of(&error) {
            Some(NotFound | NotADirectory | IsADirectory) => self.missing(),
            Some(PermissionDenied) if has_expired => {
                Error::unavailable("the credentials that the catalog vended have expired")
            }
            Some(PermissionDenied) => Error::invalid(format!(
                "access to {location} was denied; check the credentials and permissions"
            )),
            Some(InvalidFilename) => {
                Error::invalid(format!("{location} is not a usable location: {error}"))
            }
            _ => Error::unavailable(format!("cannot read {location}: {error}; retry")),
        };
        failure.caused_by(error)
    }

    fn missing(&self) -> Error {
        let message = format!(
            "{} is missing; if its snapshot has just expired, run the query again, \
             else restore the file",
            self.location
        );
        Error::Damaged(message.into())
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

/// What the types in `error` say. Its text may hold a path, and so any word.
fn kind_of(error: &(dyn StdError + 'static)) -> Option<io::ErrorKind> {
    use object_store::Error as Store;
    #[cfg(feature = "hdfs")]
    if let Some(kind) = causes(error).find_map(|cause| hdfs_kind_of(cause.downcast_ref()?)) {
        return Some(kind);
    }
    causes(error).find_map(|cause| match cause.downcast_ref() {
        Some(Store::NotFound { .. }) => Some(io::ErrorKind::NotFound),
        Some(Store::PermissionDenied { .. } | Store::Unauthenticated { .. }) => {
            Some(io::ErrorKind::PermissionDenied)
        }
        Some(Store::InvalidPath { .. }) => Some(io::ErrorKind::InvalidFilename),
        _ => cause.downcast_ref().map(io::Error::kind),
    })
}

/// A name node's error is the name of a Java class.
#[cfg(feature = "hdfs")]
fn hdfs_kind_of(error: &hdfs_native::HdfsError) -> Option<io::ErrorKind> {
    use hdfs_native::HdfsError::{FatalRPCError, GSSAPIError, NoSASLMechanism, RPCError};
    match error {
        RPCError(class, _) | FatalRPCError(class, _) => match class.rsplit('.').next()? {
            "AccessControlException" => Some(io::ErrorKind::PermissionDenied),
            "FileNotFoundException" => Some(io::ErrorKind::NotFound),
            _ => None,
        },
        GSSAPIError(..) | NoSASLMechanism => Some(io::ErrorKind::PermissionDenied),
        _ => None,
    }
}

/// `error` and its causes, with those that an [`io::Error`] wraps and its `source` skips.
pub(crate) fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |error| match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => (*error).source(),
    })
}
