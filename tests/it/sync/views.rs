//! `sync --query` and `--file`, and `read --query`.

use std::collections::HashSet;
use std::fs;
use std::thread::sleep;
use std::time::Duration;

use iceberg::spec::PrimitiveType::Long;
use itertools::Itertools;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;

use super::db::{Db, state};
use crate::harness::{fixture, fixtures, seeds};
use crate::live::command::{Done, Home};
use crate::support::{Mode, TestTable};

on_both_databases!(
    a_derived_key_may_be_null,
    totals_and_limits_do_not_read_their_table_again,
    first_rows_distinct_values_and_joined_totals_come_from_the_state,
    a_group_keeps_its_next_rows_and_reads_more_once_those_have_gone,
    state_outlasts_steps_of_any_size,
    state_is_made_again,
    another_query_needs_a_reload,
    a_replica_outlasts_expiry_and_names_a_lost_column,
    a_file_gives_a_replica_for_each_view,
    a_killed_sync_applies_each_step_once,
);

const TOTALS: &str = "SELECT parent, count(*) AS n, sum(id) AS total FROM o GROUP BY parent";

fn sync(db: &Db, query: &str, flags: &[&str]) -> Done {
    db.sync_all(&[&["--query", query, "--into=v", "--table=o=./o"], flags].concat())
}

#[track_caller]
fn catch_up(db: &Db, query: &str) {
    let done = sync(db, query, &[]);
    done.text();
    assert!(!done.stderr.contains("WARN"), "{}", done.stderr);
}

fn totals(db: &Db) -> Vec<String> {
    db.sql("SELECT parent, n, total FROM v")
}

fn orders(db: &Db) -> TestTable {
    db.table("o", json!([[1, 7, "a"], [2, 7, "b"], [3, null, "c"]]))
}

fn state_table(db: &Db) -> String {
    let names = match db.is_postgres() {
        true => "SELECT CAST(tablename AS text) AS name FROM pg_tables",
        false => "SELECT name FROM sqlite_schema WHERE type = 'table'",
    };
    db.sql(&format!("SELECT name FROM ({names}) t WHERE name LIKE '%changes_state%'")).concat()
}

fn a_derived_key_may_be_null(db: &Db) {
    let mut table = orders(db);
    catch_up(db, TOTALS);
    db.sql("ALTER TABLE v ADD COLUMN note text");
    db.sql("UPDATE v SET note = 'mine'");
    table.append(&table.batch(json!([[4, null, "d"], [5, 8, "e"]])));
    table.commit(|c| c.delete(Mode::MergeOnRead, "parent = 7"));
    catch_up(db, TOTALS);
    assert_eq!(db.sql("SELECT parent, n, total, note FROM v"), ["8 1 5 NULL", "NULL 2 7 mine"]);
    sync(db, TOTALS, &["--verify"]).text();
    db.sql("UPDATE v SET n = 9 WHERE parent IS NULL");
    sync(db, TOTALS, &["--verify"]).fails(1, "1 missing and 1 extra");

    table.append(&table.batch(json!([[6, 8, "f"]])));
    let status = db.home.run(&["status", &db.url]).json();
    assert_eq!((&status[0]["target"], &status[0]["commits_behind"]), (&json!("v"), &json!(1)));
}

fn totals_and_limits_do_not_read_their_table_again(db: &Db) {
    let mut table = orders(db);
    let query = "SELECT parent, sum(id) AS total, min(email) AS first FROM o GROUP BY 1 ORDER BY total DESC, parent LIMIT 1";
    catch_up(db, query);
    for file in fs::read_dir(format!("{}/data", table.path())).unwrap() {
        fs::write(file.unwrap().path(), "unreadable").unwrap();
    }
    table.append(&table.batch(json!([[4, null, "d"]])));
    catch_up(db, query);
    assert_eq!(db.sql("SELECT parent, total, first FROM v"), ["NULL 7 c"]);
}

