//! `sql` and `log`: formats, flags and exit codes.

use std::process::Stdio;

use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use bytes::Bytes;
use iceberg::spec::PrimitiveType;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use serde_json::json;

use super::command::{Done, Home, Running};
use super::replica::{THREE_COMMITS, changes, three_commits, to_json};
use crate::harness::fixture;
use crate::support::{TestTable, primitive_schema};

pub fn from_arrow(bytes: &[u8]) -> Option<Vec<RecordBatch>> {
    StreamReader::try_new(bytes, None).ok()?.collect::<Result<_, _>>().ok()
}

pub fn from_parquet(bytes: &[u8]) -> Option<Vec<RecordBatch>> {
    let reader = ParquetRecordBatchReader::try_new(Bytes::copy_from_slice(bytes), 1024).ok()?;
    reader.collect::<Result<_, _>>().ok()
}

pub fn changes_in(batches: Option<Vec<RecordBatch>>) -> Vec<String> {
    changes(&batches.unwrap().iter().flat_map(to_json).collect::<Vec<_>>())
}

fn sql(query: &str, format: &str) -> Done {
    Home::new().run(&["sql", query, "--format", format])
}

#[test]
fn every_format_gives_the_same_rows() {
    let (table, _) = three_commits(2);
    let query = "SELECT _change_type, id FROM changes('t', NULL) \
                 ORDER BY _change_ordinal, _change_type, id";
    let named = format!("t={}", table.path());
    let run =
        |flags: &[&str]| Home::new().run(&[&["sql", query, "--table", &named], flags].concat());

    assert_eq!(changes(&run(&[]).json()), THREE_COMMITS);
    assert_eq!(changes_in(from_arrow(run(&["--format", "arrow"]).bytes())), THREE_COMMITS);
    assert_eq!(changes_in(from_parquet(run(&["--format", "parquet"]).bytes())), THREE_COMMITS);
    assert_eq!(
        run(&["--format", "csv"]).text(),
        "_change_type,id\nINSERT,1\nINSERT,2\nDELETE,1\nINSERT,1\nDELETE,2\n"
    );
    assert!(run(&["--format", "TABLE"]).text().contains("| DELETE       | 2  |\n+--"));
}

#[test]
fn an_empty_result_keeps_its_schema() {
    let query = "SELECT 1 AS a WHERE false";
    let arrow = sql(query, "arrow");
    assert_eq!(StreamReader::try_new(arrow.bytes(), None).unwrap().schema().field(0).name(), "a");
    assert_eq!(from_parquet(sql(query, "parquet").bytes()), Some(vec![]));
    assert_eq!(sql(query, "csv").text(), "a\n");
    assert_eq!(sql(query, "table").text(), "+---+\n| a |\n+---+\n+---+\n");
    assert_eq!(sql(query, "jsonl").text(), "");
}

#[test]
fn a_failed_query_leaves_nothing_that_reads_as_a_result() {
    let query = "SELECT 1 / (50000 - value) FROM generate_series(1, 60000)";
    let (arrow, parquet) = (sql(query, "arrow"), sql(query, "parquet"));
    arrow.fails(1, "Divide by zero");
    parquet.fails(1, "Divide by zero");
    assert_eq!(from_arrow(&arrow.stdout), None);
    assert_eq!(from_parquet(&parquet.stdout), None);
    assert_eq!(sql("SELECT 1 / (1 - value) FROM generate_series(1, 2)", "csv").stdout, b"");
}

#[test]
fn json_keeps_every_value_whole() {
    let query = "SELECT 9223372036854775807 AS id, \
        CAST('1234567890123456789012345678.0123456780' AS DECIMAL(38, 10)) AS exact, \
        X'00ff' AS bytes, CAST('NaN' AS DOUBLE) AS nan, CAST('-inf' AS FLOAT) AS low, \
        CAST('0.1' AS FLOAT) AS tenth, CAST('-0.0' AS DOUBLE) AS zero, \
        [named_struct('a', CAST(NULL AS INT))] AS nested, MAP {1: 'x'} AS by_number, \
        MAP {'k': CAST(NULL AS INT)} AS by_name, arrow_cast(2147483647, 'Date32') AS far";
    assert_eq!(
        sql(query, "jsonl").text(),
        concat!(
            r#"{"id":9223372036854775807,"exact":"1234567890123456789012345678.0123456780","#,
            r#""bytes":"00ff","nan":"NaN","low":"-Infinity","tenth":0.1,"zero":-0.0,"#,
            r#""nested":[{"a":null}],"by_number":{"keys":[1],"values":["x"]},"#,
            r#""by_name":{"k":null},"far":2147483647}"#,
            "\n"
        )
    );
}

