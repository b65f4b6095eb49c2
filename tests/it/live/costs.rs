//! What a stream asks of the store, and when.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use datafusion_iceberg_changes::{ChangeFeed, ChangesOptions, FeedEvent, TableSource};
use futures::TryStreamExt;

use super::replica::insert;
use super::stream::{drain, through_store};
use crate::harness::{run, session};
use crate::support::{Mode, TestTable, orders};

/// How often a follower with this cache asks for the first data file, to give a second upsert.
async fn reads_of_old_rows(disk_cache: u64) -> usize {
    let mut table = TestTable::new(2, orders());
    table.append(&table.generate(0..1000, &["i"]));
    let first_file = table.stored_files().into_iter().find(|path| path.ends_with(".parquet"));
    let first_file = first_file.unwrap().rsplit('/').next().unwrap().to_owned();
    let (ctx, store) = through_store(&table, |_| false);
    let mut events = ChangeFeed::new(TableSource::path("s3://bucket/table"), ChangesOptions::new())
        .with_from("main")
        .with_follow(Duration::from_millis(1))
        .with_disk_cache(disk_cache)
        .stream(&ctx);
    drain(&mut events).await.unwrap();
    let mut requests_before = 0;
    for id in [7, 900] {
        requests_before = store.requests().len();
        let row = table.generate(id..id + 1, &["i", "'new'"]);
        table.commit(|commit| commit.upsert(&["id"], &row));
        assert_eq!(drain(&mut events).await.unwrap().0, format!("[ DELETE {id} INSERT {id} ]"));
    }
    let requests = store.requests();
    requests[requests_before..]
        .iter()
        .filter(|request| request.target.contains(&first_file))
        .count()
}

#[tokio::test]
async fn a_follower_finds_the_rows_of_an_upsert_in_its_cache() {
    assert_eq!(reads_of_old_rows(1 << 20).await, 0);
    assert!(reads_of_old_rows(0).await > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_follower_of_a_view_comes_to_find_scattered_keys_in_its_cache() {
    let mut table = TestTable::new(3, orders());
    table.layout.file_rows = 70_000;
    table.append(&table.generate(0..70_000, &["i", "''", "''", "i * 7919 % 35000"]));
    let file = table.stored_files().into_iter().find(|path| path.ends_with(".parquet"));
    let file = file.unwrap().rsplit('/').next().unwrap().to_owned();
    table.commit(|commit| commit.delete(Mode::MergeOnRead, "id < 35000"));
    let ((ctx, store), mut wanted) =
        (through_store(&table, |_| false), TestTable::new(2, orders()));
    insert(&mut wanted, -1);
    let tables =
        [("t", TableSource::path("s3://bucket/table")), ("w", TableSource::path(wanted.path()))];
    let view = TableSource::query("SELECT t.id FROM t JOIN w ON w.id = t.amount", tables);
    let feed = ChangeFeed::new(view, ChangesOptions::new()).with_from("main");
    let mut events = feed.with_follow(Duration::from_millis(1)).stream(&ctx);
    drain(&mut events).await.unwrap();
    // The file is copied while the follower goes on.
    for id in 35_001..35_200 {
        let before = store.requests().len();
        insert(&mut wanted, id * 7919 % 35_000);
        assert_eq!(drain(&mut events).await.unwrap().0, format!("[ INSERT {id} ]"));
        if !store.requests()[before..].iter().any(|request| request.target.contains(&file)) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    panic!("each step read the file");
}

#[tokio::test]
async fn the_first_steps_of_a_long_window_do_not_wait_for_its_last_manifests() {
    let mut table = TestTable::new(2, orders());
    (0..69).for_each(|id| _ = insert(&mut table, id));
    let earlier = table.stored_files();
    insert(&mut table, 69);
    let feed = ChangeFeed::new(TableSource::path(table.path()), ChangesOptions::new());

    let events: Vec<_> = feed.clone().stream(&session()).try_collect().await.unwrap();
    let left = events.iter().filter_map(|event| match event {
        FeedEvent::Begin(step) => Some(step.steps_left),
        _ => None,
    });
    assert!(left.eq((0..70).rev()));

    let is_last_manifest =
        |path: &String| path.ends_with("manifest.avro") && !earlier.contains(path);
    let manifest = table.stored_files().into_iter().find(is_last_manifest).unwrap();
    std::fs::write(manifest, "damaged").unwrap();
    let (mut events, mut steps) = (feed.stream(&session()), 0);
    while let Ok(event) = events.try_next().await {
        steps += usize::from(matches!(event.unwrap(), FeedEvent::End(_)));
    }
    assert_eq!(steps, 8);
}

#[tokio::test]
async fn a_large_files_footer_is_fetched_beside_its_deletes() {
    let mut table = TestTable::new(3, orders());
    table.append(&table.generate(0..10_000, &["i", "repeat(CAST(i AS VARCHAR), 40)"]));
    table.commit(|commit| commit.delete(Mode::MergeOnRead, "id = 7"));
    // The store refuses the deletion vector unless the data file is asked for meanwhile.
    let asked = Arc::new((Mutex::new(false), Condvar::new()));
    let (ctx, _store) = through_store(&table, move |request| {
        let (is_asked, signal) = (asked.0.lock().unwrap(), &asked.1);
        if request.target.ends_with(".puffin") {
            let patience = Duration::from_secs(20);
            return !*signal.wait_timeout_while(is_asked, patience, |asked| !*asked).unwrap().0;
        }
        let mut is_asked = is_asked;
        *is_asked |= request.target.ends_with(".parquet");
        signal.notify_all();
        false
    });
    let found = run(&ctx, "SELECT id FROM changes('s3://bucket/table', 'main~1')").await;
    assert_eq!(found.rows(), ["7"]);
    assert_eq!(found.metric("footers_read"), 1);
}
