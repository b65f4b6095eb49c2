//! `log`, `show` and `diff`.

use itertools::Itertools;
use serde_json::json;

use super::command::Home;
use crate::harness::fixture;
use crate::support::{Mode, TestTable, orders};

/// A load, then a transaction that deletes three rows and adds two of them again, changed.
fn with_a_transaction() -> (TestTable, [i64; 3]) {
    let mut table = TestTable::new(2, orders());
    table.append(&table.batch(json!([
        [1, "Ada", "SE", 10],
        [2, "Bo", "NO", 20],
        [3, "Cy", "SE", 30]
    ])));
    table.transaction(|table| {
        table.commit(|commit| commit.delete(Mode::CopyOnWrite, "id > 0"));
        table.append(&table.batch(json!([
            [1, "Ada", "SE", 0],
            [2, "Bo", "DK", 0],
            [4, "Di", null, 40]
        ])));
    });
    let ids = table.snapshot_ids().try_into().unwrap();
    (table, ids)
}

#[test]
fn log_names_the_commit_before_each_snapshot() {
    let ((table, [load, inside, head]), home) = (with_a_transaction(), Home::new());
    let ids = |flags: &[&str]| {
        let rows = home.run(&[&["log", table.path()], flags].concat()).json();
        rows.iter().map(|row| json!([row["snapshot_id"], row["previous_commit_id"]])).collect_vec()
    };
    assert_eq!(ids(&[]), [json!([head, load]), json!([inside, load]), json!([load, null])]);
    assert_eq!(ids(&["--steps=commits"]), [json!([head, load]), json!([load, null])]);

    let replaced = home.run(&["log", &fixture("replaced_table")]).json();
    for (commit, before) in replaced.iter().tuple_windows() {
        assert_eq!(commit["previous_commit_id"], before["snapshot_id"]);
    }
}

/// `script`, of util-linux, runs the command on a pseudo-terminal.
#[cfg(target_os = "linux")]
#[test]
fn log_on_a_terminal_shows_commits_in_its_width() {
    use super::command::Done;

    let (table, [load, inside, head]) = with_a_transaction();
    let screen = |table: &str, width: usize, flags: &str| {
        let home = Home::new().with_variable("COMMAND", env!("CARGO_BIN_EXE_iceberg-changes"));
        let line = format!("stty rows 24 cols {width}; exec \"$COMMAND\" log \"$TABLE\" {flags}");
        let mut script = home.program("script");
        let done = script.env("TABLE", table).args(["-qec", &line, "/dev/null"]).output().unwrap();
        let lines = Done::from(done).text().lines().map(str::to_owned).collect_vec();
        assert!(lines.iter().all(|line| line.chars().count() <= width), "{lines:#?}");
        lines
    };
    let ids = |lines: Vec<String>| -> Vec<i64> {
        lines[1..]
            .iter()
            .map(|line| line.split_whitespace().next().unwrap().parse().unwrap())
            .collect()
    };
    assert_eq!(ids(screen(table.path(), 80, "")), [head, load]);
    assert_eq!(ids(screen(table.path(), 30, "--steps snapshots")), [head, inside, load]);
    assert!(screen(&fixture("branches"), 80, "").concat().contains("audit"));
    assert!(screen(&fixture("branches"), 130, "")[1].ends_with('…'));
}

#[test]
fn a_from_inside_a_transaction_says_so() {
    let ((table, [_, inside, head]), home) = (with_a_transaction(), Home::new());
    let read = |flags: &[&str]| home.run(&[&["read", table.path()], flags].concat());
    let (from, warning) = (format!("--from={inside}"), "lies inside a transaction");
    assert!(read(&[&from, "--cursor=cursor.json"]).stderr.contains(warning));
    assert!(home.read("cursor.json").contains(&format!("'{inside}~1' is the commit before")));
    assert!(read(&[&from, "--net"]).stderr.contains(warning));
    assert_eq!(read(&[&from, "--steps=snapshots"]).stderr, "");
    for id in [inside, head] {
        let whole = read(&[&format!("--from={id}~1")]);
        assert_eq!((whole.json().len(), whole.stderr.as_str()), (6, ""));
    }
}

