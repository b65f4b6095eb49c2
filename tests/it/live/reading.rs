//! `read` with a cursor file and `--exec`.

use std::fs;
use std::process::Stdio;

use iceberg::spec::PrimitiveType;
use itertools::Itertools;
use serde_json::{Value, json};

use super::command::{Done, Home, Running};
use super::formats::{changes_in, from_parquet};
use super::replica::{Replica, THREE_COMMITS, changes, insert, three_commits};
use crate::harness::{fixture, fixtures};
use crate::support::{Mode, TestTable, orders};

#[test]
fn each_run_goes_on_from_the_cursor() {
    let ((mut table, [.., third]), home) = (three_commits(2), Home::new());
    assert_eq!(changes(&home.resume(table.path(), &[]).json()), THREE_COMMITS);
    assert_eq!(home.cursor(), Some(third));
    assert_eq!(home.resume(table.path(), &[]).text(), "");

    insert(&mut table, 3);
    let compaction = table.compact();
    assert_eq!(changes(&home.resume(table.path(), &["--from", "NULL"]).json()), ["INSERT 3"]);
    assert_eq!(home.cursor(), Some(compaction), "a step without rows moves it too");
}

#[test]
fn a_moving_from_is_pinned_before_the_first_step() {
    let ((mut table, _), home) = (three_commits(2), Home::new());
    assert_eq!(home.resume(table.path(), &["--from", "main"]).text(), "");
    insert(&mut table, 3);
    assert_eq!(changes(&home.resume(table.path(), &["--from", "main"]).json()), ["INSERT 3"]);
}

#[test]
fn a_moving_from_is_pinned_on_an_empty_table() {
    let (mut table, home) = (TestTable::new(2, orders()), Home::new());
    assert_eq!(home.resume(table.path(), &["--from", "main"]).text(), "");
    insert(&mut table, 3);
    assert_eq!(changes(&home.resume(table.path(), &["--from", "main"]).json()), ["INSERT 3"]);
}

#[test]
fn what_could_deliver_nothing_is_refused() {
    let ((table, _), home) = (three_commits(2), Home::new());
    home.resume(table.path(), &["--exec", " "]).fails(2, "--exec has no command");
    home.resume(&table.metadata_path(), &["--follow"]).fails(1, "cannot be followed");
    assert_eq!(home.cursor(), None);
}

#[test]
fn a_filtered_name_that_passes_to_another_column_needs_a_reload() {
    let ((mut table, _), home) = (three_commits(2), Home::new());
    let flags = ["--columns=id", "--filter=country = 'SE'"];
    home.resume(table.path(), &flags).text();
    table.evolve(|fields| std::sync::Arc::make_mut(&mut fields[2]).name = "old".to_owned());
    table.add_column("country", PrimitiveType::String);
    home.resume(table.path(), &flags).fails(3, "`country`");
}

#[test]
fn a_version_1_cursor_is_still_read_and_written() {
    let stored = fs::read_to_string(fixtures().join("../cursors/version-1.json")).unwrap();
    let (table, home) = (fixture("appends"), Home::new());
    let options = [
        "--key=id",
        "--updates",
        "--columns=id,country",
        "--filter=country = 'SE' OR id > 0",
        "--events",
    ];
    home.resume(&table, &[&options[..], &["--to=main~1"]].concat()).text();
    let mut expected: serde_json::Value = stored.parse().unwrap();
    (expected["source"], expected["branch"]) = (table.as_str().into(), "main~1".into());
    let written: serde_json::Value = home.read("cursor.json").parse().unwrap();
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(written[field], *value, "{field}");
    }

    let home = Home::new();
    home.write("cursor.json", &stored);
    let resumed = home.resume(&table, &options).json();
    let last_step = home.run(&[&["read", &table, "--from=main~1"], &options[..]].concat()).json();
    assert!(!resumed.is_empty());
    assert_eq!(resumed, last_step);
}

