//! `read --format debezium`. `.ci/checks/debezium` also gives it to Flink's decoder.

use iceberg::spec::PrimitiveType::{Binary, Long};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::live::command::Home;
use crate::support::{Mode, TestTable, primitive_schema};

/// Loads 1, inserts 2, updates 2, deletes 1.
fn four_commits() -> TestTable {
    let mut table = TestTable::new(2, primitive_schema([("id", Long), ("data", Binary)]));
    table.append(&table.batch(json!([[1, "00ff"]])));
    table.append(&table.batch(json!([[2, "41"]])));
    table.commit(|c| c.update(Mode::CopyOnWrite, "id = 2", &[("data", "NULL")]));
    table.commit(|c| c.delete(Mode::MergeOnRead, "id = 1"));
    table
}

#[test]
fn each_event_is_an_envelope() {
    let table = four_commits();
    let events = Home::new().run(&["read", table.path(), "--format=debezium", "--key=id"]).json();
    let changes = events.iter().map(|e| json!([e["op"], e["before"], e["after"]])).collect_vec();
    let (one, two) = (json!({"id": 1, "data": "AP8="}), json!({"id": 2, "data": "QQ=="}));
    let expected = [
        json!(["r", null, one]),
        json!(["c", null, two]),
        json!(["u", two, {"id": 2, "data": null}]),
        json!(["d", one, null]),
    ];
    assert_eq!(changes, expected);
    let (first, last) = (&events[0]["source"], &events[3]["source"]);
    assert_eq!((&first["snapshot"], &last["snapshot"]), (&json!("true"), &json!("false")));
    assert_eq!(last["snapshot_id"], table.head().unwrap().to_string());
    assert!(events[3]["ts_ms"].as_i64() > last["ts_ms"].as_i64());
}

#[test]
fn keys_come_on_request_with_tombstones() {
    let (table, home) = (four_commits(), Home::new());
    let read = ["read", table.path(), "--format=debezium-keyed"];
    let done = home.run(&[&read[..], &["--key=id", "--exec=cat"]].concat());
    let messages = done.text().lines().map(|line| {
        let (key, value) = line.split_once('\t').unwrap();
        format!("{key} {}", value.parse::<Value>().unwrap_or_default()["op"])
    });
    let expected = [
        r#"{"id":1} "r""#,
        r#"{"id":2} "c""#,
        r#"{"id":2} "u""#,
        r#"{"id":1} "d""#,
        r#"{"id":1} null"#,
    ];
    assert_eq!(messages.collect_vec(), expected);
    home.run(&read).fails(1, "needs `key`");
    home.run(&["log", table.path(), "--format=debezium"]).fails(2, "only for `read`");
}

#[test]
fn a_reload_truncates_and_then_gives_the_current_rows() {
    let (mut table, home) = (four_commits(), Home::new());
    let path = table.path().to_owned();
    let read = |flags: &[&str]| {
        home.resume(&path, &[&["--format=debezium-keyed", "--key=id"], flags].concat())
    };
    let messages = |flags: &[&str]| {
        let done = read(flags);
        let lines = done.text().lines().map(|line| line.split_once('\t').unwrap());
        lines
            .map(|(key, value)| format!("{key}{}", value.parse::<Value>().unwrap()["op"]))
            .join(" ")
    };
    assert_eq!(messages(&["--reload"]), r#""t" {"id":2}"r""#);
    table.append(&table.batch(json!([[3, null]])));
    assert_eq!(messages(&["--reload"]), r#"{"id":3}"c""#);

    for id in [2, 3] {
        table.commit(|c| c.delete(Mode::CopyOnWrite, &format!("id = {id}")));
    }
    table.expire(1);
    read(&[]).fails(3, "--reload");
    assert_eq!(messages(&["--reload"]), r#""t""#);
    assert_eq!(home.cursor(), table.head());

    let said = home.run(&["read", &path, "--reload", "--exec=echo $ICEBERG_CHANGES_IS_RELOAD"]);
    assert_eq!(said.text(), "true\n");
    home.run(&["read", &path, "--reload"]).fails(2, "cannot say that the earlier rows are gone");
}