#[test]
fn a_uuid_reads_as_one() {
    let mut table = TestTable::new(2, primitive_schema([("id", PrimitiveType::Uuid)]));
    table.append(&table.batch(json!([["000102030405060708090a0b0c0d0e0f"]])));
    let rows = Home::new().run(&["read", table.path()]).json();
    assert_eq!(rows[0]["id"], "00010203-0405-0607-0809-0a0b0c0d0e0f");
}

#[test]
fn every_iceberg_type_can_be_written_in_every_format() {
    for format in ["table", "jsonl", "csv", "arrow", "parquet", "diff"] {
        let done =
            Home::new().run(&["read", &fixture("all_types"), "--events", "--format", format]);
        let output = String::from_utf8_lossy(done.bytes());
        assert!(output.contains("åäö 日本 🙂"), "{format}: {output}");
    }
}

#[test]
fn csv_tells_null_from_empty_and_holds_nested_values() {
    let query = "SELECT NULL AS a, '' AS b, 'x,\"y\"' AS c, ['p', NULL] AS d, '\"q\"' AS e";
    let expected = r#","","x,""y""","[""p"",null]","""q""""#;
    assert_eq!(sql(query, "csv").text(), format!("a,b,c,d,e\n{expected}\n"));
}

#[test]
fn control_characters_cannot_steer_a_terminal() {
    let query = "SELECT chr(27) || '[2J' || chr(155) || chr(8238) AS \"a\u{7}\"";
    let table = sql(query, "table");
    assert!(table.text().contains(r"| \u{1b}[2J\u{9b}\u{202e} |"), "{}", table.text());
    assert!(table.text().contains(r"a\u{7}"));
    assert!(sql(query, "csv").text().contains('\u{1b}'), "a pipe gets the data as it is");
    sql("SELECT * FROM \"\u{1b}[2J\"", "csv").fails(1, r"\u{1b}");
}

