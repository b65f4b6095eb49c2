//! Logs, metrics, `status`, retries and connections.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::{Value, json};

use super::db::{Db, add, setting, three_orders};
use crate::live::command::{Home, Running};

on_both_databases!(
    status_shows_the_lag,
    a_failing_table_does_not_stop_the_others,
    a_renamed_replica_does_not_take_over_a_position,
    verify_says_why_it_cannot_compare
);

fn a_renamed_replica_does_not_take_over_a_position(db: &Db) {
    let mut table = three_orders();
    db.home.run(&["sync", table.path(), &db.url, "--into=older"]).text();
    add(&mut table, 3..4);
    db.catch_up(&table, &[]);
    db.sql("DROP TABLE t");
    db.sql("ALTER TABLE older RENAME TO t");
    db.sync(table.path(), &[]).fails(1, "synced under another name");
    db.home.run(&["sync", table.path(), &db.url, "--into=other"]).text();
    assert_eq!(db.home.run(&["status", &db.url]).json().len(), 1);
}

fn verify_says_why_it_cannot_compare(db: &Db) {
    let mut table = three_orders();
    db.catch_up(&table, &[]);
    db.sync(table.path(), &["--verify", "--filter=id = 1"]).fails(1, "another filter");
    db.sync(three_orders().path(), &["--verify"]).fails(1, "replica of another table");
    add(&mut table, 3..4);
    table.expire(1);
    db.sync(table.path(), &["--verify"]).fails(1, "has expired; sync it first");
}

#[test]
fn a_misplaced_url_shows_no_password() {
    let (db, url) = (Db::sqlite(), "postgresql://app:hunter2@127.0.0.1:1/shop");
    for rest in [["table", url], ["--max-lag", url], ["--cursor=cursor.json", url]] {
        let done = db.home.run(&[&["status"][..], &rest].concat());
        assert!(!done.stderr.contains("hunter2"), "{}", done.stderr);
        done.fails(2, "error");
    }
}

#[test]
fn a_follower_outlasts_a_table_that_is_gone_for_a_while() {
    let (db, mut table) = (Db::sqlite(), three_orders());
    let follower = db.follow(table.path(), &[]);
    follower.until_it_says("delivered");
    let aside = format!("{}-aside", table.path());
    std::fs::rename(table.path(), &aside).unwrap();
    follower.until_it_says("retrying");
    std::fs::rename(&aside, table.path()).unwrap();
    let head = add(&mut table, 3..4);
    follower.until_it_says(&head.to_string());
    db.assert_equals(&table);
}

fn status_shows_the_lag(db: &Db) {
    let mut table = three_orders();
    db.catch_up(&table, &[]);
    let status = |flags: &[&str]| db.home.run(&[&["status", &db.url], flags].concat());
    let caught_up = &status(&["--max-lag=0"]).json()[0];
    assert_eq!((&caught_up["target"], &caught_up["source"]), (&json!("t"), &json!(table.path())));
    assert_eq!(caught_up["commits_behind"], 0);
    add(&mut table, 3..4);
    add(&mut table, 4..5);
    assert_eq!(status(&["--max-lag=99999d"]).json()[0]["commits_behind"], 2);
    status(&["--max-lag=10m"]).fails(1, "past --max-lag");
    drop(table);
    status(&[]).fails(1, "no Iceberg table");
}

