//! Which rows a replica holds, and what it refuses.

use std::fs;

use iceberg::spec::PrimitiveType::{Double, Int, Long};
use iceberg::spec::Schema;
use serde_json::json;

use super::db::{Db, add, three_orders};
use crate::harness::fixture;
use crate::support::{Mode, Scope, TestTable, orders, primitive_schema};

on_both_databases!(
    a_replica_follows_commits_and_rollbacks,
    equal_rows_count_without_a_key,
    updates_are_updates,
    a_duplicate_or_null_key_applies_nothing,
    identifier_fields_are_the_key_unless_ignored,
    upserts_on_the_key_read_no_old_file,
    other_tables_and_sources_are_refused,
    an_expired_position_and_a_new_table_are_repaired,
    other_options_need_a_reload,
    verify_shows_the_differences,
    a_key_changes_its_sign_of_zero,
    a_wide_replica_is_reloaded_and_verified,
);

const KEY: &[&str] = &["--key=id"];

fn a_replica_follows_commits_and_rollbacks(db: &Db) {
    for flags in [&[][..], KEY] {
        let mut table = TestTable::new(2, orders());
        db.catch_up(&table, flags);
        let first = add(&mut table, 0..5);
        db.catch_up(&table, flags);
        table.commit(|c| c.update(Mode::CopyOnWrite, "id < 2", &[("amount", "-1")]));
        table.commit(|c| c.delete(Mode::MergeOnRead, "id = 3"));
        add(&mut table, 5..7);
        let log = db.catch_up(&table, flags);
        assert_eq!(log.matches("delivered").count(), 1, "{log}");
        table.rollback(first);
        db.catch_up(&table, flags);
        assert_eq!(db.sql("SELECT snapshot_id FROM _iceberg_changes"), [first.to_string()]);
        assert_eq!(db.catch_up(&table, flags), "");
        db.sql("DROP TABLE t");
    }
}

fn equal_rows_count_without_a_key(db: &Db) {
    let mut table = TestTable::new(2, orders());
    let twins = table.batch(json!([[1, null, "SE", 1], [1, null, "SE", 1]]));
    let first = table.append(&twins);
    table.append(&twins);
    table.append(&twins);
    db.catch_up(&table, &[]);
    table.rollback(first);
    db.catch_up(&table, &[]);
    assert_eq!(db.columns(), ["_row_hash", "amount", "country", "id", "name"]);
}

fn updates_are_updates(db: &Db) {
    let mut table = three_orders();
    db.catch_up(&table, KEY);
    db.sql("ALTER TABLE t ADD COLUMN note text; UPDATE t SET note = 'mine'");
    table.commit(|c| c.update(Mode::CopyOnWrite, "id = 1", &[("amount", "7")]));
    table.commit(|c| c.update(Mode::MergeOnRead, "id = 2", &[("id", "9")]));
    db.catch_up(&table, KEY);
    let upsert = table.batch(json!([[0, "Bo", "NO", 5]]));
    table.commit(|c| c.upsert(&["id"], &upsert));
    db.catch_up(&table, KEY);
    db.catch_up(&table, &["--key=id", "--reload"]);
    assert_eq!(db.sql("SELECT id, note FROM t"), ["0 mine", "1 mine", "9 NULL"]);
}

