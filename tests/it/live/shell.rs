//! Scripts, the shell, `--stat` and spreadsheets.

use std::io::Read;

use flate2::read::DeflateDecoder;
use itertools::Itertools;
use serde_json::json;

use super::catalogs::sqlite_catalog;
use super::command::{Done, Home, Running};
use super::replica::three_commits;
use crate::harness::fixture;

const SCRIPT: &str = "CREATE VIEW v AS SELECT * FROM changes(t, NULL); -- a view;
    SELECT count(*) AS n FROM v; SELECT ';' AS n FROM t LIMIT 1;";

#[test]
fn statements_share_a_session_wherever_they_come_from() {
    let (home, table) = (Home::new(), format!("--table=t={}", fixture("appends")));
    home.write("script.sql", SCRIPT);
    let stdin = std::fs::File::open(home.path("script.sql")).unwrap();
    for done in [
        home.run(&["sql", SCRIPT, &table]),
        home.run(&["sql", "--file", "script.sql", &table]),
        Done::from(home.command(&["sql", &table]).stdin(stdin).output().unwrap()),
    ] {
        assert_eq!(done.json(), [json!({ "n": 8 }), json!({ "n": ";" })]);
    }
    let done = home.run(&["sql", "SELECT 1 AS n; SELECT nothing; SELECT 3"]);
    done.fails(1, "nothing");
    assert_eq!(done.stdout, b"{\"n\":1}\n");
    home.run(&["sql", "SELECT 1; SELECT 2", "--format=arrow"]).fails(1, "holds one result");
    home.run(&["sql", "--file=missing.sql"]).fails(1, "cannot read missing.sql");
    home.run(&["sql"]).fails(1, "no SQL statement");
}

#[test]
fn a_catalogs_tables_are_shown_and_described() {
    let ((table, _), home) = (three_commits(2), Home::new());
    sqlite_catalog(&home, &table);
    let catalogs =
        "catalog:\n  prod:\n    uri: sqlite:///catalog.db\n  gone:\n    uri: sqlite:///no.db\n";
    home.write(".pyiceberg.yaml", catalogs);
    let run = |query: &str| home.run(&["sql", query, "--catalog=prod", "--format=csv"]);
    let header = "table_catalog,table_schema,table_name\n";
    assert_eq!(
        run("SHOW TABLES").text(),
        format!("{header}prod,shop,orders\nprod,shop.eu,orders\n")
    );
    assert_eq!(run("SHOW TABLES IN prod.shop.eu").text(), format!("{header}prod,shop.eu,orders\n"));
    assert!(run("DESCRIBE shop.orders").text().contains("amount,Int32"));
    let view = run("CREATE VIEW v AS SELECT * FROM shop.orders; SHOW TABLES IN public");
    assert_eq!(view.text(), format!("{header}datafusion,public,v\n"));
    run("SHOW TABLES IN shp").fails(1, "no catalog or namespace `shp`");
}

#[test]
fn a_live_query_prints_each_commit_as_it_lands() {
    let ((mut table, _), home) = (three_commits(2), Home::new());
    let query = format!(
        "SELECT id FROM changes('{}', 'seq:3', follow => true, poll_interval => '5 ms')",
        table.path()
    );
    let mut shell = home.program("sh");
    shell.args([
        "-c",
        "exec \"$0\" sql \"$1\" > out",
        env!("CARGO_BIN_EXE_iceberg-changes"),
        &query,
    ]);
    let mut running = Running::start(&mut shell);
    for id in [77, 78] {
        table.append(&table.generate(id..id + 1, &["i"]));
        running.until(|| home.read("out").ends_with(&format!("{{\"id\":{id}}}\n")));
    }
    running.stop().fails(1, "stopped by a signal");
}