fn a_failing_table_does_not_stop_the_others(db: &Db) {
    let (mut orders, customers) = (three_orders(), three_orders());
    symlink(orders.path(), db.home.path("orders")).unwrap();
    symlink(customers.path(), db.home.path("customers")).unwrap();
    let tables = ["sync", "./missing", "./orders", "./customers", &db.url];
    let flags = ["-f", "--poll-interval=10ms", "--metrics=127.0.0.1:0"];
    let mut sync = Running::start(&mut db.home.command(&[&tables[..], &flags].concat()));
    let announced = sync.until_it_says("metrics are at");
    let address = announced.split('/').nth(2).unwrap().to_owned();
    let has_metric = |line: &str| {
        let (mut server, mut response) = (TcpStream::connect(&address).unwrap(), String::new());
        server.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        server.read_to_string(&mut response).unwrap();
        response.lines().any(|found| found.strip_prefix("iceberg_changes_") == Some(line))
    };
    sync.until(|| has_metric(r#"up{table="./missing"} 0"#));
    sync.until(|| has_metric(r#"rows_total{table="./customers"} 3"#));
    add(&mut orders, 3..5);
    sync.until(|| has_metric(r#"rows_total{table="./orders"} 5"#));
    sync.until(|| has_metric(r#"lag_seconds{table="./orders"} 0"#));
    let stopped = sync.stop();
    assert_eq!(stopped.code, Some(1));
    assert!(stopped.stderr.contains("1 of 3 tables failed"), "{}", stopped.stderr);
    assert_eq!(db.sql("SELECT count(*) FROM orders"), ["5"]);
}

#[test]
fn status_reads_the_cursor_file_of_a_running_reader() {
    let (mut table, home) = (three_orders(), Home::new());
    let mut reader = home.follow(table.path(), &[]);
    reader.until(|| home.cursor().is_some());
    let status = || home.run(&["status", "--cursor=cursor.json"]).json().remove(0);
    assert_eq!(status()["commits_behind"], 0);
    reader.stop().text();
    add(&mut table, 3..4);
    assert_eq!(status()["commits_behind"], 1);
}

#[test]
fn every_line_of_a_json_log_is_json() {
    let (table, home) = (three_orders(), Home::new());
    let log = home.run(&["read", table.path(), "--log-format=json"]).stderr;
    let step: Value = log.parse().unwrap();
    assert_eq!((&step["rows"], &step["table"]), (&json!(3), &json!(table.path())));
    assert_eq!(step["snapshot_id"], table.head().unwrap().to_string());
    assert!(step["seconds"].is_f64() && step["lag_seconds"].is_f64());
    let error: Value = home.run(&["read", "./none", "--log-format=json"]).stderr.parse().unwrap();
    assert_eq!(error["level"], "ERROR");
}

#[test]
fn a_failing_command_is_retried_on_request() {
    let (table, home) = (three_orders(), Home::new());
    let fails_twice = "--exec=echo >> tries; [ $(wc -l < tries) -gt 2 ] && cat > rows";
    home.resume(table.path(), &[fails_twice]).fails(1, "the command failed");
    home.resume(table.path(), &[fails_twice, "--retry-exec"]).text();
    assert_eq!((home.read("tries").len(), home.read("rows").lines().count()), (3, 3));
    let always = ["read", table.path(), "--exec=false", "--retry-exec", "--retries=1"];
    home.run(&always).fails(1, "the command failed");
}

#[test]
fn a_wrong_destination_is_not_quoted() {
    let (table, home) = (three_orders(), Home::new());
    for url in
        ["mysql://me:hunter2@127.0.0.1/db", "postgresql://me:hunter2@127.0.0.1:x/db", "sqlite://"]
    {
        let refused = home.run(&["sync", table.path(), "--into", "t", url]);
        refused.fails(2, "destination");
        assert!(!refused.stderr.contains("hunter2"));
    }
    home.run(&["sync", "sqlite:///none.db"]).fails(2, "takes a table");
    home.run(&["status", "sqlite:///none.db"]).fails(1, "none.db");
    assert!(!home.path("none.db").exists());
}

#[test]
#[ignore = "needs .ci/checks/sync"]
fn postgres_takes_passwords_and_tls_as_psql_does() {
    let (db, table) = (Db::postgres(), three_orders());
    let (login, server) = db.url.split_once('@').unwrap();
    let (user, password) = login.rsplit_once(':').unwrap();
    let url = format!("{user}@{server}");
    let sync = |home: &Home, url: &str| home.run(&["sync", table.path(), url, "--into=mirror.t"]);

    let refused =
        sync(&Home::new().with_variable("RUST_LOG", "trace"), &format!("{user}:hunter2@{server}"));
    refused.fails(1, "password authentication failed");
    assert!(!refused.stderr.contains("hunter2"));
    let home = Home::new();
    home.write(".pgpass", &format!("*:*:*:*:{password}\n"));
    std::fs::set_permissions(home.path(".pgpass"), PermissionsExt::from_mode(0o600)).unwrap();
    sync(&home, &url).text();
    assert_eq!(db.sql("SELECT count(*) FROM mirror.t"), ["3"]);

    let home = Home::new().with_variable("PGPASSWORD", password);
    sync(&home, &format!("{url}?sslmode=require")).text();
    sync(&home, &format!("{url}?sslmode=verify-full")).fails(1, "certificate");
    let authority = setting("TEST_POSTGRES_CA");
    sync(&home, &format!("{url}?sslmode=verify-full&sslrootcert={authority}")).text();
    assert_eq!(home.run(&["status", &url]).json()[0]["target"], "mirror.t");
}
