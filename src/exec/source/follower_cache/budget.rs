//! A number of bytes that claims share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub(super) struct Budget {
    limit: u64,
    used: AtomicU64,
}

/// Bytes of a budget, given back when it is dropped.
pub(super) struct Claim {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Budget {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicU64::new(0) })
    }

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
        let Budget { limit, used } = &*self.budget;
        let grow = |used: u64| used.checked_add(bytes).filter(|used| used <= limit);
        let has_grown = used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow).is_ok();
        self.bytes += if has_grown { bytes } else { 0 };
        has_grown
    }

    pub fn shrink_to(&mut self, bytes: u64) {
        let freed = self.bytes.saturating_sub(bytes);
        self.budget.used.fetch_sub(freed, Ordering::Relaxed);
        self.bytes -= freed;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
