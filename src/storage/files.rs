//! Fetches a table's files by their recorded locations.

use std::error::Error as StdError;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use datafusion::execution::object_store::ObjectStoreRegistry;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::io::FileIO;
use itertools::Itertools;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};
use url::Url;

use super::Caches;
use crate::model::{Error, Metrics, Result};

/// Ranges closer than this are fetched as one. Requests to a remote store are slow and
/// billed; local ones are nearly free.
const REMOTE_GAP: u64 = 64 << 10;
const LOCAL_GAP: u64 = 512;
const RANGES_AT_ONCE: usize = 16;

/// What fetches bytes.
#[derive(Clone)]
pub(crate) enum Backend {
    Stores(Arc<dyn ObjectStoreRegistry>),
    FileIo(FileIO),
}

/// A table that lies somewhere else than its metadata records.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Relocation {
    pub recorded: String,
    pub actual: String,
}

/// Access to one table's files, with the caches and counters of one query.
#[derive(Clone)]
pub(crate) struct Files {
    pub backend: Backend,
    pub relocation: Option<Relocation>,
    /// Tells apart tables that use the same locations in different stores.
    pub cache_scope: String,
    pub caches: Arc<Caches>,
    pub metrics: Metrics,
}

/// A backend's own `Debug` may hold credentials.
impl fmt::Debug for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Files").field("relocation", &self.relocation).finish_non_exhaustive()
    }
}

impl Files {
    pub fn new(backend: Backend, caches: Arc<Caches>) -> Self {
        Self {
            backend,
            relocation: None,
            cache_scope: String::new(),
            caches,
            metrics: Metrics::default(),
        }
    }

    /// Where the file recorded at `location` is read from.
    pub fn resolve(&self, location: &str) -> String {
        let moved = self.relocation.as_ref().and_then(|relocation| {
            let root = without_scheme(&relocation.recorded).trim_end_matches('/');
            let inside = without_scheme(location).strip_prefix(root)?;
            inside.starts_with('/').then(|| format!("{}{inside}", relocation.actual))
        });
        moved.unwrap_or_else(|| location.to_owned())
    }

    pub fn cache_key(&self, location: &str, variant: impl fmt::Display) -> String {
        format!("{} {variant} {}", self.cache_scope, self.resolve(location))
    }

    /// The error for a file that cannot be decoded.
    pub fn corrupt(&self, location: &str, problem: impl fmt::Display) -> Error {
        Error::corrupt(&self.resolve(location), problem)
    }

    /// Whether each request for `location` is cheap.
    pub fn is_local(&self, location: &str) -> bool {
        split_remote(&self.resolve(location)).is_none()
    }

    pub async fn read(&self, location: &str) -> Result<Bytes> {
        let location = &self.resolve(location);
        self.metrics.requests.add(1);
        match &self.backend {
            Backend::Stores(stores) => {
                let (store, path) = locate(stores.as_ref(), location)?;
                let bytes = async { store.get(&path).await?.bytes().await };
                bytes.await.map_err(|error| read_failed(location, error))
            }
            Backend::FileIo(io) => {
                let bytes = async { io.new_input(location)?.read().await };
                bytes.await.map_err(|error| read_failed(location, error))
            }
        }
    }

    pub async fn size(&self, location: &str) -> Result<u64> {
        let location = &self.resolve(location);
        self.metrics.requests.add(1);
        match &self.backend {
            Backend::Stores(stores) => {
                let (store, path) = locate(stores.as_ref(), location)?;
                store
                    .head(&path)
                    .await
                    .map(|meta| meta.size)
                    .map_err(|error| read_failed(location, error))
            }
            Backend::FileIo(io) => {
                let meta = async { io.new_input(location)?.metadata().await };
                meta.await.map(|meta| meta.size).map_err(|error| read_failed(location, error))
            }
        }
    }

    /// The bytes in `range`, all of them. `None` if the file ends before it does.
    pub async fn try_read_range(&self, location: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let resolved = &self.resolve(location);
        self.metrics.requests.add(1);
        let fetched = match &self.backend {
            Backend::Stores(stores) => {
                let (store, path) = locate(stores.as_ref(), resolved)?;
                let bytes = match self.is_local(location) {
                    // One trip to a blocking thread, where `get_range` makes two.
                    true => store
                        .get_ranges(&path, std::slice::from_ref(&range))
                        .await
                        .map(|mut one| one.pop().unwrap_or_default()),
                    false => store.get_range(&path, range.clone()).await,
                };
                bytes.map_err(|error| read_failed(resolved, error))
            }
            Backend::FileIo(io) => {
                let bytes =
                    async { io.new_input(resolved)?.reader().await?.read(range.clone()).await };
                bytes.await.map_err(|error| read_failed(resolved, error))
            }
        };
        let failure = match fetched {
            Ok(bytes) if bytes.len() as u64 == range.end - range.start => {
                self.metrics.bytes_read.add(bytes.len());
                return Ok(Some(bytes));
            }
            Ok(_) => Error::unavailable(format!("the store cut a read of {resolved} short; retry")),
            Err(error) if error.is_retryable() => error,
            Err(error) => return Err(error),
        };
        // Stores report a range past the end in many ways; the size tells it from a fault.
        match self.size(location).await {
            Ok(size) if size < range.end => Ok(None),
            _ => Err(failure),
        }
    }

    pub async fn read_range(&self, location: &str, range: Range<u64>) -> Result<Bytes> {
        let end = range.end;
        let bytes = self.try_read_range(location, range).await?;
        bytes.ok_or_else(|| self.corrupt(location, format_args!("it ends before byte {end}")))
    }

