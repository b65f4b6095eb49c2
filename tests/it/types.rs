//! Types and schema changes that the fixtures' writers cannot produce.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_iceberg_changes::Error;
use iceberg::spec::{
    Literal, NestedField, NestedFieldRef, PrimitiveType, Schema, StructType, Transform, Type,
};
use serde_json::json;

use crate::harness::{feed_error, rows, run, session};
use crate::support::{Mode, Scope, TestTable, primitive_schema};

/// Runs `query`, in which `$t` stands for the table.
async fn on(table: &TestTable, query: &str) -> Vec<String> {
    rows(&session(), &query.replace("$t", &format!("'{}'", table.path()))).await
}

/// A type, two close values as they print, and the greater one in SQL.
fn close_values() -> Vec<(PrimitiveType, [&'static str; 2], &'static str)> {
    use PrimitiveType::{Fixed, Time, TimestampNs, TimestamptzNs, Uuid};
    vec![
        (
            Uuid,
            ["7fffffffffffffffffffffffffffffff", "80000000000000000000000000000000"],
            "arrow_cast(X'80000000000000000000000000000000', 'FixedSizeBinary(16)')",
        ),
        (Fixed(3), ["00007f", "000080"], "arrow_cast(X'000080', 'FixedSizeBinary(3)')"),
        (Time, ["23:59:59.999998", "23:59:59.999999"], "'23:59:59.999999'"),
        (
            TimestampNs,
            ["1969-12-31T23:59:59.999999998", "1969-12-31T23:59:59.999999999"],
            "TIMESTAMP '1969-12-31T23:59:59.999999999'",
        ),
        (
            TimestamptzNs,
            ["2024-01-01T00:00:00.000000001Z", "2024-01-01T00:00:00.000000002Z"],
            "'2024-01-01T00:00:00.000000002Z'",
        ),
    ]
}

#[tokio::test]
async fn rare_types_compare_filter_and_serve_as_keys() {
    for (kind, [low, high], high_sql) in close_values() {
        let schema = primitive_schema([("id", PrimitiveType::Long), ("v", kind.clone())]);
        let mut table = TestTable::new(3, schema);
        table.append(&table.batch(json!([[1, low], [2, high], [3, null]])));
        let moved = table.batch(json!([[1, high], [2, high], [3, null], [4, low]]));
        table.commit(|commit| {
            commit.remove_files(|_| true);
            commit.add(&moved);
        });
        let key = table.batch(json!([[null, low]]));
        table.commit(|commit| commit.delete_keys(Scope::Global, &["v"], &key));

        let feed = "SELECT _change_ordinal, _change_type, id, v FROM changes($t, 'seq:1')";
        let expected = [
            format!("0 DELETE 1 {low}"),
            format!("0 INSERT 1 {high}"),
            format!("0 INSERT 4 {low}"),
            format!("1 DELETE 4 {low}"),
        ];
        assert_eq!(on(&table, feed).await, expected, "{kind}");
        assert_eq!(on(&table, &format!("{feed} WHERE v >= {high_sql}")).await, expected[1..2]);
        let paired =
            "SELECT id FROM changes($t, 'seq:1', key => 'v') WHERE _change_type LIKE 'UP%'";
        assert_eq!(on(&table, paired).await, ["1", "4"], "{kind}");
    }
}

#[tokio::test]
async fn rare_types_scope_deletes_as_partition_values() {
    // The `iceberg` crate cannot write a uuid or a fixed as a partition value.
    for (kind, [low, high], high_sql) in close_values().into_iter().skip(2) {
        let mut table =
            TestTable::new(3, primitive_schema([("id", PrimitiveType::Long), ("v", kind)]));
        table.partition_by(&[("v", Transform::Identity)]);
        table.append(&table.batch(json!([[1, low], [1, high]])));
        let key = table.batch(json!([[1, high]]));
        table.commit(|commit| commit.delete_keys(Scope::Partition, &["id"], &key));
        let feed = format!("SELECT _change_type, v FROM changes($t, NULL) WHERE v = {high_sql}");
        assert_eq!(on(&table, &feed).await, [format!("DELETE {high}"), format!("INSERT {high}")]);
        assert_eq!(on(&table, "SELECT v FROM changes($t, 'seq:1')").await, [high]);
    }
}

#[tokio::test]
async fn a_uuid_carries_arrows_extension_name() {
    let table = TestTable::new(2, primitive_schema([("v", PrimitiveType::Uuid)]));
    let feed = run(&session(), &format!("SELECT v FROM changes('{}', NULL)", table.path())).await;
    let schema = feed.plan.schema();
    assert_eq!(schema.field(0).data_type(), &DataType::FixedSizeBinary(16));
    assert_eq!(schema.field(0).extension_type_name(), Some("arrow.uuid"));
}

#[tokio::test]
async fn a_date_promoted_to_a_timestamp_is_its_midnight() {
    for kind in [PrimitiveType::Timestamp, PrimitiveType::TimestampNs] {
        let schema = primitive_schema([("id", PrimitiveType::Long), ("at", PrimitiveType::Date)]);
        let mut table = TestTable::new(3, schema);
        table.append(&table.batch(json!([
            [1, "2024-03-01"],
            [2, "2024-03-02"],
            [3, "1969-12-31"]
        ])));
        let old_key = table.batch(json!([[null, "2024-03-01"]]));
        table.commit(|commit| commit.delete_keys(Scope::Global, &["at"], &old_key));
        table.evolve(|fields| fields[1] = NestedField::optional(2, "at", kind.into()).into());
        let new_key =
            table.batch(json!([[null, "1969-12-31T00:00:00"], [null, "2024-03-02T00:00:01"]]));
        table.commit(|commit| commit.delete_keys(Scope::Global, &["at"], &new_key));
        table.commit(|commit| commit.rewrite_files(|_| true));

        let feed = "SELECT _change_ordinal, _change_type, at FROM changes($t, 'seq:1')";
        let expected = ["0 DELETE 2024-03-01T00:00:00", "1 DELETE 1969-12-31T00:00:00"];
        assert_eq!(on(&table, feed).await, expected);
        // The old file's bounds are days, and must not be taken for microseconds.
        let late = "SELECT id FROM changes($t, NULL) WHERE at > '2024-03-01T12:00:00'";
        assert_eq!(on(&table, late).await, ["2"]);
    }
}

fn address(more: Option<NestedField>) -> NestedFieldRef {
    let zip = NestedField::optional(3, "zip", PrimitiveType::Int.into());
    let street = NestedField::optional(4, "street", PrimitiveType::String.into());
    let fields = [zip, street].into_iter().chain(more).map(Arc::new).collect();
    NestedField::optional(2, "address", Type::Struct(StructType::new(fields))).into()
}

fn addresses() -> TestTable {
    let id = NestedField::optional(1, "id", PrimitiveType::Long.into()).into();
    let mut table =
        TestTable::new(3, Schema::builder().with_fields([id, address(None)]).build().unwrap());
    table.append(&table.batch(json!([
        [1, [10, "Main"]],
        [2, [20, "High"]],
        [3, [null, "Low"]],
        [4, null]
    ])));
    table
}

#[tokio::test]
async fn a_nested_default_fills_the_structs_that_are_there() {
    let mut table = addresses();
    let city = NestedField::optional(5, "city", PrimitiveType::String.into())
        .with_initial_default(Literal::string("Lund"));
    table.evolve(|fields| fields[1] = address(Some(city)));
    let rewritten = table.batch(json!([
        [1, [10, "Main", "Lund"]],
        [2, [20, "High", null]],
        [3, [null, "Low", "Lund"]],
        [4, null]
    ]));
    table.commit(|commit| {
        commit.remove_files(|_| true);
        commit.add(&rewritten);
    });
    let feed = "SELECT _change_type, id, address['city'] FROM changes($t, 'seq:1')";
    assert_eq!(on(&table, feed).await, ["DELETE 2 Lund", "INSERT 2 NULL"]);
    let in_lund = "SELECT id FROM changes($t, NULL, filter => 'address[''city''] = ''Lund''') \
                   WHERE _change_ordinal = 0";
    assert_eq!(on(&table, in_lund).await, ["1", "2", "3"]);
}

#[tokio::test]
async fn a_filter_on_a_nested_field_that_was_added_again_needs_a_reload() {
    let mut table = addresses();
    let city = |id| Some(NestedField::optional(id, "city", PrimitiveType::String.into()));
    table.evolve(|fields| fields[1] = address(city(5)));
    table.append(&table.batch(json!([[5, [50, "Side", "Lund"]]])));
    table.evolve(|fields| fields[1] = address(city(6)));
    let feed = |filter| {
        format!("SELECT id FROM changes('{}', 'main', filter => '{filter}')", table.path())
    };
    let error = feed_error(&session(), &feed("address.city IS NULL")).await;
    assert!(matches!(error, Error::NeedsFullReload(_)), "{error:?}");
    assert!(rows(&session(), &feed("address.zip IS NULL")).await.is_empty());
}

#[tokio::test]
async fn a_nested_field_can_be_an_equality_key() {
    let mut table = addresses();
    for key in [json!([[null, [20, "Other"]]]), json!([[null, [null, "Other"]]])] {
        let key = table.batch(key);
        table.commit(|commit| commit.delete_keys(Scope::Global, &["address.zip"], &key));
    }
    // A field of a NULL struct is NULL.
    let feed = "SELECT _change_ordinal, _change_type, id FROM changes($t, 'seq:1')";
    assert_eq!(on(&table, feed).await, ["0 DELETE 2", "1 DELETE 3", "1 DELETE 4"]);
}

#[tokio::test]
async fn an_equality_key_matches_the_default_of_a_file_without_it() {
    let mut table = TestTable::new(3, primitive_schema([("id", PrimitiveType::Long)]));
    table.append(&table.generate(0..2, &["i"]));
    let tier = NestedField::optional(2, "tier", PrimitiveType::String.into());
    table.evolve(|fields| fields.push(tier.with_initial_default(Literal::string("basic")).into()));
    for key in [json!([[null, null]]), json!([[null, "basic"]])] {
        let key = table.batch(key);
        table.commit(|commit| commit.delete_keys(Scope::Global, &["tier"], &key));
    }
    let feed = "SELECT _change_ordinal, id, tier FROM changes($t, 'seq:1')";
    assert_eq!(on(&table, feed).await, ["1 0 basic", "1 1 basic"]);
}

#[tokio::test]
async fn a_column_named_like_a_change_column_points_to_the_ways_round() {
    let columns = [("id", PrimitiveType::Long), ("_change_type", PrimitiveType::String)];
    let mut table = TestTable::new(2, primitive_schema(columns));
    table.append(&table.batch(json!([[1, "mine"]])));
    table.commit(|commit| commit.delete(Mode::CopyOnWrite, "true"));

    let query = format!("SELECT * FROM changes('{}', NULL)", table.path());
    let error = feed_error(&session(), &query).await;
    assert!(matches!(error, Error::InvalidRequest(_)), "{error:?}");
    assert!(
        ["columns", "change_events"].iter().all(|way| error.to_string().contains(way)),
        "{error}"
    );
    let narrowed = "SELECT _change_type, id FROM changes($t, 'seq:1', columns => 'id')";
    assert_eq!(on(&table, narrowed).await, ["DELETE 1"]);
    let events = "SELECT op, before['_change_type'] FROM change_events($t, 'seq:1')";
    assert_eq!(on(&table, events).await, ["delete mine"]);
}