fn first_rows_distinct_values_and_joined_totals_come_from_the_state(db: &Db) {
    let (mut o, mut p) = (orders(db), db.table("p", json!([[7, 0, "x"], [8, 0, "y"]])));
    let views = [
        (
            "firsts",
            "SELECT id, n FROM (SELECT *, row_number() OVER (PARTITION BY parent ORDER BY email) AS n FROM o) WHERE n <= 2",
        ),
        (
            "distincts",
            "SELECT count(DISTINCT parent) AS parents, count(DISTINCT email) AS emails, max(id) AS id FROM o",
        ),
        (
            "padded",
            "SELECT p.id, sum(o.id) AS total FROM p LEFT JOIN o ON o.parent = p.id WHERE p.id < 9 GROUP BY 1",
        ),
        ("joined", "SELECT p.id, (SELECT count(*) FROM o WHERE o.parent = p.id) AS n FROM p"),
    ];
    let file = views.iter().map(|(name, query)| format!("CREATE VIEW {name} AS {query};")).join("");
    db.home.write("reports.sql", &file);
    let arguments = ["--file=reports.sql", "--table=o=./o", "--table=p=./p"];
    db.sync_all(&arguments).text();
    for file in fs::read_dir(format!("{}/data", o.path())).unwrap() {
        fs::write(file.unwrap().path(), "unreadable").unwrap();
    }
    o.append(&o.batch(json!([[4, 7, "a"], [5, 9, "e"]])));
    p.append(&p.batch(json!([[9, 0, "z"]])));
    db.sync_all(&arguments).text();
    assert_eq!(db.sql("SELECT id, n FROM firsts"), ["1 1", "3 1", "4 2", "5 1"]);
    assert_eq!(db.sql("SELECT parents, emails, id FROM distincts"), ["2 4 5"]);
    assert_eq!(db.sql("SELECT id, total FROM padded"), ["7 7", "8 NULL"]);
    assert_eq!(db.sql("SELECT id, n FROM joined"), ["7 3", "8 0", "9 1"]);
}

fn a_group_keeps_its_next_rows_and_reads_more_once_those_have_gone(db: &Db) {
    let mut table = db.table("o", json!([[100, 7, "z"]]));
    table.layout.file_rows = 1;
    let oldest =
        fs::read_dir(format!("{}/data", table.path())).unwrap().next().unwrap().unwrap().path();
    table.append(&table.generate(0..12, &["i", "7", "CAST(i AS text)"]));
    let queries = [
        "SELECT min(id) AS id FROM o GROUP BY ROLLUP (parent)",
        "SELECT id FROM (SELECT id, email, row_number() OVER (PARTITION BY parent ORDER BY id) AS n FROM o) WHERE n = 1",
    ];
    let query = queries.join(" UNION ALL ");
    catch_up(db, &query);
    let bytes = fs::read(&oldest).unwrap();
    for gone in 0..12 {
        table.commit(|c| c.delete(Mode::MergeOnRead, &format!("id = {gone}")));
        // Only the step in which a group's sixth row goes may read the table.
        fs::write(&oldest, if gone % 6 == 5 { &bytes[..] } else { b"unreadable" }).unwrap();
        catch_up(db, &query);
        fs::write(&oldest, &bytes).unwrap();
        let least = if gone == 11 { 100 } else { gone + 1 };
        assert_eq!(db.sql("SELECT id FROM v"), vec![least.to_string(); 3]);
    }
}

/// The changes of up to eight steps wait in a journal, unless a much smaller step follows.
fn state_outlasts_steps_of_any_size(db: &Db) {
    let mut table = orders(db);
    let query = "SELECT parent, count(*) AS n, max(id) AS last FROM o GROUP BY 1";
    let query = &format!("SELECT *, (SELECT max(n) FROM ({query})) AS most FROM ({query})");
    catch_up(db, query);
    let mut journals = Vec::new();
    for (round, rows) in (1..).zip([3, 3, 3, 3, 3, 3, 3, 3, 3, 900, 1, 1]) {
        let ids = round * 1000..round * 1000 + rows;
        table.append(&table.generate(ids, &["i", "i % 1000 + i / 2000", "''"]));
        table.commit(|c| c.delete(Mode::MergeOnRead, &format!("parent = {}", round / 2 - 1)));
        catch_up(db, query);
        sync(db, query, &["--verify"]).text();
        journals.extend(
            db.sql(&format!("SELECT count(*) - 1 FROM {} WHERE part = 0", state_table(db))),
        );
    }
    assert_eq!(journals.join(" "), "1 2 3 4 5 6 7 8 0 1 0 1");
}