fn a_duplicate_or_null_key_applies_nothing(db: &Db) {
    let mut table = three_orders();
    let good = add(&mut table, 7001..7002);
    let rows = |rows| TestTable::new(2, orders()).batch(rows);
    table.append(&rows(json!([[7001, "Bo", "NO", 5]])));
    db.sync(table.path(), KEY).fails(1, "7001");
    assert!(db.columns().is_empty());
    table.rollback(good);
    let among_many = ["CASE WHEN i = 9110 THEN 9042 ELSE i END", "'Bo'", "'NO'", "5"];
    table.append(&table.generate(9000..9200, &among_many));
    db.sync(table.path(), KEY).fails(1, "9042");
    table.rollback(good);
    db.catch_up(&table, KEY);
    let before = db.sql("SELECT * FROM t");

    for (added, also_deletes, shown) in [
        (json!([[7001, "Bo", "NO", 5]]), false, "7001"),
        (json!([[7001, "Bo", "NO", 5]]), true, "7001"),
        (json!([[0, "Bo", "NO", 5], [0, "Cy", "NO", 5]]), true, "(id="),
        (json!([[8002, "Bo", "NO", 5], [8002, "Cy", "NO", 5]]), true, "8002"),
        (
            json!([[null, "Bo", "NO", 5]]),
            false,
            "(id=NULL) is NULL in the row (id=NULL, name=\"Bo\"",
        ),
    ] {
        table.rollback(good);
        table.commit(|commit| {
            if also_deletes {
                commit.delete(Mode::CopyOnWrite, "id = 0");
            }
            commit.add(&rows(added));
        });
        db.sync(table.path(), KEY).fails(1, shown);
        assert_eq!(db.sql("SELECT * FROM t"), before);
    }
    table.commit(|c| c.delete(Mode::CopyOnWrite, "id IS NULL"));
    db.catch_up(&table, KEY);

    // Upserts are applied step by step, and this state is only passed through.
    table.append(&rows(json!([[1, "Bo", "NO", 5]])));
    table.commit(|c| c.upsert(&["id"], &rows(json!([[1, "Cy", "NO", 6]]))));
    db.sync(table.path(), KEY).text();
    db.assert_equals(&table);
}

fn identifier_fields_are_the_key_unless_ignored(db: &Db) {
    let mut fields = orders().as_struct().fields().to_vec();
    std::sync::Arc::make_mut(&mut fields[0]).required = true;
    let schema = Schema::builder().with_fields(fields).with_identifier_field_ids([1]);
    let mut table = TestTable::new(2, schema.build().unwrap());
    add(&mut table, 0..2);
    db.catch_up(&table, &[]);
    assert_eq!(db.columns(), ["amount", "country", "id", "name"]);
    add(&mut table, 1..2);
    db.sync(table.path(), &[]).fails(1, "duplicate");
    db.catch_up(&table, &["--no-key", "--reload"]);
}

fn upserts_on_the_key_read_no_old_file(db: &Db) {
    let mut table = three_orders();
    db.catch_up(&table, KEY);
    let by_amount = table.batch(json!([[0, "Ada", "SE", 0]]));
    table.commit(|c| c.delete_keys(Scope::Global, &["amount"], &by_amount));
    db.catch_up(&table, KEY);

    let old_files = table.stored_files().into_iter().filter(|file| file.ends_with(".parquet"));
    let old_files: Vec<_> = old_files.collect();
    let upserts = table.batch(json!([[1, "Bo", "NO", 5], [8, "Cy", "NO", 6]]));
    table.commit(|c| c.upsert(&["id"], &upserts));
    let gone = table.batch(json!([[8, null, null, null], [99, null, null, null]]));
    table.commit(|c| c.delete_keys(Scope::Global, &["id"], &gone));
    for file in &old_files {
        fs::remove_file(std::path::Path::new(table.path()).join(file)).unwrap();
    }
    db.sync(table.path(), KEY).text();
    assert_eq!(db.sql("SELECT id, name FROM t"), ["1 Bo", "2 Ada"]);
}

fn other_tables_and_sources_are_refused(db: &Db) {
    let (table, other) = (three_orders(), three_orders());
    db.sql("CREATE TABLE t (id integer); INSERT INTO t VALUES (42)");
    db.sync(table.path(), &[]).fails(1, "did not create");
    assert_eq!(db.sql("SELECT * FROM t"), ["42"]);
    db.sql("DROP TABLE t");
    db.catch_up(&table, &[]);
    db.sync(&table.metadata_path(), &[]).text();
    db.sync(other.path(), &[]).fails(1, table.path());

    std::os::unix::fs::symlink(table.path(), db.home.path("moved")).unwrap();
    db.sync("./moved", &[]).fails(1, "--adopt");
    assert_eq!(db.sync("./moved", &["--adopt"]).stderr, "");
    db.sync("moved/", &[]).text();

    db.sql("DROP TABLE t; CREATE TABLE t (id integer)");
    db.sync("./moved", &[]).fails(1, "did not create");
    let (one, another) = (fixture("appends"), fixture("rollback"));
    db.home.run(&["sync", &one, &another, &db.url]).fails(2, "both be synced into `table`");
}

