//! Commits, holes in a table's history, the version that a query sees, and SQL at its limits.

use std::fs;
use std::sync::{Arc, Mutex};

use datafusion::prelude::{DataFrame, SessionContext};
use datafusion_iceberg_changes::{
    Bound, ChangesOptions, ChangesTableProvider, Error, TableSource, register_table, sql,
};
use iceberg::spec::PrimitiveType;
use itertools::Itertools;
use serde_json::json;

use crate::harness::{Outcome, config, feed_error, register_on_scan, rows, session};
use crate::support::{Mode, TestTable, orders, primitive_schema};

fn append(table: &mut TestTable, id: i64) -> i64 {
    table.append(&table.generate(id..id + 1, &["i"]))
}

/// Commit N appends the id N, N seconds into 2024.
fn appends(version: u8, count: i64) -> TestTable {
    let mut table = TestTable::new(version, orders());
    for id in 1..=count {
        append(&mut table, id);
    }
    table
}

/// Deletes every row and then appends `ids`, in one commit.
fn overwrite(table: &mut TestTable, ids: std::ops::Range<i64>) {
    table.transaction(|table| {
        table.commit(|commit| commit.remove_files(|_| true));
        table.append(&table.generate(ids, &["i"]));
    });
}

fn changes(table: &TestTable, arguments: &str) -> String {
    format!(
        "SELECT _change_ordinal, _change_type, id FROM changes('{}', {arguments})",
        table.path()
    )
}

async fn changed(table: &TestTable, arguments: &str) -> Vec<String> {
    rows(&session(), &changes(table, arguments)).await
}

async fn refusal(table: &TestTable, arguments: &str) -> Error {
    feed_error(&session(), &changes(table, arguments)).await
}

#[tokio::test]
async fn the_metadata_log_is_followed_back_until_a_file_is_gone() {
    let mut table = appends(2, 2);
    table.metadata_log_length = 1;
    overwrite(&mut table, 2..4);
    let overwritten = table.metadata_path();
    append(&mut table, 4);
    append(&mut table, 5);
    let commits = ["0 DELETE 1", "0 INSERT 3", "1 INSERT 4", "2 INSERT 5"];
    assert_eq!(changed(&table, "'seq:2'").await, commits);
    assert_eq!(changed(&table, "'main~3'").await, commits);

    fs::remove_file(overwritten).unwrap();
    assert_eq!(
        changed(&table, "'seq:2', 'seq:4'").await,
        ["0 DELETE 1", "0 DELETE 2", "1 INSERT 2", "1 INSERT 3"]
    );
}

#[tokio::test]
async fn versions_and_not_times_say_where_commits_end() {
    for (skew, commits) in [-100, -700, 700, -2300, 61_500].into_iter().cartesian_product([2, 40]) {
        let mut table = TestTable::new(2, orders());
        (table.catalog_skew_ms, table.metadata_log_length) = (skew, 5);
        (1..=commits).for_each(|id| _ = append(&mut table, id));
        overwrite(&mut table, 2..commits + 1);
        table.tag("overwritten");
        table.commit(|commit| commit.delete(Mode::CopyOnWrite, "id = 2"));
        assert_eq!(changed(&table, "'main~1'").await, ["0 DELETE 2"], "{skew}");
        assert_eq!(changed(&table, "'main~2'").await, ["0 DELETE 1", "1 DELETE 2"], "{skew}");
        let all = changed(&table, "NULL").await;
        assert_eq!(all.len() as i64, commits + 2, "{skew}");
        assert!(all.contains(&format!("{} DELETE 2", commits + 1)), "{skew}");

        table.remove_orphans();
        assert_eq!(changed(&table, "'main~1'").await, ["0 DELETE 2"], "{skew}");
    }
}

#[tokio::test]
async fn a_lone_snapshot_is_the_first_only_if_that_is_shown() {
    for (version, skew) in [1, 2].into_iter().cartesian_product([0, -700, 1500]) {
        let mut table = TestTable::new(version, orders());
        table.catalog_skew_ms = skew;
        let first = append(&mut table, 1);
        for bound in ["'main~1'", "'2000-01-01'"] {
            assert_eq!(changed(&table, bound).await, ["0 INSERT 1"]);
        }
        table.commit(|commit| commit.remove_files(|_| true));
        for hide in [TestTable::publish_as_nessie as fn(&mut TestTable), |_| ()] {
            table.expire_leaving_holes(&[first]);
            hide(&mut table);
            for bound in ["'main~1'", "'2024-01-01 00:00:01.5'"] {
                assert!(matches!(refusal(&table, bound).await, Error::NeedsFullReload(_)));
            }
        }
    }
}

