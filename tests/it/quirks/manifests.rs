//! Manifests and lists that are unusual, or record wrong figures.

use std::sync::Arc;

use apache_avro::types::Value as Avro;
use arrow::array::Int64Array;
use datafusion_iceberg_changes::Error;
use iceberg::metadata_columns::RESERVED_FIELD_ID_DELETE_FILE_PATH;
use iceberg::spec::{Datum, Transform};
use serde_json::json;

use super::forge::{AvroFile, batch, parquet, table_of_ids};
use crate::bad_input::{FEED, session_of, table_with_deletes};
use crate::harness::{feed_error, rows};
use crate::support::{Mode, Scope, TableFile, TestTable, orders};

/// Checks that the feed of a table with every kind of file is the same after `edit`.
async fn changes_nothing(edit: impl Fn(&mut AvroFile)) {
    let counts = "SELECT _change_type, count(*) FROM changes('shop_orders', NULL) GROUP BY 1";
    for version in [2, 3] {
        let table = table_with_deletes(version);
        let ctx = session_of(&table).await;
        let expected = rows(&ctx, FEED).await;
        AvroFile::edit_all(&table, &edit);
        assert_eq!(rows(&ctx, FEED).await, expected);
        assert_eq!(rows(&ctx, counts).await, ["DELETE 6", "INSERT 21"]);
    }
}

#[tokio::test]
async fn fields_without_ids_are_found_by_name() {
    changes_nothing(|file| file.remove("field-id")).await;
}

#[tokio::test]
async fn avros_own_codecs_are_unpacked_and_another_is_no_damage() {
    changes_nothing(|file| file.codec = "bzip2").await;
    changes_nothing(|file| file.codec = "xz").await;
    let table = table_of_ids(1);
    AvroFile::edit_all(&table, |file| file.codec = "lzo");
    assert!(matches!(feed_error(&session_of(&table).await, FEED).await, Error::Unsupported(_)));
}

#[tokio::test]
async fn a_list_may_overstate_each_whole_manifest() {
    changes_nothing(|file| {
        file.set("manifest_length", &Avro::Long(1_000_000));
        file.set("existing_files_count", &Avro::Int(4));
    })
    .await;
}

#[tokio::test]
async fn a_manifest_of_deletes_may_be_listed_as_data() {
    let mislabel = |file: &mut AvroFile| {
        if file.schema["name"] == "manifest_file" {
            file.set("content", &Avro::Int(0));
        }
    };
    changes_nothing(mislabel).await;

    // The last commit touches no manifest of deletes, and its rows depend on one.
    let mut table = table_of_ids(3);
    let key = table.generate(1..2, &["i"]);
    table.commit(|commit| commit.delete_keys(Scope::Global, &["id"], &key));
    table.commit(|commit| commit.remove_files(TableFile::is_data));
    AvroFile::edit_all(&table, mislabel);
    assert_eq!(last_commit(&table).await, ["0 DELETE", "2 DELETE"]);
}

async fn last_commit(table: &TestTable) -> Vec<String> {
    let query = "SELECT id, _change_type FROM changes('shop_orders', 'main~1')";
    rows(&session_of(table).await, query).await
}

#[tokio::test]
async fn an_entry_without_an_age_is_read_unless_an_equality_delete_needs_it() {
    let forget_ages = |table: &TestTable| {
        for path in table.manifest_paths() {
            let mut manifest = AvroFile::read(&path);
            manifest.remove("sequence_number");
            manifest.write();
        }
    };
    let mut table = TestTable::new(2, orders());
    table.layout.file_rows = 2;
    table.append(&table.generate(0..6, &["i"]));
    table.commit(|commit| commit.delete(Mode::CopyOnWrite, "id < 2"));
    forget_ages(&table);
    assert_eq!(last_commit(&table).await, ["0 DELETE", "1 DELETE"]);
    table.commit(|commit| commit.delete(Mode::MergeOnRead, "id = 2"));
    assert_eq!(last_commit(&table).await, ["2 DELETE"]);
    let key = table.generate(3..4, &["i"]);
    table.commit(|commit| commit.delete_keys(Scope::Global, &["id"], &key));
    assert_eq!(last_commit(&table).await, ["3 DELETE"]);

    table.commit(|commit| commit.delete(Mode::CopyOnWrite, "id >= 4"));
    forget_ages(&table);
    let error = feed_error(&session_of(&table).await, FEED).await;
    assert!(matches!(error, Error::Unsupported(_)), "{error}");
}