#[test]
fn a_cursor_serves_one_table_one_set_of_options_and_one_process() {
    let ((table, [.., third]), home) = (three_commits(2), Home::new());
    let mut follower = home.follow(table.path(), &[]);
    follower.until(|| home.cursor() == Some(third));
    home.resume(table.path(), &[]).fails(1, "in use by another process");
    follower.stop().text();

    let before = home.read("cursor.json");
    home.resume(three_commits(2).0.path(), &[]).fails(1, "another table");
    for option in [
        "--key=id",
        "--columns=id",
        "--filter=id > 1",
        "--deletes=keys",
        "--dialect=spark",
        "--events",
    ] {
        home.resume(table.path(), &[option]).fails(1, "other options");
    }
    assert_eq!(home.read("cursor.json"), before);
}

#[test]
fn a_file_that_is_no_cursor_is_refused_and_kept() {
    let (table, _) = three_commits(2);
    let nested = "[".repeat(100_000);
    for (text, error) in [
        ("", "is not a cursor"),
        (r#"{"version": 1, "snapshot_id": 1"#, "is not a cursor"),
        (r#"{"version": 1}"#, "is not a cursor"),
        (r#"{"version": 3}"#, "version 3"),
        (&nested, "is not a cursor"),
    ] {
        let home = Home::new();
        home.write("cursor.json", text);
        home.resume(table.path(), &[]).fails(1, error);
        assert_eq!(home.read("cursor.json"), text);
    }
    Home::new().run(&["read", table.path(), "--cursor", "no/folder"]).fails(1, "no/folder");
}

#[test]
fn a_cursor_ahead_of_stale_metadata_is_retried_and_an_expired_one_is_not() {
    for version in [1, 2] {
        let ((mut table, _), home) = (three_commits(version), Home::new());
        let stale = table.metadata_path();
        insert(&mut table, 3);
        home.resume(table.path(), &[]).text();
        let before = home.read("cursor.json");
        let done = home.resume(&stale, &["--retries", "1"]);
        done.fails(1, "ahead of the table's metadata");
        assert!(done.stderr.contains("retrying"), "{}", done.stderr);

        table.commit(|c| c.delete(Mode::CopyOnWrite, "id = 3"));
        table.expire(1);
        home.resume(table.path(), &[]).fails(3, "remove cursor.json");
        assert_eq!(home.read("cursor.json"), before);
    }
}

#[test]
fn a_net_reload_goes_on_commit_by_commit() {
    let ((mut table, _), home) = (three_commits(2), Home::new());
    assert_eq!(changes(&home.resume(table.path(), &["--net"]).json()), ["INSERT 1"]);
    insert(&mut table, 3);
    table.commit(|c| c.delete(Mode::MergeOnRead, "id = 3"));
    assert_eq!(changes(&home.resume(table.path(), &[]).json()), ["INSERT 3", "DELETE 3"]);
}

#[test]
fn a_column_dropped_and_added_again_needs_a_reload_if_it_is_output() {
    let (mut table, _) = three_commits(2);
    let readers = [&[][..], &["--events"], &["--columns=id"]].map(|flags| (Home::new(), flags));
    for (home, flags) in &readers {
        home.resume(table.path(), flags).text();
    }
    table.drop_column("country");
    table.add_column("country", PrimitiveType::String);
    insert(&mut table, 3);
    let [all, events, ids] = readers.map(|(home, flags)| home.resume(table.path(), flags));
    all.fails(3, "`country`");
    events.fails(3, "`country`");
    assert_eq!(changes(&ids.json()), ["INSERT 3"]);
}

#[test]
fn a_fallback_is_in_the_cursor_and_on_stderr() {
    let ((mut table, [first, ..]), home) = (three_commits(2), Home::new());
    let mut feed = home.resume(table.path(), &[]).text().to_owned();
    table.rollback(first);
    let bridge = home.resume(table.path(), &[]);
    feed += bridge.text();
    assert_eq!(Replica::from_feed(&feed), Replica::of(&table));
    let cursor: Value = serde_json::from_str(&home.read("cursor.json")).unwrap();
    assert!(bridge.stderr.contains(cursor["fell_back"][0].as_str().unwrap()), "{}", bridge.stderr);
}

#[test]
fn a_closed_pipe_does_not_move_the_cursor() {
    let mut table = TestTable::new(2, orders());
    // More than a pipe holds, as another test's child can keep it open for a moment.
    table.append(&table.generate(0..50_000, &["i", "md5(CAST(i AS TEXT))"]));
    for format in ["jsonl", "csv", "table", "arrow", "parquet"] {
        let home = Home::new();
        let mut command =
            home.command(&["read", table.path(), "--cursor=cursor.json", "--format", format]);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        drop(child.stdout.take());
        Done::from(child.wait_with_output().unwrap()).fails(1, "stdout was closed");
        assert_eq!(home.cursor(), None);
    }
}

#[test]
fn parquet_moves_the_cursor_only_with_its_footer() {
    let ((table, [_, second, third]), home) = (three_commits(2), Home::new());
    let deletes = table.files().into_iter().find(|file| !file.is_data()).unwrap();
    fs::rename(deletes.path(), home.path("aside")).unwrap();
    let done = home.resume(table.path(), &["--format=parquet"]);
    done.fails(1, "is missing");
    // A window may be read ahead of its steps, so the failure can come at any boundary.
    let delivered = from_parquet(&done.stdout).map_or(vec![], |batches| changes_in(Some(batches)));
    assert_eq!(home.cursor() == Some(second), delivered.len() == 4);

    fs::rename(home.path("aside"), deletes.path()).unwrap();
    let rest = changes_in(from_parquet(home.resume(table.path(), &["--format=parquet"]).bytes()));
    assert_eq!([delivered, rest].concat(), THREE_COMMITS);
    assert_eq!(home.cursor(), Some(third));
}

#[test]
fn exec_runs_once_for_each_step_with_a_whole_document() {
    let ((mut table, [first, second, third]), home) = (three_commits(2), Home::new());
    let fourth = table.compact();
    let command =
        "echo $ICEBERG_CHANGES_BASE_SNAPSHOT_ID..$ICEBERG_CHANGES_SNAPSHOT_ID; cut -d, -f1";
    assert_eq!(
        home.resume(table.path(), &["--exec", command, "--format=csv"]).text(),
        format!(
            "..{first}\nid\n1\n2\n{first}..{second}\nid\n1\n1\n\
             {second}..{third}\nid\n2\n{third}..{fourth}\nid\n"
        )
    );
    let files = fs::read_dir(home.path("")).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(files.sorted().collect_vec(), ["cursor.json", "cursor.json.lock"]);
    assert_eq!(changes(&home.run(&["read", table.path(), "--exec=cat"]).json()), THREE_COMMITS);
}

#[test]
fn a_failed_command_gets_its_step_again() {
    let ((table, [first, second, _]), home) = (three_commits(2), Home::new());
    let command = format!("test $ICEBERG_CHANGES_SNAPSHOT_ID != {second} || exit 7");
    home.resume(table.path(), &["--exec", &command]).fails(1, "exit status: 7");
    assert_eq!(home.cursor(), Some(first));
    assert_eq!(changes(&home.resume(table.path(), &["--exec=cat"]).json()), THREE_COMMITS[2..]);
}

/// Applies one step to `feed.jsonl`, and kills the reader before it can move the cursor.
fn crash_after_applying(home: &Home, table: &TestTable, flags: &[&str]) {
    let exec = ["--exec", "cat >> feed.jsonl; kill -9 $ICEBERG_TEST_READER"];
    let args = [&["read", table.path(), "--cursor=cursor.json"], flags, &exec].concat();
    let mut shell = home.program("sh");
    shell.args(["-c", r#"ICEBERG_TEST_READER=$$ exec "$@""#, "sh"]);
    let done =
        Done::from(shell.arg(env!("CARGO_BIN_EXE_iceberg-changes")).args(args).output().unwrap());
    assert_eq!(done.code, None, "{}", done.stderr);
}

#[test]
fn a_step_applied_before_a_crash_is_undone_after_a_rollback() {
    let ((mut table, [.., third]), home) = (three_commits(2), Home::new());
    let apply = ["--exec", "cat >> feed.jsonl"];
    home.resume(table.path(), &apply).text();
    insert(&mut table, 3);
    crash_after_applying(&home, &table, &[]);
    table.rollback(third);
    table.evolve(|fields| std::sync::Arc::make_mut(&mut fields[1]).name = "who".to_owned());

    home.resume(table.path(), &[]).fails(4, "`name` was renamed to `who`");
    let rows = home.resume(table.path(), &["--accept-schema=any"]).json();
    assert_eq!(changes(&rows), ["INSERT 3", "DELETE 3"]);
    assert!(rows.iter().all(|row| row["who"] == "Ada"), "both are in the current schema");
    assert_eq!(home.cursor(), Some(third));
}

#[test]
fn a_net_step_applied_before_a_crash_is_not_netted_away() {
    let ((mut table, _), home) = (three_commits(2), Home::new());
    insert(&mut table, 3);
    crash_after_applying(&home, &table, &["--net"]);
    table.commit(|c| c.delete(Mode::CopyOnWrite, "id = 3"));
    home.resume(table.path(), &["--net", "--exec", "cat >> feed.jsonl"]).text();
    assert_eq!(Replica::from_feed(&home.read("feed.jsonl")), Replica::of(&table));
}

#[test]
fn a_net_step_applied_before_a_crash_is_not_replaced_by_its_first_commit() {
    let (mut table, home) = (TestTable::new(2, orders()), Home::new());
    insert(&mut table, 1);
    let first = table.head().unwrap();
    insert(&mut table, 2);
    crash_after_applying(&home, &table, &["--net"]);
    home.resume(table.path(), &["--exec", "false"]).fails(1, "the cursor has not moved");
    table.rollback(first);
    home.resume(table.path(), &["--exec", "cat >> feed.jsonl"]).text();
    assert_eq!(Replica::from_feed(&home.read("feed.jsonl")), Replica::of(&table));
}

#[test]
fn an_unfinished_step_that_expired_needs_a_reload() {
    let ((mut table, [.., third]), home) = (three_commits(2), Home::new());
    table.tag("kept");
    home.resume(table.path(), &[]).text();
    insert(&mut table, 3);
    crash_after_applying(&home, &table, &[]);
    table.rollback(third);
    insert(&mut table, 4);
    table.expire(1);
    home.resume(table.path(), &[]).fails(3, "begun and not finished");

    fs::remove_file(home.path("cursor.json")).unwrap();
    let reload = home.resume(table.path(), &["--net"]);
    assert_eq!(Replica::from_feed(reload.text()), Replica::of(&table));
}

#[test]
fn a_command_left_by_a_killed_reader_ends_before_the_next_starts() {
    let mut table = TestTable::new(2, orders());
    table.append(&table.batch(json!([[1, "Ada", "SE", 10]])));
    let home = Home::new();
    let slow = "exec >/dev/null 2>&1; touch started; \
                while test -e started && ! test -e release; do sleep 0.01; done; echo old >> order";
    let mut first = home.follow(table.path(), &["--exec", slow]);
    first.until(|| home.path("started").exists());
    first.kill();

    let args = ["read", table.path(), "--cursor=cursor.json", "--exec", "echo new >> order"];
    let second = Running::start(&mut home.command(&args));
    second.until_it_says("waiting for an earlier command");
    home.write("release", "");
    second.wait().text();
    assert_eq!(home.read("order"), "old\nnew\n");
}