#[tokio::test]
async fn a_relative_time_names_one_snapshot_however_long_a_query_takes() {
    let (ctx, mut table) = (session(), appends(2, 2));
    let ahead = chrono::Utc::now().timestamp_millis() + 300;
    table.publish_edited(|metadata| {
        metadata["snapshots"][1]["timestamp-ms"] = json!(ahead - 60_000);
        metadata["snapshot-log"][1]["timestamp-ms"] = json!(ahead - 60_000);
    });
    register_on_scan(&ctx, || std::thread::sleep(std::time::Duration::from_millis(400)));
    let feed = format!("changes('{}', '60 seconds ago')", table.path());
    let counts = rows(&ctx, &counts(&[&feed, &feed.replace("')", "', net => true)")])).await;
    assert_eq!(counts[0], counts[1]);
}

#[tokio::test]
async fn an_expired_from_may_be_followed_by_a_transaction() {
    let mut table = appends(2, 1);
    let from = table.head().unwrap();
    table.transaction(|table| {
        append(table, 2);
        table.commit(|commit| commit.delete(Mode::CopyOnWrite, "id = 1"));
    });
    table.expire(2);
    assert_eq!(changed(&table, &from.to_string()).await, ["0 DELETE 1", "0 INSERT 2"]);
}

#[tokio::test]
async fn no_bound_lands_inside_a_transaction() {
    let mut table = appends(2, 2);
    overwrite(&mut table, 2..4);
    let (between, commit) = ("'2024-01-01 00:00:03.5'", ["0 DELETE 1", "0 INSERT 3"]);
    assert_eq!(changed(&table, between).await, commit);
    assert_eq!(changed(&table, &format!("NULL, {between}")).await, ["0 INSERT 1", "1 INSERT 2"]);
    table.expire(1);
    assert!(matches!(refusal(&table, "'main~1'").await, Error::NeedsFullReload(_)));
    append(&mut table, 4);
    table.expire(1);
    assert_eq!(changed(&table, "'main~1'").await, ["0 INSERT 4"]);
}

#[tokio::test]
async fn a_label_alone_does_not_stand_in_for_an_expired_from() {
    for (operation, options) in [("append", ""), ("replace", ", compactions => 'trust'")] {
        let mut table = appends(2, 1);
        let from = table.head().unwrap();
        table.commit_as(Some(operation), |commit| commit.remove_files(|_| true));
        table.expire(1);
        table.publish_edited(|metadata| {
            metadata["snapshots"][0]["summary"]["deleted-data-files"] = json!("1");
        });
        let error = refusal(&table, &format!("{from}{options}")).await;
        assert!(matches!(error, Error::NeedsFullReload(_)), "{operation}: {error}");
    }
}

#[tokio::test]
async fn a_sequence_number_off_main_is_a_mistake_and_no_reason_to_reload() {
    let mut table = appends(2, 2);
    table.rollback(table.snapshot_ids()[0]);
    assert!(matches!(refusal(&table, "'seq:2'").await, Error::InvalidRequest(_)));
}

#[tokio::test]
async fn a_bound_in_a_hole_is_refused() {
    for version in [1, 2] {
        let mut table = appends(version, 5);
        let ids = table.snapshot_ids();
        table.expire_leaving_holes(&ids[1..3]);
        let numbered = (version > 1).then_some("'seq:3'");
        for bound in ["'main~2'", "'2024-01-01 00:00:03.5'"].into_iter().chain(numbered) {
            let error = refusal(&table, bound).await;
            assert!(matches!(error, Error::NeedsFullReload(_)), "{bound}: {error}");
            let error = refusal(&table, &format!("NULL, {bound}")).await;
            assert!(matches!(error, Error::InvalidRequest(_)), "{bound}: {error}");
        }
        // The metadata log shows that the first commit was still current.
        assert_eq!(changed(&table, "NULL, '2024-01-01 00:00:01.5'").await, ["0 INSERT 1"]);
        assert_eq!(changed(&table, "'2024-01-01 00:00:04.5'").await, ["0 INSERT 5"]);
    }
}

#[tokio::test]
async fn a_rollback_to_an_expired_snapshot_leaves_a_hole() {
    let mut table = appends(2, 3);
    let second = table.snapshot_ids()[1];
    table.rollback(second);
    append(&mut table, 4);
    table.expire_leaving_holes(&[second]);
    for bound in ["'main~1'", "'2024-01-01 00:00:04.5'"] {
        assert!(matches!(refusal(&table, bound).await, Error::NeedsFullReload(_)), "{bound}");
    }
}

