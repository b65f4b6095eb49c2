//! A follower gives the model's rows, whatever its cache holds or has had to give up.

use std::time::Duration;

use datafusion_iceberg_changes::{ChangeFeed, FeedEvent, TableSource};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use rand::Rng;

use super::Trial;
use super::model::{Row, project, rows_of, same_rows};
use crate::harness::seeds;

type Events = BoxStream<'static, datafusion_iceberg_changes::Result<FeedEvent>>;

async fn until_idle(events: &mut Events) -> Vec<Row> {
    let mut batches = Vec::new();
    loop {
        match events.try_next().await.unwrap().unwrap() {
            FeedEvent::Rows(batch) => batches.push(batch),
            FeedEvent::Idle => return rows_of(&batches),
            _ => {}
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_cache_of_any_size_changes_no_row() {
    for seed in seeds(700..708) {
        let mut trial = Trial::with_statistics(seed, (seed % 2 == 0).then_some(seed));
        let mut query = trial.watching();
        while query.to.is_some() {
            query = trial.watching();
        }
        if seed % 2 == 0 {
            (query.filter, query.options.filter) = (None, None);
        }
        let mut followers = [1 << 30, 3_000, 300].map(|bytes| {
            ChangeFeed::new(TableSource::path(trial.history.table.path()), query.options.clone())
                .with_from("main")
                .with_follow(Duration::from_millis(1))
                .with_disk_cache(bytes)
                .stream(&trial.ctx)
        });
        for follower in &mut followers {
            assert_eq!(until_idle(follower).await, []);
        }
        let columns = [&["_change_type", "_commit_snapshot_id"], &query.columns[..]].concat();
        let projected = |rows: Vec<Row>| -> Vec<Row> {
            rows.iter().map(|row| project(row, &columns)).collect()
        };
        for _ in 0..8 {
            query.from = trial.history.table.head();
            for _ in 0..trial.rng.random_range(1..3) {
                if trial.history.table.version() > 1 && trial.rng.random_bool(0.7) {
                    trial.history.delete_keys(&mut trial.rng);
                } else {
                    trial.history.edit(&mut trial.rng);
                }
            }
            let expected = projected(query.expected(&trial.history).unwrap());
            for follower in &mut followers {
                let found = projected(until_idle(follower).await);
                trial.ensure(&query.sql(&trial.history), same_rows(&expected, &found));
            }
        }
    }
}