/// util-linux's `script` provides the terminal.
#[cfg(target_os = "linux")]
#[test]
fn a_terminal_gets_a_table_escaped_text_and_no_binary() {
    let on_terminal = |flags: &str| {
        let home = Home::new().with_variable("BINARY", env!("CARGO_BIN_EXE_iceberg-changes"));
        let line = format!("\"$BINARY\" sql 'SELECT chr(155) AS a' {flags} 2>/dev/null");
        Done::from(home.program("script").args(["-qec", &line, "/dev/null"]).output().unwrap())
    };
    assert!(on_terminal("").text().contains(r"| \u{9b} |"));
    assert_eq!(on_terminal("--format jsonl").text().trim(), r#"{"a":"\u009b"}"#);
    assert!(on_terminal("--format csv").text().contains(r"\u{9b}"));
    assert_eq!(on_terminal("--format arrow").code, Some(2));
}

#[test]
fn exit_codes_tell_errors_flags_and_reloads_apart() {
    let (table, _) = three_commits(2);
    let (home, named) = (Home::new(), format!("orders={}", table.path()));
    let run = |query| home.run(&["sql", query, "--table", &named]);
    run("SELECT * FROM changes('orders', 42)").fails(3, "needs full reload");
    run("SELECT * FROM changes('ordrs', NULL)").fails(1, "did you mean `orders`");
    run("SELECT * FROM changes('orders', NULL, 'mian')").fails(1, "did you mean `main`");
    run("SELECT amont FROM changes('orders', NULL)").fails(1, "amount");
    run("SELEC 1").fails(1, "SELEC");
    home.run(&["sql", "SELECT 1", "--format", "diff"]).fails(2, "read --events");
    home.run(&["sql", "SELECT 1", "--table", "orders"]).fails(2, "NAME=PATH_OR_URL");
    home.run(&["sql", "SELECT 1", "--table", "t=a", "--table", "t=b"]).fails(2, "twice");
    home.run(&["sql", "SELECT 1", "--memory-limit", "lots"]).fails(2, "512M");
    home.run(&["read", table.path(), "--deletes", "key"]).fails(2, "did you mean `keys`");
    home.run(&["read", table.path(), "--key", "idd"]).fails(1, "did you mean `id`");
    home.run(&["log", "nowhere"]).fails(1, "no Iceberg table");
}

#[test]
fn only_the_tables_that_a_query_names_are_opened() {
    let good = format!("good={}", fixture("appends"));
    let query = "-- A comment comes first.\nSELECT count(*) AS n FROM snapshots('good')";
    let done = Home::new().run(&["sql", query, "--table", &good, "--table", "broken=nowhere"]);
    assert_eq!(done.json(), [json!({ "n": 3 })]);
}

#[test]
fn the_memory_limit_reaches_the_pool() {
    let query = "SELECT cardinality(array_agg(value)) AS n FROM generate_series(1, 500000)";
    let run = |limit| Home::new().run(&["sql", query, "--memory-limit", limit]);
    run("64kb").fails(1, "Resources exhausted");
    assert_eq!(run("0.5GiB").json(), [json!({ "n": 500000 })]);
}

#[test]
fn a_closed_pipe_ends_a_query_quietly() {
    let home = Home::new();
    let mut command = home.command(&["sql", "SELECT * FROM generate_series(1, 1000000000000)"]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    let done = Done::from(child.wait_with_output().unwrap());
    assert_eq!((done.code, done.stderr.as_str()), (Some(1), ""));
}

#[test]
fn a_signal_ends_a_query_and_leaves_no_spill_file() {
    let query = "SELECT repeat(md5(value::text), 8) AS body FROM range(100000000) ORDER BY body";
    for signal in ["INT", "TERM"] {
        let (home, spill) = (Home::new(), tempfile::tempdir().unwrap());
        let mut command = home.command(&["sql", query, "--format=arrow", "--memory-limit=64M"]);
        command.env("TMPDIR", spill.path());
        let folders =
            || std::fs::read_dir(spill.path()).unwrap().map(|entry| entry.unwrap().path());
        let mut query = Running::start(&mut command);
        query.until(|| {
            folders().any(|folder| folder.read_dir().is_ok_and(|files| files.count() > 0))
        });
        query.signal(signal);
        let done = query.wait();
        assert_eq!((done.code, folders().count()), (Some(1), 0), "{}", done.stderr);
        assert_eq!(from_arrow(&done.stdout), None);
    }
}

#[test]
fn a_delete_that_a_filter_cannot_judge_comes_with_a_hint() {
    let (table, _) = three_commits(2);
    let run = |filter: &str| {
        let query = format!("SELECT * FROM changes('{}', 'main~1') WHERE {filter}", table.path());
        Home::new().run(&["sql", &query])
    };
    let kept = run("country = 'SE'");
    assert_eq!(changes(&kept.json()), ["DELETE 2"]);
    assert!(
        kept.stderr.contains("kept 1 delete ") && kept.stderr.contains("IS TRUE"),
        "{}",
        kept.stderr
    );
    for judged in ["(country = 'SE') IS TRUE", "id = 2"] {
        assert_eq!(run(judged).stderr, "");
    }
}

#[test]
fn diff_marks_the_changed_fields() {
    let (table, [first, second, third]) = three_commits(2);
    let from = first.to_string();
    let args = ["read", table.path(), "--from", &from, "--events", "--key=id", "--format=diff"];
    assert_eq!(
        Home::new().run(&args).text(),
        format!(
            "@@ snapshot {second} at 2024-01-01T00:00:02Z\n\
             -  id=1  name=\"Ada\"  country=\"SE\"  *amount=10\n\
             +  id=1  name=\"Ada\"  country=\"SE\"  *amount=11\n\
             @@ snapshot {third} at 2024-01-01T00:00:03Z\n\
             -  id=2  name=\"Bo\"  country=null  amount=20\n"
        )
    );
    let painted = Home::new().with_variable("CLICOLOR_FORCE", "1").run(&args);
    assert!(painted.text().contains("\x1b[31m-") && painted.text().contains("\x1b[32m+"));
}

#[test]
fn log_lists_snapshots_with_refs_and_row_counts() {
    let rows = Home::new().run(&["log", &fixture("branches")]).json();
    let (newest, oldest) = (&rows[0], rows.last().unwrap());
    assert_eq!(rows.len(), 6);
    assert_eq!(newest["refs"], json!(["main"]));
    assert_eq!(oldest["snapshot_id"], 8460000421127395185_i64);
    assert_eq!(oldest["refs"], json!(["v1"]));
    assert_eq!((&oldest["added_rows"], &oldest["total_rows"]), (&json!(6), &json!(6)));
}
