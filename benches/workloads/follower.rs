//! Times what one more commit costs a follower that has caught up.

use std::time::{Duration, Instant};

use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{ChangeFeed, ChangesOptions, FeedEvent, Result, TableSource};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::index::sample;

use crate::tables::{wide_rows, wide_table};

const COMMITS: usize = 9;
const UPSERTED_ROWS: usize = 100;

/// Prints the median over commits that each upsert random keys.
pub async fn report(rows: usize) {
    let mut table = wide_table(2, rows, 8);
    let rng = &mut StdRng::seed_from_u64(1);
    for (name, cache_bytes) in [("an upsert, cached", 2 << 30), ("an upsert, no cache", 0)] {
        let mut events = ChangeFeed::new(TableSource::path(table.path()), ChangesOptions::new())
            .with_from("main")
            .with_follow(Duration::ZERO)
            .with_disk_cache(cache_bytes)
            .stream(&SessionContext::new());
        rows_until_idle(&mut events).await;
        let mut times = Vec::new();
        for _ in 0..COMMITS {
            let seed = rows + table.snapshot_ids().len();
            let upserted = wide_rows(sample(rng, rows, UPSERTED_ROWS), seed);
            table.commit(|commit| commit.upsert(&["id"], &upserted));
            let started = Instant::now();
            assert_eq!(rows_until_idle(&mut events).await, 2 * UPSERTED_ROWS);
            times.push(started.elapsed());
        }
        times.sort();
        let (changes, seconds) = (2 * UPSERTED_ROWS, times[COMMITS / 2].as_secs_f64());
        println!("{name:<34} {changes:>10} {seconds:>9.3}");
    }
}

async fn rows_until_idle(events: &mut BoxStream<'static, Result<FeedEvent>>) -> usize {
    let mut rows = 0;
    loop {
        match events.try_next().await.unwrap().unwrap() {
            FeedEvent::Rows(batch) => rows += batch.num_rows(),
            FeedEvent::Idle => return rows,
            _ => {}
        }
    }
}
