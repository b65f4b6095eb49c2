//! Caches of decoded files. Nothing goes stale: a key names immutable content, but for a table's
//! metadata file, which its reader checks against the store.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use datafusion::physical_plan::metrics::Count;
use datafusion::prelude::SessionConfig;
use moka::policy::EvictionPolicy;
use tokio::sync::Semaphore;

use crate::model::{Error, Result};

/// How many requests to remote stores a session has in flight at most, for tables' files and
/// again for finding their metadata.
const REMOTE_REQUESTS: usize = 256;

/// How many bytes of decoded data each cache may hold. 0 turns one off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheBudgets {
    /// Table metadata files. Default: 16 MiB.
    pub table_metadata: usize,
    /// Manifest lists. Default: 16 MiB.
    pub manifest_lists: usize,
    /// Manifests. Default: 64 MiB.
    pub manifests: usize,
    /// Parquet footers with their page indexes. Default: 32 MiB.
    pub footers: usize,
}

impl Default for CacheBudgets {
    fn default() -> Self {
        const MIB: usize = 1 << 20;
        Self {
            table_metadata: 16 * MIB,
            manifest_lists: 16 * MIB,
            manifests: 64 * MIB,
            footers: 32 * MIB,
        }
    }
}

/// The caches that a session's feeds share, with their bound of 256 remote requests in flight.
///
/// ```
/// use std::sync::Arc;
/// use datafusion::prelude::{SessionConfig, SessionContext};
/// use datafusion_iceberg_changes::{CacheBudgets, Caches};
///
/// let caches = Caches::new(CacheBudgets { footers: 0, ..Default::default() });
/// let ctx = SessionContext::new_with_config(SessionConfig::new().with_extension(Arc::new(caches)));
/// ```
#[derive(Debug)]
pub struct Caches {
    pub(crate) table_metadata: Cache,
    pub(crate) manifest_lists: Cache,
    pub(crate) manifests: Cache,
    pub(crate) footers: Cache,
    pub(super) remote_requests: Arc<Semaphore>,
    /// Turns of their own, since a look-up keeps its turn while its caller is not polled.
    pub(super) remote_look_ups: Semaphore,
}

impl Caches {
    /// Empty caches, each dropping its least recently used entries to stay within its budget.
    pub fn new(budgets: CacheBudgets) -> Self {
        Self {
            table_metadata: Cache::new(budgets.table_metadata),
            manifest_lists: Cache::new(budgets.manifest_lists),
            manifests: Cache::new(budgets.manifests),
            footers: Cache::new(budgets.footers),
            remote_requests: Arc::new(Semaphore::new(REMOTE_REQUESTS)),
            remote_look_ups: Semaphore::new(REMOTE_REQUESTS),
        }
    }

    /// The bytes that the caches hold now.
    pub fn bytes(&self) -> usize {
        let all = [&self.table_metadata, &self.manifest_lists, &self.manifests, &self.footers];
        all.iter().map(|cache| cache.0.weighted_size() as usize).sum()
    }

    /// The session's caches, or else fresh ones.
    pub(crate) fn of(config: &SessionConfig) -> Arc<Self> {
        config.get_extension().unwrap_or_default()
    }
}

impl Default for Caches {
    fn default() -> Self {
        Self::new(CacheBudgets::default())
    }
}

/// A least-recently-used cache with a byte budget. Concurrent loads of a key share one fetch.
pub(crate) struct Cache(moka::future::Cache<String, Entry>);

#[derive(Clone)]
struct Entry {
    value: Arc<dyn Any + Send + Sync>,
    bytes: usize,
}

impl Entry {
    fn into_value<T: Any + Send + Sync>(self) -> Result<Arc<T>> {
        self.value.downcast().map_err(|_| Error::bug("a cache holds values of two types"))
    }
}

impl Cache {
    pub fn new(budget: usize) -> Self {
        const BOOKKEEPING: usize = 256;
        let weigh = |key: &String, entry: &Entry| {
            u32::try_from(entry.bytes + key.len() + BOOKKEEPING).unwrap_or(u32::MAX)
        };
        let builder = moka::future::Cache::builder().eviction_policy(EvictionPolicy::lru());
        Cache(builder.max_capacity(budget as u64).weigher(weigh).build())
    }

    /// The value under `key`, or else the one that `load` gives, with its size in bytes.
    pub async fn get_or_load<T: Any + Send + Sync>(
        &self,
        key: String,
        hits: &Count,
        load: impl Future<Output = Result<(T, usize)>>,
    ) -> Result<Arc<T>> {
        // Boxed, since each layer of moka's futures would hold a copy.
        let load = Box::pin(async {
            let (value, bytes) = load.await?;
            Ok::<_, Error>(Entry { value: Arc::new(value), bytes })
        });
        let found =
            self.0.entry(key).or_try_insert_with(load).await.map_err(Arc::unwrap_or_clone)?;
        if found.is_fresh() {
            self.evict().await;
        } else {
            hits.add(1);
        }
        found.into_value().into_value()
    }

    pub async fn get<T: Any + Send + Sync>(&self, key: &str) -> Result<Option<Arc<T>>> {
        self.0.get(key).await.map(Entry::into_value).transpose()
    }

    pub async fn insert<T: Any + Send + Sync>(&self, key: String, value: Arc<T>, bytes: usize) {
        self.0.insert(key, Entry { value, bytes }).await;
        self.evict().await;
    }

    /// Left to itself, moka would go over the budget for some dozens of entries.
    async fn evict(&self) {
        self.0.run_pending_tasks().await;
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.weighted_size())
    }
}