fn state_is_made_again(db: &Db) {
    let mut table = orders(db);
    catch_up(db, TOTALS);
    let losses = [
        "DROP TABLE STATE",
        "DELETE FROM STATE",
        "UPDATE STATE SET content = 'AAAAAAAAAAAA' WHERE part > 0",
        // Each step without a loss leaves a journal to spoil.
        "DELETE FROM STATE WHERE part < 0",
        "UPDATE STATE SET content = 'AAAAAAAAAAAA' WHERE entry = '01'",
        "DELETE FROM STATE WHERE part < 0",
        "DELETE FROM STATE WHERE entry = '01'",
    ];
    for (loss, id) in losses.into_iter().zip(4..) {
        db.sql(&loss.replace("STATE", &state_table(db)));
        table.append(&table.batch(json!([[id, 7, "d"]])));
        sync(db, TOTALS, &[]).text();
        sync(db, TOTALS, &["--verify"]).text();
    }
    assert_eq!(totals(db), ["7 9 52", "NULL 1 3"]);
}

fn another_query_needs_a_reload(db: &Db) {
    let _table = orders(db);
    catch_up(db, TOTALS);
    catch_up(db, &format!("{} -- the same\n;", TOTALS.replace(' ', "  ")));
    let other = "SELECT upper(email) AS email, parent FROM o";
    sync(db, other, &[]).fails(1, "--reload");
    sync(db, other, &["--reload"]).text();
    assert_eq!(db.sql("SELECT email, parent FROM v"), ["A 7", "B 7", "C NULL"]);
    sync(db, "SELECT id, now() FROM o", &["--reload"]).fails(1, "now()");
}

fn a_replica_outlasts_expiry_and_names_a_lost_column(db: &Db) {
    let mut table = orders(db);
    catch_up(db, TOTALS);
    table.commit(|c| c.delete(Mode::CopyOnWrite, "id = 1"));
    table.compact();
    table.expire(1);
    assert!(sync(db, TOTALS, &[]).stderr.contains("reloading"));
    assert_eq!(totals(db), ["7 1 2", "NULL 1 3"]);
    table.add_column("extra", Long);
    table.drop_column("email");
    catch_up(db, TOTALS);
    table.drop_column("parent");
    sync(db, TOTALS, &[]).fails(1, "parent");
}

fn a_file_gives_a_replica_for_each_view(db: &Db) {
    let mut table = orders(db);
    let file =
        format!("CREATE VIEW v AS {TOTALS};\nCREATE VIEW most AS SELECT max(n) AS n FROM v;");
    let arguments = ["--file=reports.sql", "--table=o=./o"];
    db.home.write("reports.sql", &file);
    db.sync_all(&arguments).text();
    table.append(&table.batch(json!([[4, 7, "d"]])));
    // A view that the others do not read changes none of them.
    db.home.write("reports.sql", &format!("CREATE VIEW ids AS SELECT id FROM o; {file}"));
    db.sync_all(&[&arguments[..], &["--atomic"]].concat()).text();
    assert_eq!(db.sql("SELECT n, (SELECT count(*) FROM ids) FROM most"), ["3 4"]);
    db.home.write("reports.sql", "DROP TABLE o");
    db.sync_all(&arguments).fails(1, "CREATE VIEW");
}

