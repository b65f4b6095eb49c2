//! Every type reaches the database without loss, or not at all.

use std::sync::Arc;

use iceberg::spec::PrimitiveType::{self, *};
use iceberg::spec::{ListType, NestedField, Type};
use serde_json::{Value, json};

use super::db::Db;
use crate::harness::fixture;
use crate::support::{TestTable, primitive_schema};

on_both_databases!(
    every_type_round_trips,
    a_value_that_does_not_fit_is_named,
    tables_of_other_writers_stay_equal_at_each_commit,
);

/// A value as the test writes it, and as PostgreSQL and SQLite then show it.
struct Case(PrimitiveType, Value, &'static str, &'static str);

fn cases() -> Vec<Case> {
    let same = |kind, value, text| Case(kind, value, text, text);
    let decimal = |precision, scale, text| same(Decimal { precision, scale }, json!(text), text);
    let uuid = "00112233-4455-6677-8899-aabbccddeeff";
    vec![
        Case(Boolean, json!(true), "t", "1"),
        same(Int, json!(i32::MIN), "-2147483648"),
        same(Long, json!(i64::MAX), "9223372036854775807"),
        same(Float, json!(1.5), "1.5"),
        same(Double, json!("NaN"), "NaN"),
        Case(Double, json!("-inf"), "-Infinity", "-inf"),
        decimal(38, 0, "-99999999999999999999999999999999999999"),
        decimal(38, 37, "9.9999999999999999999999999999999999999"),
        decimal(38, 38, "0.00000000000000000000000000000000000001"),
        decimal(9, 2, "-10000.50"),
        decimal(9, 4, "0.0000"),
        same(Date, json!("0001-01-01"), "0001-01-01"),
        same(Time, json!("23:59:59.999999"), "23:59:59.999999"),
        same(Timestamp, json!(-1), "1969-12-31 23:59:59.999999"),
        Case(
            Timestamptz,
            json!(1),
            "1970-01-01 00:00:00.000001+00",
            "1970-01-01 00:00:00.000001+00:00",
        ),
        same(TimestampNs, json!(-1), "1969-12-31 23:59:59.999999999"),
        same(TimestamptzNs, json!(1), "1970-01-01 00:00:00.000000001+00:00"),
        same(String, json!("007 '日本' \\u0000\n"), "007 '日本' \\u0000\n"),
        same(String, json!(""), ""),
        same(Uuid, json!(uuid.replace('-', "")), uuid),
        Case(Fixed(2), json!("4142"), "\\x4142", "AB"),
        Case(Binary, json!(""), "\\x", ""),
    ]
}

fn every_type_round_trips(db: &Db) {
    let cases = cases();
    let names: Vec<_> = (0..cases.len()).map(|at| format!("c{at}")).collect();
    let columns = names.iter().zip(&cases).map(|(name, case)| (name.as_str(), case.0.clone()));
    let mut table = TestTable::new(3, primitive_schema(columns.chain([("zero", Double)])));
    let values: Value = cases.iter().map(|case| case.1.clone()).chain([json!(-0.0)]).collect();
    let nulls = table.append(&table.batch(json!([vec![Value::Null; cases.len() + 1]])));
    table.append(&table.batch(json!([values])));
    db.sync(table.path(), &[]).text();
    for (name, Case(kind, _, in_postgres, in_sqlite)) in names.iter().zip(&cases) {
        let expected = if db.is_postgres() { in_postgres } else { in_sqlite };
        let found = db.sql(&format!("SELECT {name} FROM t WHERE {name} IS NOT NULL"));
        assert_eq!(found, [*expected], "{kind}");
    }
    if db.is_postgres() {
        assert_eq!(db.sql("SELECT zero FROM t"), ["-0", "NULL"]);
    }
    db.sync(table.path(), &["--verify"]).text();
    table.rollback(nulls);
    assert!(!db.sync(table.path(), &[]).stderr.contains("reloading"));
    assert_eq!(db.sql("SELECT c0 FROM t"), ["NULL"]);
}

fn a_value_that_does_not_fit_is_named(db: &Db) {
    let mut table =
        TestTable::new(2, primitive_schema([("id", Long), ("day", Date), ("text", String)]));
    let texts = ListType::new(NestedField::list_element(5, String.into(), false).into());
    table.evolve(|fields| {
        fields.push(Arc::new(NestedField::optional(4, "texts", Type::List(texts))))
    });
    let good = table.append(&table.batch(json!([[1, 0, "a", ["\\u0000"]]])));
    db.sync(table.path(), &["--key=id"]).text();
    let mut unfit = vec![("day", json!([[7, i32::MIN, null, null]]))];
    if db.is_postgres() {
        unfit.push(("text", json!([[7, 0, "a\0b", null]])));
        unfit.push(("texts", json!([[7, 0, null, ["a\0b"]]])));
    }
    for (column, rows) in unfit {
        table.rollback(good);
        table.append(&table.batch(rows));
        db.sync(table.path(), &["--key=id"]).fails(1, &format!("`{column}` of the row (id=7)"));
        assert_eq!(db.sql("SELECT id FROM t"), ["1"]);
    }
}

fn tables_of_other_writers_stay_equal_at_each_commit(db: &Db) {
    for case in ["all_types", "nested_evolution", "default_values", "flink_upserts"] {
        let table = fixture(case);
        for snapshot in db.home.run(&["log", &table]).json().iter().rev() {
            let synced = db.sync(&table, &["--to", &snapshot["snapshot_id"].to_string()]);
            synced.text();
            assert!(!synced.stderr.contains("something else"), "{case}: {}", synced.stderr);
        }
        db.sync(&table, &["--verify"]).text();
        db.sql("DROP TABLE t");
    }
}