#[tokio::test]
async fn a_total_may_miss_its_commits_own_removal() {
    for records_the_removal in [true, false] {
        let mut table = table_of_ids(1);
        table.append(&table.generate(1..2, &["i"]));
        table.commit(|commit| commit.delete(Mode::CopyOnWrite, "id = 0"));
        table.publish_edited(|metadata| {
            metadata["snapshots"][2]["summary"]["total-data-files"] = json!("2");
        });
        let mut list = AvroFile::read(table.manifest_list_path(table.head().unwrap()));
        if !records_the_removal {
            list.set("deleted_files_count", &Avro::Int(0));
        }
        list.write();
        assert_eq!(last_commit(&table).await, ["0 DELETE"]);
    }
}

#[tokio::test]
async fn recorded_counts_and_sizes_decide_nothing() {
    for number in [-1, 0, 1, 1_000_000, i64::MAX] {
        changes_nothing(|file| {
            for name in
                ["record_count", "file_size_in_bytes", "content_size_in_bytes", "manifest_length"]
            {
                file.set(name, &Avro::Long(number));
            }
        })
        .await;
    }
}

#[tokio::test]
async fn wrong_path_bounds_lose_no_delete() {
    for (lower, upper) in [("z", "a"), ("y", "z"), ("s3://lake/orders", "s3://lake/orders")] {
        let mut table = TestTable::new(2, orders());
        table.append(&table.generate(0..3, &["i"]));
        let bound = |path| [(RESERVED_FIELD_ID_DELETE_FILE_PATH, Datum::string(path))].into();
        table.commit(|commit| {
            commit.delete(Mode::MergeOnRead, "id = 1");
            commit.edit_entries(|entry| {
                _ = entry
                    .referenced_data_file(None)
                    .lower_bounds(bound(lower))
                    .upper_bounds(bound(upper))
            });
        });
        let query = "SELECT id, _change_type FROM changes('shop_orders', 'main~1')";
        assert_eq!(rows(&session_of(&table).await, query).await, ["1 DELETE"]);
    }
}

#[tokio::test]
async fn a_missing_partition_field_is_not_null() {
    let mut table = TestTable::new(2, orders());
    table.partition_by(&[("country", Transform::Identity), ("name", Transform::Identity)]);
    table.append(&table.batch(json!([
        [1, "Ada", "SE", 10],
        [2, "Ada", "SE", 20],
        [3, "Ada", "SE", 30]
    ])));
    let mut manifest = AvroFile::read(&table.manifest_paths()[0]);
    manifest.remove("name_1");
    manifest.write();
    table.commit(|commit| {
        commit.delete(Mode::MergeOnRead, "id = 1");
        commit.edit_entries(|entry| _ = entry.referenced_data_file(None).lower_bounds([].into()));
    });
    table.commit(|commit| commit.update(Mode::CopyOnWrite, "id = 2", &[("amount", "0")]));
    let query =
        "SELECT id, amount, _change_type FROM changes('shop_orders', 'main~2') WHERE name = 'Ada'";
    assert_eq!(
        rows(&session_of(&table).await, query).await,
        ["1 10 DELETE", "2 0 INSERT", "2 20 DELETE"]
    );
}

