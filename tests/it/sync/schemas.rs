//! A replica's columns follow the table's, by field id.

use std::sync::Arc;

use iceberg::spec::{Literal, NestedField, PrimitiveType, StructType, Type};
use serde_json::json;

use super::db::{Db, add, three_orders};
use crate::support::{Mode, TestTable, primitive_schema};

on_both_databases!(
    columns_are_added_renamed_swapped_and_widened_in_place,
    a_column_that_is_added_again_has_its_default,
    nested_values_follow_their_fields,
    a_view_blocks_a_drop,
    a_new_column_in_the_name_mapping_reloads,
    a_new_key_keeps_the_users_columns_and_a_drop_takes_its_index,
    names_stay_text_and_clashes_are_refused,
);

const KEY: &[&str] = &["--key=id"];

fn rename(table: &mut TestTable, names: &[(usize, &str)]) {
    table.evolve(|fields| {
        for (column, name) in names {
            Arc::make_mut(&mut fields[*column]).name = (*name).to_owned();
        }
    });
}

fn columns_are_added_renamed_swapped_and_widened_in_place(db: &Db) {
    for flags in [&[][..], KEY] {
        let mut table = three_orders();
        db.catch_up(&table, flags);
        db.sql("CREATE INDEX mine ON t (name)");
        rename(&mut table, &[(1, "country"), (2, "name")]);
        db.catch_up(&table, flags);
        table.evolve(|fields| {
            *Arc::make_mut(&mut fields[3]).field_type = PrimitiveType::Long.into()
        });
        table.add_column("note", PrimitiveType::String);
        rename(&mut table, &[(0, "order_id")]);
        let set = [("amount", "9000000000"), ("note", "'new'")];
        table.commit(|c| c.update(Mode::CopyOnWrite, "order_id = 1", &set));
        db.catch_up(&table, flags);
        db.catch_up(&table, &[flags, &["--reload"]].concat());
        db.sync(table.path(), &["--verify"]).text();
        db.sql("DROP INDEX mine; DROP TABLE t");
    }
}

fn a_column_that_is_added_again_has_its_default(db: &Db) {
    for flags in [&[][..], KEY] {
        let mut table = TestTable::new(3, crate::support::orders());
        add(&mut table, 0..2);
        db.catch_up(&table, flags);
        table.drop_column("country");
        let country = NestedField::optional(9, "country", PrimitiveType::String.into());
        let country = country.with_initial_default(Literal::string("it's"));
        table.evolve(|fields| fields.push(country.into()));
        table.append(&table.batch(json!([[2, "Bo", 1, null], [3, "Cy", 1, "NO"]])));
        let log = db.sync(table.path(), flags).stderr;
        assert_eq!(log.contains("reloading"), flags.is_empty(), "{log}");
        assert_eq!(db.sql("SELECT id, country FROM t"), ["0 it's", "1 it's", "2 NULL", "3 NO"]);
        db.sql("DROP TABLE t");
    }
}

fn nested_values_follow_their_fields(db: &Db) {
    let address = |fields: &[(i32, &str)]| {
        let fields = fields.iter().map(|(id, name)| {
            Arc::new(NestedField::optional(*id, *name, PrimitiveType::String.into()))
        });
        Arc::new(NestedField::optional(
            2,
            "address",
            Type::Struct(StructType::new(fields.collect())),
        ))
    };
    for flags in [&[][..], KEY, &["--key=address.zip"]] {
        let mut table = TestTable::new(2, primitive_schema([("id", PrimitiveType::Long)]));
        table.evolve(|fields| fields.push(address(&[(3, "zip"), (4, "town"), (5, "road")])));
        table.append(&table.batch(json!([[1, ["111", "Lund", "Main"]]])));
        db.sync(table.path(), flags).text();
        table.evolve(|fields| fields[1] = address(&[(3, "zip"), (4, "city"), (6, "road")]));
        db.reload(&table, flags, "`address`");
        let stored: serde_json::Value = db.sql("SELECT address FROM t")[0].parse().unwrap();
        assert_eq!(stored, json!({"zip": "111", "city": "Lund", "road": null}));
        table.commit(|c| c.remove_files(|_| true));
        assert!(!db.sync(table.path(), flags).stderr.contains("reloading"));
        assert_eq!(db.sql("SELECT count(*) FROM t"), ["0"]);
        db.sql("DROP TABLE t");
    }
}

