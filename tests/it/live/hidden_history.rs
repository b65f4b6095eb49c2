//! A cursor goes on from a snapshot that its table no longer shows, while its files are there.

use std::fs;

use datafusion_iceberg_changes::{
    ChangeFeed, ChangesOptions, Cursor, Error, FeedEvent, ReplicaFeed, Result, TableSource,
};
use futures::TryStreamExt;

use super::replica::insert;
use super::stream::drain;
use crate::harness::{NO_CACHES, session_caching};
use crate::quirks::forge::AvroFile;
use crate::support::{Mode, TestTable, orders};

fn feed(table: &TestTable) -> ChangeFeed {
    ChangeFeed::new(TableSource::path(table.path()), ChangesOptions::new())
}

async fn resume(table: &TestTable, cursor: &Cursor) -> Result<(String, Option<Cursor>)> {
    let stored = serde_json::from_str(&serde_json::to_string(cursor).unwrap()).unwrap();
    drain(&mut feed(table).with_cursor(stored).stream(&session_caching(NO_CACHES))).await
}

/// A table of the ids 1 and 2, and a cursor at its head.
async fn delivered(version: u8) -> (TestTable, Cursor) {
    let mut table = TestTable::new(version, orders());
    insert(&mut table, 1);
    insert(&mut table, 2);
    let (_, cursor) = drain(&mut feed(&table).stream(&session_caching(NO_CACHES))).await.unwrap();
    (table, cursor.unwrap())
}

fn delete(table: &mut TestTable, id: i64) -> i64 {
    table.commit(|commit| commit.delete(Mode::CopyOnWrite, &format!("id = {id}")))
}

#[tokio::test]
async fn a_catalog_that_shows_one_snapshot_is_followed() {
    for version in [1, 2, 3] {
        let (mut table, mut cursor) = delivered(version).await;
        for id in 3..6 {
            delete(&mut table, id - 2);
            insert(&mut table, id);
            table.publish_as_nessie();
            let (seen, next) = resume(&table, &cursor).await.unwrap();
            assert_eq!(seen, format!("start [ DELETE {} INSERT {id} ]", id - 2));
            cursor = next.unwrap();
            assert_eq!(resume(&table, &cursor).await.unwrap().0, "start");
        }
    }
}

#[tokio::test]
async fn an_expiry_that_leaves_the_files_costs_no_reload_and_repeats_no_commit() {
    let (mut table, cursor) = delivered(2).await;
    table.rollback(table.snapshot_ids()[0]);
    insert(&mut table, 3);
    delete(&mut table, 1);
    table.expire_leaving_holes(&[cursor.snapshot_id.unwrap()]);
    let (seen, _) = resume(&table, &cursor).await.unwrap();
    assert_eq!(seen, "start [ DELETE 2 INSERT 3 ] [ DELETE 1 ]");

    let rows = ReplicaFeed::new(feed(&table)).rows_at(&cursor).stream(&session_caching(NO_CACHES));
    let count = |count, event| async move {
        Ok(count + if let FeedEvent::Rows(rows) = event { rows.num_rows() } else { 0 })
    };
    assert_eq!(rows.try_fold(0, count).await.unwrap(), 2);
}

#[tokio::test]
async fn a_lost_or_cut_file_of_that_snapshot_needs_a_reload() {
    for damage in ["list", "cut list", "manifest", "data"] {
        let (mut table, cursor) = delivered(2).await;
        let (list, manifests) = (cursor.manifest_list.clone().unwrap(), table.manifest_paths());
        let data = table.files()[0].path().to_owned();
        table.commit(|commit| commit.remove_files(|_| true));
        table.publish_as_nessie();
        match damage {
            "list" => fs::remove_file(list).unwrap(),
            "manifest" => fs::remove_file(&manifests[0]).unwrap(),
            "data" => fs::remove_file(data).unwrap(),
            _ => {
                let mut list = AvroFile::read(&list);
                list.records.clear();
                list.write();
            }
        }
        let error = resume(&table, &cursor).await.unwrap_err();
        assert!(matches!(error, Error::NeedsFullReload(_)), "{damage}: {error}");
    }
}
