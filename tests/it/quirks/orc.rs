//! ORC files that the decoding library misreads or refuses.

#![cfg(feature = "orc")]

use std::fs;

use datafusion_iceberg_changes::Error;
use iceberg::spec::{DataFileFormat, PrimitiveType};
use serde_json::{Value, json};

use super::forge::column;
use crate::bad_input::session_of;
use crate::harness::{feed_error, fixtures, rows};
use crate::support::{TestTable, commit_in_formats, primitive_schema};

const QUERY: &str = "SELECT id, value FROM changes('shop_orders', NULL)";

/// A table of the fixture `name`, whose column `value` is of `kind`, with these mapped fields.
fn table_of(name: &str, kind: Value, fields: Value) -> TestTable {
    let mut table = TestTable::new(2, primitive_schema([("id", PrimitiveType::Long)]));
    let row = table.generate(0..1, &["i"]);
    commit_in_formats(&mut table, &[(DataFileFormat::Orc, &|commit| commit.add(&row))]);
    fs::copy(fixtures().join(format!("../orc/{name}.orc")), table.files()[0].path()).unwrap();
    let mapping = json!([mapped(1, "id", json!([])), mapped(2, "value", fields)]);
    table.publish_edited(|metadata| {
        metadata["schemas"][0]["fields"].as_array_mut().unwrap().push(column(2, "value", kind));
        metadata["properties"]["schema.name-mapping.default"] = mapping.to_string().into();
    });
    table
}

fn mapped(id: i32, name: &str, fields: Value) -> Value {
    json!({"field-id": id, "names": [name], "fields": fields})
}

async fn read(name: &str, kind: impl Into<Value>, fields: Value) -> Vec<String> {
    rows(&session_of(&table_of(name, kind.into(), fields)).await, QUERY).await
}

#[tokio::test]
async fn a_map_is_read_inside_any_other_type() {
    let map = |key: i32, value: i32, kind: &Value| json!({"type": "map", "key-id": key, "key": "string", "value-id": value, "value": kind, "value-required": false});
    let tags = map(10, 11, &json!("long"));
    let of_tags = json!([mapped(10, "key", json!([])), mapped(11, "value", json!([]))]);

    let list = json!({"type": "list", "element-id": 3, "element": tags, "element-required": false});
    let found = read("maps_in_a_list", list, json!([mapped(3, "element", of_tags.clone())])).await;
    assert_eq!(found, ["0 [{a: 1}, NULL]", "1 NULL"]);

    let record = json!({"type": "struct", "fields": [column(3, "tags", tags.clone())]});
    let found = read("map_in_a_struct", record, json!([mapped(3, "tags", of_tags.clone())])).await;
    assert_eq!(found, ["0 {tags: {a: 1}}"]);

    let parts = json!([mapped(3, "key", json!([])), mapped(4, "value", of_tags)]);
    assert_eq!(read("map_in_a_map", map(3, 4, &tags), parts).await, ["0 {x: {a: 1}}"]);
}

#[tokio::test]
async fn fractions_before_1970_and_summers_after_2099_are_exact() {
    assert_eq!(
        read("before_1970", "timestamp", json!([])).await,
        [
            "0 1969-12-31T23:59:59.500",
            "1 NULL",
            "2 1950-03-01T00:00:00.000123",
            "3 2024-01-01T00:00:00.250"
        ]
    );
    assert_eq!(
        read("summer_time", "timestamp", json!([])).await,
        ["0 2050-07-01T13:00:00", "1 2150-07-01T13:00:00", "2 NULL", "3 2150-01-01T12:00:00"]
    );
}

#[tokio::test]
async fn a_decimal_without_a_precision_takes_its_columns_and_loses_no_digit() {
    let found = read("bare_decimal", "decimal(9, 3)", json!([])).await;
    assert_eq!(found, ["0 12.250", "1 NULL", "2 -3.000"]);
    let narrow = table_of("bare_decimal", json!("decimal(9, 1)"), json!([]));
    assert!(matches!(feed_error(&session_of(&narrow).await, QUERY).await, Error::Unsupported(_)));
}
