//! Fetches a table's files by their recorded locations.
//!
//! Callers may ask for everything at once: a session's remote requests wait for their turn here.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::runtime::SpawnedTask;
use futures::future::try_join_all;
use itertools::Itertools;
use tracing::Instrument;

use super::backend::Backend;
use super::cache::Caches;
use super::location::Location;
use super::object::{Listed, Object, Stamp};
use super::relocation::Relocation;
use crate::model::{Error, Metrics, Result};

/// Ranges closer than this are fetched as one. Requests to a remote store are slow and
/// billed; local ones are nearly free.
const REMOTE_GAP: u64 = 64 << 10;
const LOCAL_GAP: u64 = 512;

/// Access to one table's files, with the caches and counters of one query.
///
/// A missing file is [`Error::Damaged`], and a forbidden one [`Error::InvalidRequest`].
#[derive(Clone)]
pub(crate) struct Files {
    pub backend: Backend,
    pub relocation: Option<Relocation>,
    /// Tells apart tables that use the same locations in different stores.
    pub cache_scope: String,
    pub caches: Arc<Caches>,
    pub metrics: Metrics,
    /// Whether requests stay in the caller's task, where an engine's stores see its task-locals.
    pub is_look_up: bool,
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
            is_look_up: false,
        }
    }

    /// For finding and reading a table's metadata file.
    pub fn for_look_up(backend: Backend, caches: Arc<Caches>) -> Self {
        Self { is_look_up: true, ..Self::new(backend, caches) }
    }

    /// Where the file recorded at `location` is read from.
    pub fn resolve(&self, location: &str) -> String {
        let moved = self.relocation.as_ref().and_then(|relocation| relocation.apply(location));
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
        Location::parse(&self.resolve(location)).is_local()
    }

    pub async fn read(&self, location: &str) -> Result<Bytes> {
        Ok(self.read_stamped(location).await?.0)
    }

    pub async fn read_stamped(&self, location: &str) -> Result<(Bytes, Stamp)> {
        self.request(location, |file| async move { file.read().await }).await
    }

    pub async fn size(&self, location: &str) -> Result<u64> {
        Ok(self.stamp(location).await?.size)
    }

    pub async fn stamp(&self, location: &str) -> Result<Stamp> {
        self.request(location, |file| async move { file.stamp().await }).await
    }

    /// The files in `folder`.
    pub async fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        self.request(folder, |folder| async move { folder.list().await }).await
    }

    /// The files in `folder` between two names, and maybe earlier ones, if the store lists in order.
    pub async fn list_between(&self, folder: &str, names: Range<String>) -> Result<Vec<Listed>> {
        let list = move |folder: Object| {
            let names = names.clone();
            async move { folder.list_between(names).await }
        };
        self.request(folder, list).await
    }

    /// The bytes in `range`, all of them. `None` if the file ends before it does.
    pub async fn try_read_range(&self, location: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let pieces = self.try_read_ranges(location, vec![range]).await?;
        Ok(pieces.and_then(|mut pieces| pieces.pop()))
    }

    pub async fn read_range(&self, location: &str, range: Range<u64>) -> Result<Bytes> {
        let end = range.end;
        self.try_read_range(location, range).await?.ok_or_else(|| self.too_short(location, end))
    }

    /// Fetches `ranges` concurrently.
    pub async fn read_ranges(&self, location: &str, ranges: Vec<Range<u64>>) -> Result<Vec<Bytes>> {
        let Some(end) = ranges.iter().map(|range| range.end).max() else { return Ok(Vec::new()) };
        self.try_read_ranges(location, ranges).await?.ok_or_else(|| self.too_short(location, end))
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

    async fn try_read_ranges(
        &self,
        location: &str,
        ranges: Vec<Range<u64>>,
    ) -> Result<Option<Vec<Bytes>>> {
        let read = |ranges: Vec<Range<u64>>| {
            self.request(location, move |file| {
                let ranges = ranges.clone();
                async move { file.read_ranges(&ranges).await }
            })
        };
        let fetched = if self.is_local(location) {
            read(ranges.clone()).await
        } else {
            let requests = ranges.iter().map(|range| read(vec![range.clone()])).collect_vec();
            try_join_all(requests).await.map(|pieces| pieces.concat())
        };
        let is_whole = |pieces: &[Bytes]| {
            let lengths = ranges.iter().map(|range| range.end - range.start);
            pieces.iter().map(|piece| piece.len() as u64).eq(lengths)
        };
        let failure = match fetched {
            Ok(pieces) if is_whole(&pieces) => {
                self.metrics.bytes_read.add(pieces.iter().map(Bytes::len).sum());
                return Ok(Some(pieces));
            }
            Ok(_) => Error::unavailable(format!(
                "the store cut a read of {} short; retry",
                self.resolve(location)
            )),
            Err(error) if error.is_retryable() && error.retry_after().is_none() => error,
            Err(error) => return Err(error),
        };
        // Stores report a range past the end in many ways; the size tells it from a fault.
        match self.size(location).await {
            Ok(size) if ranges.iter().any(|range| size < range.end) => Ok(None),
            _ => Err(failure),
        }
    }

    fn too_short(&self, location: &str, end: u64) -> Error {
        self.corrupt(location, format_args!("it ends before byte {end}"))
    }

    /// `request` may be made twice, since a store may refuse credentials that can be renewed.
    async fn request<T, F>(
        &self,
        location: &str,
        request: impl Fn(Object) -> F + Send + Sync + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.metrics.requests.add(1);
        let location = self.resolve(location);
        if Location::parse(&location).is_local() {
            return self.backend.request(&location, request).await;
        }
        if self.is_look_up {
            let _turn = self.caches.remote_look_ups.acquire().await;
            return self.backend.request(&location, request).await;
        }
        // In a task of its own, a request ends and frees its turn even if its caller is not polled.
        let (turns, backend) = (self.caches.remote_requests.clone(), self.backend.clone());
        let in_turn = async move {
            let _turn = turns.acquire().await.map_err(|error| Error::bug(error.to_string()))?;
            backend.request(&location, request).await
        };
        let outcome = SpawnedTask::spawn(in_turn.in_current_span()).join_unwind().await;
        outcome
            .map_err(|error| Error::unavailable("the runtime is shutting down").caused_by(error))?
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use datafusion::execution::object_store::{DefaultObjectStoreRegistry, ObjectStoreRegistry};
    use futures::FutureExt;
    use object_store::ObjectStoreExt;
    use object_store::memory::InMemory;

    use super::*;

    #[tokio::test]
    async fn requests_wait_for_their_turn_and_none_keeps_it_while_unpolled() {
        let (store, stores) = (InMemory::new(), DefaultObjectStoreRegistry::new());
        store.put(&"file".into(), vec![7; 1000].into()).await.unwrap();
        stores.register_store(&"memory://b".parse().unwrap(), Arc::new(store));
        let files = Files::new(Backend::Stores(Arc::new(stores)), Arc::default());
        let turns = &files.caches.remote_requests;
        let all_turns = turns.acquire_many(turns.available_permits() as u32).await.unwrap();

        let ranges = (0..1000).map(|at| at..at + 1).collect();
        let mut paused = files.read_ranges("memory://b/file", ranges).boxed();
        assert!(tokio::time::timeout(Duration::from_millis(10), &mut paused).await.is_err());
        drop(all_turns);
        assert_eq!(files.size("memory://b/file").await.unwrap(), 1000);
        assert_eq!(paused.await.unwrap().concat(), [7; 1000]);
    }
}
