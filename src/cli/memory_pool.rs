//! A memory pool in which what can spill does so before what cannot has to fail.
//!
//! In DataFusion's own pools, one sort takes all that is free. Its merge then finds nothing left, and nor
//! does an operator that has no rows yet to spill.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;

use datafusion::common::{human_readable_size, resources_err};
use datafusion::error::Result;
use datafusion::execution::memory_pool::{
    MemoryLimit, MemoryPool, MemoryReservation, TrackConsumersPool,
};
use parking_lot::Mutex;

/// DataFusion's operators spill this far below the limit, and their small needs are met this far past it.
const WIDEST_MARGIN: usize = 32 << 20;
const SMALL_NEED: usize = 16 << 20;
/// Spilling less than this would gain little.
const LEAST_SPILL: usize = 4 << 20;
const CONSUMERS_IN_AN_ERROR: NonZeroUsize = NonZeroUsize::new(5).unwrap();

pub fn memory_pool(limit: usize) -> Arc<dyn MemoryPool> {
    let pool = SpillFirst { limit, used: Mutex::default() };
    Arc::new(TrackConsumersPool::new(pool, CONSUMERS_IN_AN_ERROR))
}

#[derive(Debug)]
struct SpillFirst {
    limit: usize,
    used: Mutex<Used>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Used {
    all: usize,
    /// Of those, the bytes of sorts. As many again are kept free for their merges.
    sorted: usize,
}

impl Used {
    fn changed(self, reservation: &MemoryReservation, change: impl Fn(usize) -> usize) -> Self {
        let is_sort = reservation.consumer().name().starts_with("ExternalSorter[");
        Self {
            all: change(self.all),
            sorted: if is_sort { change(self.sorted) } else { self.sorted },
        }
    }
}

impl SpillFirst {
    /// Whether `reservation` may have `more`, which would leave `used`.
    fn allows(&self, reservation: &MemoryReservation, more: usize, used: Used) -> bool {
        let (consumer, held) = (reservation.consumer(), reservation.size());
        let (margin, with_merges) =
            (WIDEST_MARGIN.min(self.limit / 4), used.all.saturating_add(used.sorted));
        if consumer.name().starts_with("Change") {
            // A feed makes do with what it is given.
            with_merges <= self.limit
        } else if consumer.can_spill() {
            // An aggregate gives up its reservation to spill, and then asks again for what it still holds.
            (held < LEAST_SPILL && more <= self.limit) || with_merges <= self.limit - margin
        } else if held == 0 || held.saturating_add(more) <= SMALL_NEED {
            used.all <= self.limit.saturating_add(margin)
        } else {
            used.all <= self.limit
        }
    }
}

impl MemoryPool for SpillFirst {
    fn name(&self) -> &str {
        "spill_first"
    }

    fn grow(&self, reservation: &MemoryReservation, more: usize) {
        let mut used = self.used.lock();
        *used = used.changed(reservation, |bytes| bytes.saturating_add(more));
    }

    fn shrink(&self, reservation: &MemoryReservation, less: usize) {
        let mut used = self.used.lock();
        *used = used.changed(reservation, |bytes| bytes.saturating_sub(less));
    }

    fn try_grow(&self, reservation: &MemoryReservation, more: usize) -> Result<()> {
        let mut used = self.used.lock();
        let grown = used.changed(reservation, |bytes| bytes.saturating_add(more));
        if more > 0 && !self.allows(reservation, more, grown) {
            let (name, more) = (reservation.consumer().name(), human_readable_size(more));
            return resources_err!("{name} needs {more} more, which is past {self}");
        }
        *used = grown;
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.used.lock().all
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.limit)
    }
}

impl fmt::Display for SpillFirst {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the memory limit of {}", human_readable_size(self.limit))
    }
}

#[cfg(test)]
mod tests {
    use datafusion::execution::memory_pool::MemoryConsumer;
    use datafusion::execution::runtime_env::RuntimeEnvBuilder;
    use datafusion::prelude::{SessionConfig, SessionContext};

    use super::*;

    const LIMIT: usize = 32 << 20;

    /// The second pool is there to show that DataFusion still needs ours, and names its sorts so.
    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    async fn a_sort_by_wide_keys_spills() {
        let ours = RuntimeEnvBuilder::new().with_memory_pool(memory_pool(LIMIT));
        let greedy = RuntimeEnvBuilder::new().with_memory_limit(LIMIT, 1.0);
        for (runtime, expected) in [(ours, Some(60_000)), (greedy, None)] {
            let config = SessionConfig::new().with_target_partitions(1).with_batch_size(500);
            let config = config.with_sort_spill_reservation_bytes(1 << 20);
            let ctx = SessionContext::new_with_config_rt(config, runtime.build_arc().unwrap());
            let query = "SELECT lpad(CAST(value * 7919 % 60000 AS text), 900) AS k, value \
                         FROM range(60000) ORDER BY k, upper(k), value";
            let sorted = ctx.sql(query).await.unwrap().collect().await;
            let rows = sorted.ok().map(|all| all.iter().map(|rows| rows.num_rows()).sum::<usize>());
            assert_eq!((rows, ctx.runtime_env().memory_pool.reserved()), (expected, 0));
        }
    }

    #[test]
    fn a_full_pool_still_meets_small_needs_but_not_a_feeds() {
        let pool = memory_pool(LIMIT);
        let of = |name| MemoryConsumer::new(name).register(&pool);
        let (join, feed, merge) = (of("join"), of("ChangesExec[pages]"), of("merge"));
        join.try_grow(LIMIT).unwrap();
        assert!(join.try_grow(1).is_err() && feed.try_grow(1).is_err());
        merge.try_grow(LIMIT / 4).unwrap();
        assert!(of("another").try_grow(1).is_err());

        let groups = MemoryConsumer::new("groups").with_can_spill(true).register(&pool);
        groups.try_grow(LEAST_SPILL).unwrap();
        assert!(groups.try_grow(1).is_err());
    }
}