/// `script`, of util-linux, runs the command on a pseudo-terminal.
#[cfg(target_os = "linux")]
#[test]
fn the_shell_edits_completes_remembers_and_cancels() {
    use std::io::Write;

    let home =
        Home::new().with_variable("TERM", "xterm").with_variable("TABLE", &fixture("appends"));
    let home = home.with_variable("COMMAND", env!("CARGO_BIN_EXE_iceberg-changes"));
    let session = |dialogue: &[(&str, &str)]| {
        home.write("screen", "");
        let (keyboard, mut keys) = std::io::pipe().unwrap();
        let mut script = home.program("script");
        script.args(["-qefc", "exec \"$COMMAND\" sql --table \"people=$TABLE\"", "screen"]);
        let (mut running, mut seen) = (Running::start(script.stdin(keyboard)), 0);
        for (typed, expected) in [("", "iceberg> ")].iter().chain(dialogue) {
            keys.write_all(typed.as_bytes()).unwrap();
            for words in expected.split('…') {
                running.until(|| home.read("screen")[seen..].contains(words));
                seen += home.read("screen")[seen..].find(words).unwrap() + words.len();
            }
        }
        keys.write_all(b"\x04").unwrap();
        assert_eq!(running.wait().code, Some(0), "{}", home.read("screen"));
    };
    session(&[
        ("CREATE VIEW v AS\rSELECT * FROM change_ev\t", "change_events("),
        ("peo\t", "people"),
        (", NULL);\r", "0 rows in…iceberg> "),
        ("SELECT nothing;\r", "error: …iceberg> "),
        ("SELECT name FROM changes(people, 'main~1', follow => true);\r", "| Hal"),
        ("\x03", "cancelled…iceberg> "),
        ("dropped\x03", "iceberg> "),
        ("count(*) * 111 FROM v;\x01SELECT \r", "| 888…1 row in…iceberg> "),
        ("SELECT 6 * 7;\r", "| 42…iceberg> "),
    ]);
    session(&[("\x1b[A", "SELECT 6 * 7;"), ("\r", "| 42…iceberg> ")]);
}

#[test]
fn stat_counts_each_commit() {
    let (home, table) = (Home::new(), fixture("copy_on_write"));
    let done = home.run(&["read", &table, "--from=seq:2", "--to=seq:5", "--key=id", "--stat"]);
    let counts = done.text().lines().map(|line| line.rsplit("| ").next().unwrap()).collect_vec();
    let expected = [
        "0 inserted, 1 updated, 0 deleted  ~",
        "0 inserted, 0 updated, 2 deleted  --",
        "1 inserted, 1 updated, 1 deleted  +~-",
        "3 commits: 1 inserted (+), 2 updated (~), 3 deleted (-)",
    ];
    assert_eq!(counts, expected);
    home.run(&["read", &table, "--stat", "--cursor=cursor.json"]).fails(2, "cannot be used with");
}

#[test]
fn log_shows_who_wrote() {
    let newest = &Home::new().run(&["log", &fixture("branches")]).json()[0];
    assert!(newest["engine"].as_str().unwrap().starts_with("spark 3."), "{newest}");
    let keys = newest["properties"].as_object().unwrap().keys().sorted().collect_vec();
    assert_eq!(keys, ["app-id", "spark.app.id"]);
}

/// The XML of a workbook's sheet. In a ZIP file, an entry's data follows its name and extra field.
fn sheet(book: &[u8]) -> String {
    let name = b"xl/worksheets/sheet1.xml";
    let at = book.windows(name.len()).position(|window| window == name).unwrap();
    let extra = usize::from(u16::from_le_bytes([book[at - 2], book[at - 1]]));
    let mut xml = String::new();
    DeflateDecoder::new(&book[at + name.len() + extra..]).read_to_string(&mut xml).unwrap();
    xml
}

#[test]
fn a_spreadsheet_keeps_text_and_digits() {
    let home = Home::new();
    let query =
        "SELECT '=1+1' AS a, 1234567890123456789 AS b, 42 AS c, DATE '1970-01-02' AS d, '007' AS e";
    let xml = sheet(home.run(&["sql", query, "--format=xlsx"]).bytes());
    for cell in
        ["<t>=1+1</t>", "<t>1234567890123456789</t>", "<v>42</v>", "<v>25570</v>", "<t>007</t>"]
    {
        assert!(xml.contains(cell), "no {cell} in {xml}");
    }
    assert!(!xml.contains("<f>"), "{xml}");
    assert!(
        sheet(home.run(&["read", &fixture("all_types"), "--format=xlsx"]).bytes())
            .contains("<t>INSERT</t>")
    );

    let done = home.run(&["sql", "SELECT repeat('x', 40000) AS long", "--format=xlsx"]);
    done.fails(1, "32767 characters in a cell of `long`");
    assert!(done.stdout.is_empty());
}