#[tokio::test]
async fn a_parent_of_minus_one_is_none() {
    let mut table = appends(2, 1);
    table.publish_edited(|metadata| metadata["snapshots"][0]["parent-snapshot-id"] = json!(-1));
    assert_eq!(changed(&table, "'main~1'").await, ["0 INSERT 1"]);
    assert_eq!(changed(&table, "'2000-01-01'").await, ["0 INSERT 1"]);
}

#[tokio::test]
async fn a_schema_past_the_depth_limit_fails_only_its_own_windows() {
    let mut table = appends(2, 1);
    let first = table.head().unwrap();
    table.publish_edited(|metadata| {
        let nested = (0..50).fold(json!("int"), |inner, depth| {
            let field = json!({ "id": 100 + depth, "name": "a", "required": false, "type": inner });
            json!({ "type": "struct", "schema-id": 1, "fields": [field] })
        });
        metadata["schemas"].as_array_mut().unwrap().push(nested);
        metadata["current-schema-id"] = json!(1);
    });
    let error = refusal(&table, "NULL").await;
    assert!(
        matches!(error, Error::Unsupported(_)) && error.to_string().contains("limit"),
        "{error}"
    );
    assert_eq!(changed(&table, &format!("NULL, {first}")).await, ["0 INSERT 1"]);
}

async fn run_once(frame: &DataFrame) -> Outcome {
    Outcome::of(frame.clone()).await.unwrap()
}

/// Gives `ctx` a table `on_scan`, whose scans append a row to `table`.
fn append_on_scan(ctx: &SessionContext, table: TestTable) {
    let table = Mutex::new(table);
    register_on_scan(ctx, move || {
        append(&mut table.lock().unwrap(), 0);
    });
}

/// The row count of each relation, with a scan of `on_scan` between each two.
fn counts(relations: &[&str]) -> String {
    let mut counts = relations.iter().map(|from| format!("SELECT count(*) FROM {from}"));
    counts.join(" UNION ALL SELECT * FROM on_scan UNION ALL ")
}

#[tokio::test]
async fn one_query_sees_one_version_under_any_name() {
    let (ctx, table) = (session(), appends(2, 1));
    let by_path = format!("changes('file://{}/', NULL)", table.path());
    register_table(&ctx, "t", TableSource::path(table.path())).await.unwrap();
    append_on_scan(&ctx, table);
    ctx.sql("CREATE VIEW v AS SELECT * FROM change_events(t, NULL)").await.unwrap();
    let query =
        counts(&["changes(t, NULL)", "t", &by_path, "v", "snapshots(t)", "change_plan(t, NULL)"]);

    let frame = ctx.sql(&query).await.unwrap();
    assert_eq!(run_once(&frame).await.rows(), ["1"; 6]);
    assert_eq!(run_once(&frame).await.rows(), ["6"; 6]);
    ctx.sql(&format!("PREPARE counts AS {query}")).await.unwrap();
    assert_eq!(rows(&ctx, "EXECUTE counts").await, ["11"; 6]);
    assert_eq!(rows(&ctx, "EXECUTE counts").await, ["16"; 6]);
}

#[tokio::test]
async fn providers_alone_see_one_version_in_each_query() {
    let (ctx, table) = (SessionContext::new_with_config(config()), appends(2, 1));
    let (state, source) = (ctx.state(), TableSource::path(table.path()));
    register_table(&ctx, "t", source.clone()).await.unwrap();
    let options = ChangesOptions::new();
    let feed = ChangesTableProvider::try_new(&state, source, Bound::Open, Bound::Open, options);
    ctx.register_table("feed", Arc::new(feed.await.unwrap().with_pushed_filters_only())).unwrap();
    append_on_scan(&ctx, table);

    let frame = ctx.sql(&counts(&["feed", "t", "feed"])).await.unwrap();
    let first = run_once(&frame).await;
    assert_eq!(run_once(&frame).await.rows(), ["3"; 3]);
    assert_eq!(first.rows(), ["1"; 3]);
}

#[tokio::test]
async fn the_first_run_reads_the_version_that_planning_loaded() {
    let (ctx, mut table) = (session(), appends(2, 1));
    let query = changes(&table, "NULL");
    sql(&ctx, &format!("CREATE VIEW v AS {query}")).await.unwrap();
    let frame = sql(&ctx, &query).await.unwrap();
    append(&mut table, 2);
    assert_eq!(run_once(&frame).await.row_count(), 1);
    assert_eq!(run_once(&frame).await.row_count(), 2);
    assert_eq!(rows(&ctx, "SELECT count(*) FROM v").await, ["2"]);
}