#[test]
fn show_gives_one_whole_commit() {
    let ((table, [load, inside, head]), home) = (with_a_transaction(), Home::new());
    let show = |flags: &[&str]| home.run(&[&["show", table.path()], flags].concat());
    let done = show(&["--key=id", "-n3"]);
    let lines = done.text().lines().filter(|line| !line.contains('Z')).collect_vec();
    let heading = [
        format!("commit {head} (main)"),
        format!("Follows:   {load}"),
        format!("Snapshots: {inside}, {head}"),
        "Operation: delete, append".to_owned(),
    ];
    assert_eq!(lines[..4], heading);
    let rest = [
        "",
        "1 inserted (+), 2 updated (~), 1 deleted (-)",
        "  amount  | 2 ~~",
        "  country | 1 ~",
        "",
        r#"-  id=3  name="Cy"  country="SE"  amount=30"#,
        r#"-  id=1  name="Ada"  country="SE"  *amount=10"#,
        r#"+  id=1  name="Ada"  country="SE"  *amount=0"#,
        r#"+  id=4  name="Di"  country=null  amount=40"#,
        "… and 1 more; --limit shows more",
    ];
    assert_eq!(lines[lines.len() - rest.len()..], rest);

    let by_part = show(&[&inside.to_string(), "--key=id", "-n3"]);
    assert_eq!(by_part.text(), done.text());
    assert!(by_part.stderr.contains("its whole commit is shown"));
    assert!(
        show(&[&inside.to_string(), "--steps=snapshots"])
            .text()
            .contains("0 inserted (+), 0 updated (~), 3 deleted")
    );
    assert!(show(&["main~1"]).text().contains("3 inserted (+), 0 updated (~), 0 deleted"));
    assert!(show(&[]).stderr.contains("pass --key"));
    show(&["main~2"]).fails(1, "no commit at 'main~2'");
    show(&["mian"]).fails(1, "did you mean `main`");
}

#[test]
fn diff_has_the_formats_and_gits_exit_codes() {
    let ((a, _), (b, _), home) = (with_a_transaction(), with_a_transaction(), Home::new());
    let diff = |flags: &[&str]| home.run(&[&["diff", a.path(), b.path()], flags].concat());
    assert_eq!(diff(&["--exit-code"]).text(), "");
    let differs = diff(&["--exit-code", "--from=main~1", "--stat", "--key=id"]);
    let stat = "1 inserted (+), 2 updated (~), 1 deleted (-)\n  amount  | 2 ~~\n  country | 1 ~\n";
    assert_eq!(
        (differs.code, &differs.stdout[..], &*differs.stderr),
        (Some(1), stat.as_bytes(), "")
    );
    diff(&["--exit-code", "--to=nothing"]).fails(128, "`to` ('nothing')");
    diff(&["--from=nothing"]).fails(1, "`from` ('nothing')");

    let rows = diff(&["--to=main~1", "--columns=id"]).json();
    let rows = rows.iter().map(|row| json!([row["_change_type"], row["id"]])).collect_vec();
    assert_eq!(rows, [json!(["DELETE", 4]), json!(["INSERT", 3])]);
    let one_update = ["--from=main~1", "--key=id", "--filter=id = 1"];
    let with = |flag| diff(&[&one_update[..], &[flag]].concat());
    assert_eq!(with("--events").json()[0]["after"]["amount"], 0);
    assert_eq!(with("--format=debezium").json()[0]["op"], "u");
    assert!(with("--format=diff").text().ends_with("*amount=0\n"));
    assert!(with("--format=parquet").bytes().ends_with(b"PAR1"));

    let (query, table) =
        ("SELECT id, upper(name) AS name FROM t", format!("--table=t={}", a.path()));
    let of_view =
        home.run(&["diff", "t", query, &table, "--columns=id,name", "--key=id", "--stat"]);
    assert!(of_view.text().ends_with("name | 3 ~~~\n"), "{}", of_view.text());
}