/// Two syncs compete and are killed. `SYNC_KILLS` sets how often.
fn a_killed_sync_applies_each_step_once(db: &Db) {
    let kills = std::env::var("SYNC_KILLS").map_or(6, |count| count.parse::<i64>().unwrap() / 4);
    let query = "SELECT p.email, count(*) AS n, sum(o.id) AS total FROM o JOIN p ON p.id = o.parent GROUP BY 1";
    let arguments = ["--query", query, "--into=v", "--table=o=./o", "--table=p=./p"];
    let (mut o, mut p) =
        (db.table("o", json!([[1, 0, ""]])), db.table("p", json!([[0, 0, "a"], [1, 0, "b"]])));
    let result = |o: &TestTable, p: &TestTable| {
        let split = |table| {
            state(table)
                .iter()
                .map(|row| row.split(' ').map(str::to_owned).collect_vec())
                .collect_vec()
        };
        let pairs = split(o).into_iter().cartesian_product(split(p)).filter(|(o, p)| o[1] == p[0]);
        let groups =
            pairs.map(|(o, p)| (p[2].clone(), o[0].parse::<i64>().unwrap())).into_group_map();
        let rows = groups
            .iter()
            .map(|(email, ids)| format!("{email} {} {}", ids.len(), ids.iter().sum::<i64>()));
        rows.sorted().collect_vec()
    };
    let (mut random, read) = (StdRng::seed_from_u64(seeds(0..1).next().unwrap()), || {
        db.sql("SELECT email, n, total FROM v")
    });
    db.sync_all(&arguments).text();
    let (mut syncs, mut moments) = (
        vec![db.follow_all(&arguments), db.follow_all(&arguments)],
        HashSet::from([result(&o, &p)]),
    );
    for round in 1..=kills {
        o.append(&o.generate(round * 10..round * 10 + 4, &["i", "i % 2", "''"]));
        moments.insert(result(&o, &p));
        // However slow the machine, some kills come once a sync is at work.
        if round % 3 == 0 {
            syncs[0].until(|| read() == result(&o, &p));
        }
        let moved = p.batch(json!([[round % 2, 0, format!("e{}", round % 3)]]));
        p.commit(|c| c.upsert(&["id"], &moved));
        moments.insert(result(&o, &p));
        o.commit(|c| c.delete(Mode::MergeOnRead, &format!("id % 7 = {}", round % 7)));
        moments.insert(result(&o, &p));
        sleep(Duration::from_millis(random.random_range(0..300)));
        let killed = syncs.swap_remove(random.random_range(0..2)).kill();
        assert!(killed.code.is_none() && !killed.stderr.contains("reloading"), "{}", killed.stderr);
        assert!(moments.contains(&read()), "{:?}", read());
        syncs.push(db.follow_all(&arguments));
    }
    syncs[0].until(|| read() == result(&o, &p));
}

const STORED: &str = "SELECT country, count(*) AS n, avg(amount) AS mean, max(name) AS last FROM t GROUP BY 1 ORDER BY n DESC, country LIMIT 3";

#[test]
fn each_version_of_a_views_replica_and_state_goes_on() {
    for file in ["view-1.db", "view-2.db"] {
        let (db, table) = (Db::sqlite(), format!("--table=t={}", fixture("copy_on_write")));
        fs::copy(fixtures().join("../positions").join(file), db.home.path("replica.db")).unwrap();
        let sync = |flag| db.sync_all(&["--query", STORED, "--into=v", &table, flag]);
        sync("--verify").text();
        let log = sync("--adopt").stderr;
        assert!(log.contains("delivered") && !log.contains("WARN"), "{file}: {log}");
        sync("--verify").text();
    }
}

#[test]
fn a_version_2_cursor_goes_on_with_its_query_alone() {
    let (home, table) = (Home::new(), format!("--table=t={}", fixture("copy_on_write")));
    fs::copy(fixtures().join("../cursors/version-2.json"), home.path("cursor.json")).unwrap();
    let read = |query, flags: &[&str]| {
        home.run(&[&["read", "--query", query, &table, "--cursor=cursor.json"], flags].concat())
    };
    read("SELECT id FROM t", &[]).fails(1, "another query");
    home.run(&["read", &fixture("copy_on_write"), "--cursor=cursor.json"]).fails(1, "for a query");
    let resumed = read(STORED, &[]).json();
    assert_eq!(resumed, home.run(&["read", "--query", STORED, &table, "--from=main~3"]).json());
    assert_eq!((resumed.is_empty(), read(STORED, &[]).text()), (false, ""));
    assert_eq!(home.run(&["status", "--cursor=cursor.json"]).json()[0]["commits_behind"], 0);
}

#[test]
fn a_step_that_was_begun_comes_again_after_a_rollback() {
    let (home, mut table) = (Home::new(), super::db::three_orders());
    let (first, name) = (table.head().unwrap(), format!("--table=t={}", table.path()));
    let read = |flags: &[&str]| {
        home.run(
            &[&["read", "--query=SELECT count(*) AS n FROM t", &name, "--cursor=c.json"], flags]
                .concat(),
        )
    };
    read(&[]).text();
    super::db::add(&mut table, 3..4);
    read(&["--exec=false"]).fails(1, "the cursor has not moved");
    table.rollback(first);
    let rows = read(&[])
        .json()
        .into_iter()
        .map(|row| format!("{} {}", row["_change_type"].as_str().unwrap(), row["n"]));
    assert_eq!(rows.collect_vec(), ["DELETE 3", "INSERT 4", "DELETE 4", "INSERT 3"]);
}