/// Six appends of one file each, whose summaries count `extra` files too many.
fn miscounted(extra: usize) -> TestTable {
    let mut table = table_of_ids(1);
    for id in 1..6 {
        table.append(&table.generate(id..id + 1, &["i"]));
    }
    table.publish_edited(|metadata| {
        for (snapshot, files) in metadata["snapshots"].as_array_mut().unwrap().iter_mut().zip(1..) {
            snapshot["summary"]["added-data-files"] = json!("1");
            snapshot["summary"]["total-data-files"] = json!((files + extra).to_string());
        }
    });
    AvroFile::edit_all(&table, |file| file.block_records = 2);
    table
}

#[tokio::test]
async fn a_shortfall_that_the_commits_explain_is_no_cut() {
    let query = "SELECT id FROM changes('shop_orders', NULL)";
    assert_eq!(
        rows(&session_of(&miscounted(1)).await, query).await,
        ["0", "1", "2", "3", "4", "5"]
    );
}

#[tokio::test]
async fn a_list_cut_between_blocks_is_damage() {
    for (extra, snapshot, records) in [(0, 5, 4), (1, 5, 4), (0, 5, 2), (1, 3, 2), (0, 0, 0)] {
        let table = miscounted(extra);
        let mut list = AvroFile::read(table.manifest_list_path(table.snapshot_ids()[snapshot]));
        list.records.truncate(records);
        list.block_records = 2;
        list.write();
        let error = feed_error(&session_of(&table).await, FEED).await;
        assert!(
            matches!(error, Error::Damaged(_)) && error.to_string().contains("it lists"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_cut_list_without_totals_is_held_to_its_commits_own_counts() {
    let mut table = table_of_ids(1);
    table.append(&table.generate(1..2, &["i"]));
    table.publish_edited(|metadata| {
        metadata["snapshots"][1]["summary"] =
            json!({"operation": "append", "added-data-files": "1"});
    });
    let mut list = AvroFile::read(table.manifest_list_path(table.head().unwrap()));
    list.records.clear();
    list.write();
    assert!(matches!(feed_error(&session_of(&table).await, FEED).await, Error::Damaged(_)));
}

#[tokio::test]
async fn a_list_that_counts_too_few_files_is_whole() {
    let table = miscounted(0);
    let mut list = AvroFile::read(table.manifest_list_path(table.head().unwrap()));
    list.set("added_files_count", &Avro::Int(0));
    list.write();
    let found =
        rows(&session_of(&table).await, "SELECT id FROM changes('shop_orders', 'main~1')").await;
    assert_eq!(found, ["5"]);
}

/// A table whose one data file lacks `country`, by which it is partitioned.
fn with_country_only_in_its_partition() -> TestTable {
    let mut table = TestTable::new(2, orders());
    table.partition_by(&[("country", Transform::Identity), ("name", Transform::Identity)]);
    table.append(&table.batch(json!([[1, "Ada", "SE", 10]])));
    let only_ids = batch([(Some(1), "id", Arc::new(Int64Array::from(vec![1])))]);
    std::fs::write(table.files()[0].path(), parquet(&only_ids, None)).unwrap();
    table
}

#[tokio::test]
async fn an_identity_partition_fills_its_column_in_each_spelling_or_is_missed() {
    let query = "SELECT country FROM changes('shop_orders', NULL)";
    let mut table = with_country_only_in_its_partition();
    table.publish_edited(|metadata| {
        metadata["snapshots"][0]["sequence-number"] = json!(null);
        let spec = metadata["partition-specs"].as_array_mut().unwrap().last_mut().unwrap();
        let field = spec["fields"][0].as_object_mut().unwrap();
        let source = field.remove("source-id");
        field.extend([
            ("source-ids".into(), json!([source])),
            ("transform".into(), json!("IDENTITY")),
        ]);
    });
    assert_eq!(rows(&session_of(&table).await, query).await, ["SE"]);

    let mut manifest = AvroFile::read(&table.manifest_paths()[0]);
    manifest.remove("name_1");
    manifest.write();
    let error = feed_error(&session_of(&table).await, FEED).await;
    assert!(error.to_string().contains("the partition column `name`"), "{error}");
}