fn an_expired_position_and_a_new_table_are_repaired(db: &Db) {
    let folder = db.home.path("orders");
    let mut table = TestTable::create_in(&folder, 2, orders());
    add(&mut table, 0..3);
    db.catch_up(&table, KEY);
    db.sql("CREATE INDEX mine ON t (amount); CREATE VIEW v AS SELECT id, amount FROM t");
    table.commit(|c| c.delete(Mode::CopyOnWrite, "id = 1"));
    add(&mut table, 3..4);
    table.expire(1);
    db.reload(&table, KEY, "expired");
    assert_eq!(db.sql("SELECT * FROM v"), ["0 0", "2 20", "3 30"]);

    drop(table);
    fs::remove_dir_all(&folder).ok();
    let schema = primitive_schema([("amount", Int), ("name", Long), ("id", Long)]);
    let mut table = TestTable::create_in(&folder, 2, schema);
    table.append(&table.batch(json!([[50, 1, 5]])));
    db.reload(&table, KEY, "created again");
    db.assert_equals(&table);
    assert_eq!(db.sql("SELECT * FROM v"), ["5 50"]);
    db.sql("DROP INDEX mine");
}

fn other_options_need_a_reload(db: &Db) {
    let mut table = three_orders();
    let flags = ["--columns=id,amount", "--filter=amount > 0"];
    db.sync(table.path(), &flags).text();
    table.commit(|c| c.update(Mode::CopyOnWrite, "id < 2", &[("amount", "10 - amount")]));
    db.sync(table.path(), &flags).text();
    assert_eq!(db.sql("SELECT id, amount FROM t"), ["0 10", "2 20"]);
    db.sync(table.path(), &["--verify"]).text();
    db.sync(table.path(), KEY).fails(1, "--reload");
    db.catch_up(&table, &["--key=id", "--reload"]);
    assert_eq!(db.columns(), ["amount", "country", "id", "name"]);
    assert!(db.try_sql("INSERT INTO t (id) VALUES (0)").is_err());
}

fn verify_shows_the_differences(db: &Db) {
    let mut table = three_orders();
    db.catch_up(&table, &[]);
    table.commit(|c| c.delete(Mode::CopyOnWrite, "id = 2"));
    assert!(db.sync(table.path(), &["--verify"]).text().starts_with("t: equals snapshot"));
    db.sql("UPDATE t SET name = 'Eve' WHERE id = 1; DELETE FROM t WHERE id = 2");
    let differs = db.sync(table.path(), &["--verify"]);
    differs.fails(1, "2 missing and 1 extra");
    let shown = String::from_utf8(differs.stdout).unwrap();
    assert!(
        shown.lines().any(|line| line.contains("extra 1") && line.contains("'Eve'")),
        "{shown}"
    );

    db.reload(&table, &[], "something else has changed it");
    db.assert_equals(&table);
}

fn a_key_changes_its_sign_of_zero(db: &Db) {
    let mut table = TestTable::new(2, primitive_schema([("id", Double), ("amount", Int)]));
    let positive = table.append(&table.batch(json!([[0.0, 1]])));
    db.sync(table.path(), KEY).text();
    super::shop::set(&mut table, json!([[-0.0, 1]]));
    db.sync(table.path(), KEY).text();
    assert_eq!(db.sql("SELECT id FROM t"), ["-0"]);
    table.rollback(positive);
    db.sync(table.path(), &["--key=id", "--reload"]).text();
    assert_eq!(db.sql("SELECT id FROM t"), ["0"]);
    db.sql(if db.is_postgres() { "UPDATE t SET id = '-0'" } else { "UPDATE t SET id = -0.0" });
    db.sync(table.path(), &["--verify"]).fails(1, "1 missing and 1 extra");
}

fn a_wide_replica_is_reloaded_and_verified(db: &Db) {
    let names: Vec<_> = (0..1200).map(|at| format!("c{at}")).collect();
    let mut table =
        TestTable::new(2, primitive_schema(names.iter().map(|name| (name.as_str(), Int))));
    table.append(&table.generate(0..2, &["i"]));
    for more in ["--adopt", "--reload", "--verify"] {
        db.sync(table.path(), &["--key=c0", more]).text();
    }
}