fn a_new_column_in_the_name_mapping_reloads(db: &Db) {
    let mut table = three_orders();
    db.catch_up(&table, KEY);
    table.add_column("note", PrimitiveType::String);
    let mapping = json!([{ "field-id": table.schema().highest_field_id(), "names": ["note"] }]);
    table.publish_edited(|metadata| {
        metadata["properties"] = json!({ "schema.name-mapping.default": mapping.to_string() });
    });
    db.reload(&table, KEY, "name mapping");
    db.assert_equals(&table);
}

fn a_view_blocks_a_drop(db: &Db) {
    for flags in [&[][..], KEY] {
        let mut table = three_orders();
        db.catch_up(&table, flags);
        db.sql("CREATE VIEW by_country AS SELECT \"country\" FROM t");
        table.drop_column("country");
        table.append(&table.batch(json!([[3, "Bo", 1]])));
        db.sync(table.path(), flags).fails(1, "by_country");
        assert_eq!(db.sql("SELECT * FROM by_country"), ["SE"; 3]);
        db.sql("DROP VIEW by_country");
        db.sync(table.path(), flags).text();
        db.assert_equals(&table);
        db.sql("DROP TABLE t");
    }
}

fn a_new_key_keeps_the_users_columns_and_a_drop_takes_its_index(db: &Db) {
    let mut table = three_orders();
    db.catch_up(&table, KEY);
    db.sql("ALTER TABLE t ADD COLUMN note text DEFAULT 'none'");
    db.sql("CREATE INDEX by_country ON t (country)");
    db.sync(table.path(), &["--key=amount", "--reload"]).text();
    table.drop_column("country");
    db.catch_up(&table, &["--key=amount"]);
    assert_eq!(db.sql("SELECT note FROM t"), ["none"; 3]);
}

fn names_stay_text_and_clashes_are_refused(db: &Db) {
    let names =
        ["a\"; DROP TABLE t; --", "_row_hash", "_change_type", "select $1 ?", "hash", "nth"];
    let mut table =
        TestTable::new(2, primitive_schema(names.map(|name| (name, PrimitiveType::Int))));
    let first = table.append(&table.batch(json!([[1, 2, 3, 4, 5, 6]])));
    table.append(&table.batch(json!([[7, 2, 3, 4, 5, 6]])));
    db.catch_up(&table, &[]);
    table.rollback(first);
    db.catch_up(&table, &[]);
    db.sync(table.path(), &["--verify"]).text();

    let clashing = if db.is_postgres() { "x".repeat(64) } else { "HASH".to_owned() };
    table.add_column(&clashing, PrimitiveType::Int);
    db.sync(table.path(), &[]).fails(1, &clashing);
}

#[test]
fn a_generated_column_blocks_a_new_key_in_sqlite() {
    let (db, table) = (Db::sqlite(), three_orders());
    db.catch_up(&table, KEY);
    db.sql("ALTER TABLE t ADD COLUMN loud AS (upper(name))");
    db.sync(table.path(), &["--key=amount", "--reload"]).fails(1, "generated column `loud`");
}

#[test]
#[ignore = "needs .ci/checks/sync"]
fn a_schema_change_gives_way_to_a_long_reader() {
    const READER: &str = "SELECT count(*) FROM t, pg_sleep(600)";
    let (db, mut table) = (Db::postgres(), three_orders());
    db.catch_up(&table, KEY);
    table.add_column("note", PrimitiveType::String);
    let readers =
        format!("FROM pg_stat_activity WHERE query = '{READER}' AND wait_event = 'PgSleep'");
    let refused = std::thread::scope(|scope| {
        scope.spawn(|| db.try_sql(READER));
        while db.sql(&format!("SELECT pid {readers}")).is_empty() {}
        let refused = db.sync(table.path(), &["--key=id", "--retries=0"]);
        db.sql(&format!("SELECT pg_cancel_backend(pid) {readers}"));
        refused
    });
    refused.fails(1, "another transaction is using the replica");
    db.catch_up(&table, KEY);
}
