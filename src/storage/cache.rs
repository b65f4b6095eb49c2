//! Caches of decoded files. A key names immutable content, so nothing is ever invalidated.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};

use datafusion::physical_plan::metrics::Count;
use datafusion::prelude::SessionConfig;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::model::{Error, Result};

/// How many bytes of decoded data each cache may hold. 0 turns one off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheBudgets {
    /// Table metadata files opened by path. Default: 16 MiB.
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

/// The caches that a session's feeds share.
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
}

impl Caches {
    /// Empty caches, each dropping its least recently used entries to stay within its budget.
    pub fn new(budgets: CacheBudgets) -> Self {
        Self {
            table_metadata: Cache::new(budgets.table_metadata),
            manifest_lists: Cache::new(budgets.manifest_lists),
            manifests: Cache::new(budgets.manifests),
            footers: Cache::new(budgets.footers),
        }
    }

    /// The bytes that the caches hold now.
    pub fn bytes(&self) -> usize {
        let all = [&self.table_metadata, &self.manifest_lists, &self.manifests, &self.footers];
        all.iter().map(|cache| cache.state.lock().bytes).sum()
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

type Entry = Arc<dyn Any + Send + Sync>;

/// A least-recently-used cache with a byte budget. Concurrent loads of a key share one fetch.
pub(crate) struct Cache {
    budget: usize,
    state: Mutex<State>,
}

struct State {
    entries: LruCache<String, (Entry, usize)>,
    loading: HashMap<String, Weak<OnceCell<Entry>>>,
    bytes: usize,
}

impl Cache {
    pub fn new(budget: usize) -> Self {
        let state = State { entries: LruCache::unbounded(), loading: HashMap::new(), bytes: 0 };
        Self { budget, state: Mutex::new(state) }
    }

    /// The value under `key`, or else the one that `load` gives, with its size in bytes.
    pub async fn get_or_load<T: Any + Send + Sync>(
        &self,
        key: String,
        hits: &Count,
        load: impl Future<Output = Result<(T, usize)>>,
    ) -> Result<Arc<T>> {
        let cell = self.cell(&key);
        let mut loaded = None;
        let entry = cell
            .get_or_try_init(|| async {
                let (value, bytes) = load.await?;
                loaded = Some(bytes);
                Ok::<Entry, Error>(Arc::new(value))
            })
            .await?;
        match loaded {
            Some(bytes) => self.insert(key, entry.clone(), bytes),
            None => hits.add(1),
        }
        entry.clone().downcast().map_err(|_| Error::bug("a cache holds values of two types"))
    }

    fn cell(&self, key: &str) -> Arc<OnceCell<Entry>> {
        let mut state = self.state.lock();
        if let Some((entry, _)) = state.entries.get(key) {
            return Arc::new(OnceCell::from(entry.clone()));
        }
        // Loads that failed or were dropped leave their key behind.
        state.loading.retain(|_, cell| cell.strong_count() > 0);
        state.loading.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let cell = Arc::default();
            state.loading.insert(key.to_owned(), Arc::downgrade(&cell));
            cell
        })
    }

    fn insert(&self, key: String, entry: Entry, bytes: usize) {
        const BOOKKEEPING: usize = 128;
        let bytes = bytes + key.len() + BOOKKEEPING;
        if bytes > self.budget {
            return;
        }
        let mut state = self.state.lock();
        state.bytes += bytes;
        state.bytes -= state.entries.put(key, (entry, bytes)).map_or(0, |(_, replaced)| replaced);
        while state.bytes > self.budget
            && let Some((_, (_, freed))) = state.entries.pop_lru()
        {
            state.bytes -= freed;
        }
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} bytes", self.state.lock().bytes, self.budget)
    }
}
