//! Columns without ids, of other types, missing, or with reserved names.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, Decimal128Array, Int64Array, RecordBatch, StringArray, StructArray,
};
use datafusion_iceberg_changes::Error;
use iceberg::spec::PrimitiveType;
use parquet_variant::VariantBuilder;
use serde_json::{Value as Json, json};

use super::forge::{batch, column, parquet, swap, table_of_ids};
use crate::bad_input::session_of;
use crate::harness::{feed_error, rows};
use crate::support::{Mode, Scope, TestTable, primitive_schema};

const VALUES: &str = "SELECT id, a FROM changes('shop_orders', NULL)";

fn long(value: i64) -> ArrayRef {
    Arc::new(Int64Array::from(vec![value]))
}

fn text(value: &str) -> ArrayRef {
    Arc::new(StringArray::from(vec![value]))
}

fn table_with(a: Json, stored: &RecordBatch) -> TestTable {
    let mut table = table_of_ids(1);
    swap(&mut table, &[a], &parquet(stored, None));
    table
}

async fn values(table: &TestTable) -> Vec<String> {
    rows(&session_of(table).await, VALUES).await
}

async fn assert_refused(table: &TestTable, cause: &str) {
    let error = feed_error(&session_of(table).await, VALUES).await;
    assert!(matches!(error, Error::Unsupported(_)) && error.to_string().contains(cause), "{error}");
}

#[tokio::test]
async fn the_name_mapping_serves_each_column_without_an_id() {
    let stored =
        batch([(None, "id", long(7)), (Some(1), "key", long(0)), (None, "old", text("x"))]);
    let mut table = table_with(column(2, "a", "string"), &stored);
    let mapping = json!([{"field-id": 1, "names": ["id"]}, {"field-id": 2, "names": ["a", "old"]}]);
    table.publish_edited(|metadata| {
        metadata["schemas"][0]["fields"].as_array_mut().unwrap().push(column(2, "a", "string"));
        metadata["properties"]["schema.name-mapping.default"] = json!(mapping.to_string());
    });
    assert_eq!(values(&table).await, ["0 x"]);
}

#[tokio::test]
async fn without_ids_or_a_mapping_names_are_those_of_the_commit() {
    let stored = batch([(None, "b", text("x")), (None, "a", text("y")), (None, "id", long(0))]);
    let mut table = table_with(column(2, "a", "string"), &stored);
    assert_refused(&table, "name-mapping").await;

    // The two names have changed places since.
    let swapped = |metadata: &mut Json| {
        let schema = |id, second, third| {
            let fields =
                [column(1, "id", "long"), column(2, second, "string"), column(3, third, "string")];
            json!({"type": "struct", "schema-id": id, "fields": fields})
        };
        metadata["schemas"] = json!([schema(0, "b", "a"), schema(1, "a", "b")]);
        metadata["current-schema-id"] = json!(1);
    };
    table.publish_edited(swapped);
    assert_eq!(values(&table).await, ["0 x"]);

    table.publish_edited(|metadata| {
        swapped(metadata);
        metadata["snapshots"][0]["schema-id"] = Json::Null;
    });
    assert_refused(&table, "several ids").await;
}

#[tokio::test]
async fn a_missing_required_column_needs_a_default() {
    let stored = batch([(Some(1), "id", long(0))]);
    let mut required = column(2, "a", "double");
    required["required"] = json!(true);
    assert_refused(&table_with(required.clone(), &stored), "required column `a`").await;

    required["initial-default"] = json!(0.000_123_456_789_012_345_67);
    assert_eq!(values(&table_with(required, &stored)).await, ["0 0.00012345678901234567"]);
}

#[tokio::test]
async fn a_bare_integer_is_a_timestamp_in_its_columns_unit() {
    let stored = batch([(Some(1), "id", long(0)), (Some(2), "a", long(1_500_000))]);
    let table = table_with(column(2, "a", "timestamp"), &stored);
    assert_eq!(values(&table).await, ["0 1970-01-01T00:00:01.500"]);
}

#[tokio::test]
async fn a_decimal_of_another_scale_is_read_unless_digits_would_be_lost() {
    let table = |digits: i128, scale| {
        let decimal =
            Decimal128Array::from(vec![digits]).with_precision_and_scale(18, scale).unwrap();
        let stored = batch([(Some(1), "id", long(0)), (Some(2), "a", Arc::new(decimal))]);
        table_with(column(2, "a", "decimal(6, 2)"), &stored)
    };
    assert_eq!(values(&table(15, 1)).await, ["0 1.50"]);
    assert_eq!(values(&table(1_230, 3)).await, ["0 1.23"]);
    assert_refused(&table(1_235, 3), "more digits").await;
    assert_refused(&table(100_000, 1), "does not fit").await;
}

#[tokio::test]
async fn a_variant_in_other_bytes_is_no_change() {
    let file = |fields: [(&str, i64); 2]| {
        let mut builder = VariantBuilder::new();
        let mut object = builder.new_object();
        fields.into_iter().for_each(|(name, value)| object.insert(name, value));
        object.finish();
        let (metadata, value) = builder.finish();
        let part = |bytes: Vec<u8>| Arc::new(BinaryArray::from_iter_values([bytes])) as ArrayRef;
        let variant =
            StructArray::try_from(vec![("metadata", part(metadata)), ("value", part(value))]);
        parquet(
            &batch([(Some(1), "id", long(0)), (Some(2), "a", Arc::new(variant.unwrap()))]),
            None,
        )
    };
    let mut table = table_of_ids(1);
    let old = table.files()[0].clone();
    table.commit(|commit| commit.update(Mode::CopyOnWrite, "true", &[("id", "0")]));
    std::fs::write(old.path(), file([("x", 1), ("y", 2)])).unwrap();
    for (y, changes) in [(2, 0), (3, 2)] {
        swap(&mut table, &[column(2, "a", "variant")], &file([("y", y), ("x", 1)]));
        let query = "SELECT id FROM changes('shop_orders', 'main~1')";
        assert_eq!(rows(&session_of(&table).await, query).await.len(), changes);
    }
}

#[tokio::test]
async fn a_tables_own_pos_and_row_id_are_plain_columns() {
    let columns = ["id", "_pos"].map(|name| (name, PrimitiveType::Long));
    let mut table = TestTable::new(3, primitive_schema(columns));
    table.append(&table.batch(json!([[1, 100], [2, 200], [3, 0], [4, 400]])));
    for keys in [1..2, 2..4] {
        let keys = table.generate(keys, &["i"]);
        table.commit(|commit| commit.delete_keys(Scope::Global, &["id"], &keys));
    }
    for name in ["_pos", "_row_id"] {
        table.publish_edited(|metadata| metadata["schemas"][0]["fields"][1]["name"] = json!(name));
        let options = format!("columns => 'id', filter => '{name} >= 100', updates => true");
        let query = format!("SELECT id FROM changes('shop_orders', 'seq:1', {options})");
        assert_eq!(rows(&session_of(&table).await, &query).await, ["1", "2"]);
    }
}
