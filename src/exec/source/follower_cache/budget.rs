//! The memory and disk that all followers of a session share.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Weak};

use datafusion::execution::TaskContext;
use datafusion::execution::disk_manager::DiskManager;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnv;
use parking_lot::Mutex;

use crate::exec::runtime::memory_limit;
use crate::exec::source::position_deletes::positions_cache;
use crate::storage::Cache;

/// The most that indexes take: room for 16 million live rows.
const MOST_INDEX_BYTES: u64 = 128 << 20;

/// What the followers on one `RuntimeEnv` have in common, as they do its pool and disk manager.
pub(super) struct Commons {
    runtime: Arc<RuntimeEnv>,
    pub positions: Arc<Cache>,
    pub index_memory: Arc<Budget>,
    disk_used: Arc<AtomicU64>,
}

impl Commons {
    pub fn of(context: &TaskContext) -> Arc<Self> {
        static BY_RUNTIME: LazyLock<Mutex<HashMap<usize, Weak<Commons>>>> =
            LazyLock::new(Mutex::default);
        let (runtime, mut all) = (context.runtime_env(), BY_RUNTIME.lock());
        let address = Arc::as_ptr(&runtime).addr();
        if let Some(commons) = all.get(&address).and_then(Weak::upgrade) {
            return commons;
        }
        let index_memory = Budget {
            limit: MOST_INDEX_BYTES.min(memory_limit(context) as u64 / 4),
            used: Arc::default(),
            pool: Some(
                MemoryConsumer::new("ChangeFeed[key indexes]").register(&runtime.memory_pool),
            ),
        };
        let (positions, index_memory) = (positions_cache(), Arc::new(index_memory));
        let commons =
            Arc::new(Self { runtime, positions, index_memory, disk_used: Arc::default() });
        all.retain(|_, commons| commons.strong_count() > 0);
        all.insert(address, Arc::downgrade(&commons));
        commons
    }

    pub fn disk_manager(&self) -> &Arc<DiskManager> {
        &self.runtime.disk_manager
    }

    /// Room for a follower while all of them have under `bytes`. Half the disk is left for spills.
    pub fn disk(&self, bytes: u64) -> Arc<Budget> {
        let disks = self.disk_manager();
        let most = if disks.tmp_files_enabled() { disks.max_temp_directory_size() / 2 } else { 0 };
        Arc::new(Budget { limit: bytes.min(most), used: self.disk_used.clone(), pool: None })
    }
}

/// A number of bytes that claims share.
pub(super) struct Budget {
    limit: u64,
    used: Arc<AtomicU64>,
    /// Where they must be found as well, if they are memory.
    pool: Option<MemoryReservation>,
}

/// Bytes of a budget, given back when it is dropped.
pub(super) struct Claim {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Budget {
    pub fn free(&self) -> u64 {
        self.limit.saturating_sub(self.used.load(Ordering::Relaxed))
    }

    pub fn is_mostly_used(&self) -> bool {
        self.free() < self.limit / 4
    }

    pub fn claim(self: &Arc<Self>) -> Claim {
        Claim { budget: self.clone(), bytes: 0 }
    }
}

impl Claim {
    /// Whether there was room for `bytes` more.
    pub fn try_grow(&mut self, bytes: u64) -> bool {
        let Budget { limit, used, pool } = &*self.budget;
        let grow = |used: u64| used.checked_add(bytes).filter(|used| used <= limit);
        if used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow).is_err() {
            return false;
        }
        if pool.as_ref().is_some_and(|pool| pool.try_grow(bytes as usize).is_err()) {
            used.fetch_sub(bytes, Ordering::Relaxed);
            return false;
        }
        self.bytes += bytes;
        true
    }

    pub fn shrink_to(&mut self, bytes: u64) {
        let freed = self.bytes.saturating_sub(bytes);
        self.budget.used.fetch_sub(freed, Ordering::Relaxed);
        self.budget.pool.iter().for_each(|pool| pool.shrink(freed as usize));
        self.bytes -= freed;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use datafusion::execution::runtime_env::RuntimeEnvBuilder;

    use super::*;

    #[test]
    fn followers_share_one_budget_from_the_pool() {
        let runtime = RuntimeEnvBuilder::new().with_memory_limit(400, 1.0).build_arc().unwrap();
        let context = TaskContext::default().with_runtime(runtime.clone());
        let (one, other) = (Commons::of(&context), Commons::of(&context));
        let (mut first, mut second) = (one.index_memory.claim(), other.index_memory.claim());
        assert!(first.try_grow(80) && !second.try_grow(30));
        assert_eq!(runtime.memory_pool.reserved(), 80);
        drop(first);

        let query = MemoryConsumer::new("query").register(&runtime.memory_pool);
        query.grow(390);
        assert!(!second.try_grow(30) && second.try_grow(10));

        let (mut first, mut second) = (one.disk(100).claim(), other.disk(100).claim());
        assert!(first.try_grow(80) && !second.try_grow(30));
        assert!(Commons::of(&TaskContext::default()).disk(100).claim().try_grow(100));
    }
}