/// A predicate's ids through `sql`, `ctx.sql` and `filter`.
async fn ids_each_way(table: &TestTable, predicate: &str) -> Vec<Result<Vec<String>, String>> {
    let (ctx, call) = (session(), format!("SELECT id FROM changes('{}', NULL", table.path()));
    let with_where = format!("{call}) WHERE {predicate}");
    let with_filter = format!("{call}, filter => '{}')", predicate.replace('\'', "''"));
    let mut results = Vec::new();
    for frame in
        [sql(&ctx, &with_where).await, ctx.sql(&with_where).await, ctx.sql(&with_filter).await]
    {
        let outcome = async { Outcome::of(frame?).await }.await;
        results.push(outcome.map(|outcome| outcome.rows()).map_err(|error| error.to_string()));
    }
    results
}

async fn assert_ids(table: &TestTable, predicate: &str, expected: &[&str]) {
    for ids in ids_each_way(table, predicate).await {
        assert_eq!(ids.unwrap_or_else(|error| panic!("{predicate:.80}: {error}")), expected);
    }
}

#[tokio::test]
async fn long_chains_work_or_name_a_limit() {
    let table = appends(2, 3);
    let mut terms = (2..1500).map(|id| format!("(id = {id} AND name IS NULL)"));
    assert_ids(&table, &terms.join(" OR "), &["2", "3"]).await;
    assert_ids(&table, &format!("id{} = 2", " + 0".repeat(100)), &["2"]).await;
    assert_ids(&table, &(2..495).map(|id| format!("id <> {id}")).join(" AND "), &["1"]).await;
    for result in ids_each_way(&table, &format!("id{} = 2", " + 0".repeat(3000))).await {
        assert!(result.unwrap_err().contains("limit of 500 levels"));
    }

    let ctx = session();
    let indexed = (1..600).map(|at| format!("a[{at}] IS NULL")).join(" OR ");
    assert!(sql(&ctx, &format!("SELECT 1 FROM (SELECT [1] a) WHERE {indexed}")).await.is_ok());
    for query in [
        format!("SELECT 1{}", "+1".repeat(200_000)),
        format!("SELECT 1{}", " UNION ALL SELECT 1".repeat(5_000)),
        format!("{}SELECT 1", "EXPLAIN ".repeat(2_000)),
        format!("SELECT a{} FROM t", "['x']".repeat(20_000)),
        format!("SELECT CAST(NULL AS {}int{})", "ARRAY<".repeat(20_000), ">".repeat(20_000)),
        format!("SELECT NULL::int{}", "[]".repeat(20_000)),
        format!("SELECT * FROM t{}", " PIVOT (sum(a) FOR b IN (1))".repeat(2_000)),
        format!("WITH t AS (SELECT 1){} SELECT 1", ", t AS (SELECT * FROM t)".repeat(3_000)),
        format!("SELECT '{}'", "a".repeat(5 << 20)),
    ] {
        assert!(feed_error(&ctx, &query).await.to_string().contains("the limit of"));
    }
}

#[tokio::test]
async fn timestamps_compare_up_to_the_year_9999() {
    for kind in [PrimitiveType::Timestamp, PrimitiveType::Timestamptz] {
        let schema = primitive_schema([("id", PrimitiveType::Long), ("ts", kind)]);
        let mut table = TestTable::new(2, schema);
        table.append(&table.batch(json!([[1, "2024-01-01T00:00:00"], [2, "9999-12-31T23:59:59"]])));
        for predicate in [
            "ts = '9999-12-31 23:59:59'",
            "ts = TIMESTAMP '9999-12-31 23:59:59'",
            "ts >= DATE '9999-12-31'",
            "ts BETWEEN '2025-01-01' AND '9999-12-31 23:59:59.999999'",
            "ts IN ('1000-01-01', '9999-12-31 23:59:59')",
            "ts > '2024-01-01' OR id = 7",
        ] {
            assert_ids(&table, predicate, &["2"]).await;
        }
        let ctx = session();
        register_table(&ctx, "t", TableSource::path(table.path())).await.unwrap();
        for query in [
            "SELECT id FROM changes(t, NULL) WHERE ts > now()",
            "SELECT id FROM t WHERE ts > now()",
            "SELECT max(CASE WHEN ts = '9999-12-31 23:59:59' THEN id END) FROM t",
        ] {
            assert_eq!(rows(&ctx, query).await, ["2"], "{query}");
        }
    }
}
