//! Bounds and partition values that real writers get wrong rule out no row.

use std::fs;
use std::sync::Arc;

use apache_avro::types::Value as Avro;
use arrow::array::Decimal128Array;
use iceberg::spec::{Datum, Literal, PrimitiveType, Struct, Transform};
use parquet::file::properties::WriterProperties;
use serde_json::json;

use super::forge::{AvroFile, batch, parquet};
use crate::bad_input::session_of;
use crate::harness::{Outcome, run};
use crate::support::{Scope, TestTable, orders, primitive_schema};

const MONEY: PrimitiveType = PrimitiveType::Decimal { precision: 38, scale: 2 };

async fn inserts_where(table: &TestTable, predicate: &str) -> Outcome {
    let query = format!("SELECT id FROM changes('shop_orders', NULL) WHERE {predicate}");
    run(&session_of(table).await, &query).await
}

#[tokio::test]
async fn a_cut_summary_or_bound_loses_no_partition() {
    const NAME: &str = "northwind-traders-europe";
    for is_by_java in [false, true] {
        let mut table = TestTable::new(2, orders());
        table.is_by_iceberg_java = is_by_java;
        table.partition_by(&[("name", Transform::Identity)]);
        let rows = table.batch(json!([[1, NAME, "SE", 10]]));
        table.commit(|commit| {
            commit.add(&rows);
            let cut = || [(2, Datum::string(&NAME[..16]))].into();
            commit.edit_entries(|entry| _ = entry.lower_bounds(cut()).upper_bounds(cut()));
        });
        let mut list = AvroFile::read(table.manifest_list_path(table.head().unwrap()));
        for bound in ["lower_bound", "upper_bound"] {
            list.set(bound, &Avro::Bytes(NAME[..16].into()));
        }
        list.write();
        for test in ["=", ">="] {
            assert_eq!(inserts_where(&table, &format!("name {test} '{NAME}'")).await.rows(), ["1"]);
        }
        let other = inserts_where(&table, "name = 'small'").await;
        assert_eq!(other.metric("manifests_skipped"), usize::from(is_by_java));
        assert_eq!(other.metric("footers_read"), 0);
    }
}

#[tokio::test]
async fn an_unknown_writers_decimal_minimum_loses_no_delete() {
    let mut table = TestTable::new(2, primitive_schema([("balance", MONEY)]));
    let balances = Decimal128Array::from(vec![-125, 300, 900]).with_precision_and_scale(38, 2);
    let rows = batch([(Some(1), "balance", Arc::new(balances.unwrap()))]);
    table.append(&rows);
    let path = table.files()[0].path().to_owned();
    table.commit(|commit| commit.delete_keys(Scope::Global, &["balance"], &rows.slice(0, 1)));

    let by_polars = WriterProperties::builder().set_created_by("Polars".into());
    let mut content = parquet(&rows, Some(by_polars.build()));
    let (true_minimum, recorded) = ((-125i128).to_be_bytes(), 300i128.to_be_bytes());
    // The first is the value itself.
    let places = (0..content.len()).filter(|at| content[*at..].starts_with(&true_minimum));
    for at in places.skip(1).collect::<Vec<_>>() {
        content[at..at + 16].copy_from_slice(&recorded);
    }
    fs::write(path, content).unwrap();
    let query = "SELECT _change_type, balance FROM changes('shop_orders', 'main~1')";
    assert_eq!(run(&session_of(&table).await, query).await.rows(), ["DELETE -1.25"]);
}

/// A table of one row by another writer than Iceberg Java, which put it in `partition`.
fn partitioned(kind: PrimitiveType, by: Transform, value: &str, partition: Literal) -> TestTable {
    let mut table = TestTable::new(2, primitive_schema([("id", PrimitiveType::Long), ("x", kind)]));
    table.is_by_iceberg_java = false;
    table.partition_by(&[("x", by)]);
    let row = table.generate(1..2, &["i", &format!("'{value}'")]);
    table.commit(|commit| {
        commit.add(&row);
        let partition = Struct::from_iter([Some(partition)]);
        commit.edit_entries(|entry| _ = entry.partition(partition.clone()));
    });
    table
}

#[tokio::test]
async fn a_disputed_transform_rules_out_nothing_that_its_file_may_hold() {
    // Daft 0.7 puts it there, and the spec in bucket 0.
    let table = partitioned(MONEY, Transform::Bucket(16), "-1.25", Literal::int(12));
    assert_eq!(inserts_where(&table, "x = CAST('-1.25' AS decimal(38, 2))").await.rows(), ["1"]);

    for (value, cut_by_bytes) in [("åäöxyz", "åä"), ("abcådef", "abc"), ("abcdef", "abcd")] {
        let partition = Literal::string(cut_by_bytes);
        let table = partitioned(PrimitiveType::String, Transform::Truncate(4), value, partition);
        for predicate in [format!("x = '{value}'"), format!("x >= '{value}'"), "x > 'abcc'".into()]
        {
            assert_eq!(inserts_where(&table, &predicate).await.rows(), ["1"], "{predicate}");
        }
        let skipped = inserts_where(&table, "x = 'small'").await.metric("footers_read") == 0;
        assert_eq!(skipped, cut_by_bytes.is_ascii(), "{value}");
    }
}