    /// Sorts `ranges`, and joins those that are cheaper to fetch as one.
    pub fn coalesce(&self, location: &str, ranges: &[Range<u64>]) -> Vec<Range<u64>> {
        let gap = if self.is_local(location) { LOCAL_GAP } else { REMOTE_GAP };
        let sorted = ranges.iter().cloned().sorted_by_key(|range| range.start);
        sorted
            .coalesce(|a, b| {
                if b.start <= a.end.saturating_add(gap) {
                    Ok(a.start..a.end.max(b.end))
                } else {
                    Err((a, b))
                }
            })
            .collect()
    }

    /// Fetches `ranges` concurrently.
    pub async fn read_ranges(&self, location: &str, ranges: Vec<Range<u64>>) -> Result<Vec<Bytes>> {
        if let Some(pieces) = self.read_local_ranges(location, &ranges).await {
            return Ok(pieces);
        }
        let reads = ranges.into_iter().map(|range| self.read_range(location, range)).collect_vec();
        if reads.len() <= RANGES_AT_ONCE {
            return try_join_all(reads).await;
        }
        stream::iter(reads).buffered(RANGES_AT_ONCE).boxed().try_collect().await
    }

    /// All `ranges` of a local file in one call. After a failure, single reads tell its kind.
    async fn read_local_ranges(&self, location: &str, ranges: &[Range<u64>]) -> Option<Vec<Bytes>> {
        let Backend::Stores(stores) = &self.backend else { return None };
        if ranges.len() < 2 || !self.is_local(location) {
            return None;
        }
        let (store, path) = locate(stores.as_ref(), &self.resolve(location)).ok()?;
        self.metrics.requests.add(1);
        let pieces = store.get_ranges(&path, ranges).await.ok()?;
        let lengths = ranges.iter().map(|range| (range.end - range.start) as usize);
        pieces.iter().map(Bytes::len).eq(lengths).then(|| {
            self.metrics.bytes_read.add(pieces.iter().map(Bytes::len).sum());
            pieces
        })
    }
}

/// `s3://b/k` and `s3a://b/k` name one file, as do `file:/a`, `file:///a` and `/a`.
fn without_scheme(location: &str) -> &str {
    let rest = location.split_once(":/").filter(|(scheme, _)| !scheme.contains('/'));
    rest.map_or(location, |(_, rest)| rest).trim_start_matches('/')
}

/// The scheme, authority and key of a location that is not on the local file system.
pub(crate) fn split_remote(location: &str) -> Option<(&str, &str, &str)> {
    let (scheme, rest) = location.split_once("://")?;
    let (authority, key) = rest.split_once('/').unwrap_or((rest, ""));
    (scheme != "file" && !scheme.contains('/')).then_some((scheme, authority, key))
}

/// The store that holds `location`, and the key in it. Keys are literal: `%2F` is not a slash.
pub(crate) fn locate(
    stores: &dyn ObjectStoreRegistry,
    location: &str,
) -> Result<(Arc<dyn ObjectStore>, Path)> {
    let unusable = |problem: &dyn fmt::Display| {
        Error::invalid(format!("{location} is not a usable location: {problem}"))
    };
    let (scheme, authority, key) = match split_remote(location) {
        Some((scheme, authority, key)) => (scheme, authority, key.to_owned()),
        None => {
            let parts = without_scheme(location).split('/');
            ("file", "", parts.filter(|part| !matches!(*part, "" | ".")).join("/"))
        }
    };
    let store = |scheme: &str| {
        let url =
            Url::parse(&format!("{scheme}://{authority}/")).map_err(|error| unusable(&error))?;
        stores.get_store(&url).map_err(|error| match Error::find(&error) {
            Some(ours) => ours.clone(),
            None => Error::invalid(format!(
                "cannot read {location}: the session has no object store for {url}; \
                 register one with `register_object_store`"
            ))
            .caused_by(error),
        })
    };
    let store = match store(scheme) {
        Err(_) if matches!(scheme, "s3a" | "s3n") => store("s3"),
        found => found,
    };
    Ok((store?, Path::parse(key).map_err(|error| unusable(&error))?))
}

/// Sorts a store's error by what the caller can do about it.
pub(crate) fn read_failed(location: &str, error: impl StdError + Send + Sync + 'static) -> Error {
    use object_store::Error as Store;
    let causes = || std::iter::successors(Some(&error as &dyn StdError), |error| (*error).source());
    let kind = causes().find_map(|cause| match cause.downcast_ref() {
        Some(Store::NotFound { .. }) => Some(io::ErrorKind::NotFound),
        Some(Store::PermissionDenied { .. } | Store::Unauthenticated { .. }) => {
            Some(io::ErrorKind::PermissionDenied)
        }
        _ => cause.downcast_ref().map(io::Error::kind),
    });
    // iceberg's own storages keep nothing but the text of an error.
    let text = error.to_string();
    let missing =
        ["No such file", "File not found", "NotFound"].iter().any(|words| text.contains(words));
    let ours = causes().find_map(|cause| cause.downcast_ref::<Error>()).cloned();
    let failure = match kind {
        _ if let Some(ours) = ours => return ours,
        Some(io::ErrorKind::PermissionDenied) => Error::invalid(format!(
            "access to {location} was denied; check the credentials and permissions"
        )),
        _ if kind == Some(io::ErrorKind::NotFound) || (kind.is_none() && missing) => {
            let message = format!(
                "{location} is missing; if its snapshot has just expired, run the query again, \
                 else restore the file"
            );
            Error::Damaged(message.into())
        }
        _ => Error::unavailable(format!("cannot read {location}: {text}; retry")),
    };
    failure.caused_by(error)
}
