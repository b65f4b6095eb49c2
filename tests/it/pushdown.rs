//! Select lists, filters, limits and options cut what is read, by the scan's own metrics.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::datatypes::DataType;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::physical_plan::execute_stream;
use datafusion::prelude::{col, lit};
use futures::StreamExt;
use iceberg::spec::Transform;
use parquet::basic::Compression;

use crate::harness::{Outcome, config, metric, run, session, session_with};
use crate::support::{Mode, TestTable, orders};

/// Ids in order, and a name that is most of each row's bytes.
const ROW: [&str; 4] = [
    "i",
    "i || ' has a long name, so that reading it, or leaving it unread, shows in the bytes: ' || i",
    "CASE WHEN i % 2 = 0 THEN 'SE' ELSE 'NO' END",
    "i % 100",
];

/// One commit of 40,000 rows: 4 files, each of 4 row groups of 10 pages.
fn paged_table(version: u8) -> TestTable {
    let mut table = TestTable::new(version, orders());
    table.layout.file_rows = 10_000;
    table.layout.row_group_rows = 2_500;
    table.layout.page_rows = 250;
    table.layout.dictionaries = false;
    table.append(&table.generate(0..40_000, &ROW));
    table
}

/// `commits` appends of 100 rows.
fn long_table(commits: i64) -> TestTable {
    let mut table = TestTable::new(2, orders());
    let rows = table.generate(0..commits * 100, &ROW);
    table.publish_once(|table| {
        for start in (0..rows.num_rows()).step_by(100) {
            table.append(&rows.slice(start, 100));
        }
    });
    table
}

/// Runs `query` with nothing cached. `$t` stands for the table.
async fn cold(table: &TestTable, query: &str) -> Outcome {
    run(&session(), &query.replace("$t", &format!("'{}'", table.path()))).await
}

#[track_caller]
fn assert_reads_less(narrow: &Outcome, whole: &Outcome, times: usize) {
    let (narrow, whole) = (narrow.metric("bytes_read"), whole.metric("bytes_read"));
    assert!(narrow * times < whole, "read {narrow} bytes of {whole}: not {times} times fewer");
}

#[tokio::test]
async fn unselected_columns_are_not_read() {
    let table = paged_table(2);
    let whole = cold(&table, "SELECT * FROM changes($t, NULL)").await;
    let narrow = cold(&table, "SELECT id, _change_type FROM changes($t, NULL)").await;
    assert_eq!((whole.row_count(), narrow.row_count()), (40_000, 40_000));
    assert_reads_less(&narrow, &whole, 4);

    let count = cold(&table, "SELECT count(*) FROM changes($t, NULL)").await;
    assert_eq!(count.rows(), ["40000"]);
    assert_eq!(count.metric("row_groups_read"), 0);
}

#[tokio::test]
async fn filters_skip_files_row_groups_and_pages() {
    let mut table = paged_table(2);
    table.commit(|commit| commit.remove_files(|_| true));
    let whole = cold(&table, "SELECT * FROM changes($t, NULL, 'seq:1')").await;
    // Where rows are removed, each file's own footer is asked.
    let (added, removed) = ([1, 3, 1, 3], [4, 0, 1, 15]);
    for (query, expected) in [
        ("SELECT * FROM changes($t, NULL, 'seq:1') WHERE id BETWEEN 13000 AND 13099", added),
        ("SELECT * FROM changes($t, NULL, 'seq:1', filter => 'id BETWEEN 13000 AND 13099')", added),
        ("SELECT * FROM changes($t, 'seq:1') WHERE id BETWEEN 13000 AND 13099", removed),
        ("SELECT * FROM changes($t, 'seq:1', filter => 'id BETWEEN 13000 AND 13099')", removed),
    ] {
        let narrow = cold(&table, query).await;
        let work = ["files_read", "files_skipped", "row_groups_read", "row_groups_skipped"];
        assert_eq!(narrow.row_count(), 100, "{query}");
        assert_eq!(work.map(|name| narrow.metric(name)), expected, "{query}");
        assert_eq!(narrow.metric("page_rows_skipped"), 2_250, "{query}");
        assert_reads_less(&narrow, &whole, 20);
    }
}

#[tokio::test]
async fn a_filter_on_a_partition_skips_manifests() {
    for (column, transform, predicate) in [
        ("country", Transform::Identity, "country = 'NO'"),
        ("id", Transform::Bucket(64), "id = 1"),
    ] {
        let mut table = TestTable::new(2, orders());
        table.partition_by(&[(column, transform)]);
        for (id, country) in (0..).zip(["'SE'", "'NO'", "'DK'"]) {
            table.append(&table.generate(id..id + 1, &["i", "'n'", country]));
        }
        let found =
            cold(&table, &format!("SELECT id FROM changes($t, NULL) WHERE {predicate}")).await;
        assert_eq!(found.rows(), ["1"]);
        let manifests = ["manifests_read", "manifests_skipped"].map(|name| found.metric(name));
        assert_eq!(manifests, [1, 2], "{predicate}");
    }
}

#[tokio::test]
async fn pruning_keeps_the_pages_with_deletes_that_it_cannot_judge() {
    let mut table = TestTable::new(2, orders());
    table.layout.row_group_rows = 1_000;
    table.layout.page_rows = 100;
    table.append(&table.generate(0..4_000, &["i", "'n'", "CASE WHEN i <> 2345 THEN 'NO' END"]));
    table.commit(|commit| commit.remove_files(|_| true));
    let found =
        cold(&table, "SELECT _change_type, id FROM changes($t, NULL) WHERE country = 'SE'").await;
    assert_eq!(found.rows(), ["DELETE 2345"]);
    let work = ["row_groups_read", "page_rows_skipped", "deletes_unjudged"];
    assert_eq!(work.map(|name| found.metric(name)), [1, 900, 1]);
}

#[tokio::test]
async fn a_dataframe_filter_keeps_unjudged_deletes() {
    let mut table = TestTable::new(2, orders());
    table.append(&table.generate(0..2, &["i", "'n'", "CASE WHEN i = 0 THEN 'NO' END"]));
    table.commit(|commit| commit.remove_files(|_| true));
    let query = format!("SELECT _change_type, id, country FROM changes('{}', NULL)", table.path());
    let feed = session().sql(&query).await.unwrap().filter(col("country").eq(lit("SE"))).unwrap();
    assert_eq!(Outcome::of(feed).await.unwrap().rows(), ["DELETE 1 NULL"]);
}

#[tokio::test]
async fn filters_on_change_columns_skip_steps_and_sides() {
    let mut table = long_table(5);
    let first = table.files()[0].path().to_owned();
    let last = table.commit(|commit| commit.remove_files(|file| file.path() == first));
    for predicate in [
        "_change_ordinal = 2",
        "_change_type = 'DELETE'",
        &format!("_commit_snapshot_id = {last}"),
        "_commit_timestamp < '2024-01-01T00:00:02Z'",
    ] {
        let found =
            cold(&table, &format!("SELECT * FROM changes($t, NULL) WHERE {predicate}")).await;
        assert_eq!((found.row_count(), found.metric("files_read")), (100, 1), "{predicate}");
    }
}

#[tokio::test]
async fn a_limit_stops_reading() {
    let few = cold(&long_table(40), "SELECT * FROM changes($t, NULL) LIMIT 5").await;
    assert_eq!(few.row_count(), 5);
    assert!(few.metric("files_read") <= 10, "{} of 40 files", few.metric("files_read"));
}

#[tokio::test]
async fn watching_fewer_columns_or_rows_reads_less_of_a_rewrite() {
    let mut table = paged_table(2);
    table.commit(|c| c.update(Mode::CopyOnWrite, "id % 1000 = 7", &[("amount", "-1")]));
    let whole = cold(&table, "SELECT id FROM changes($t, 'seq:1')").await;
    assert_eq!(whole.row_count(), 80);
    assert!(whole.metric("rows_cancelled") >= 39_960);

    let columns = cold(&table, "SELECT * FROM changes($t, 'seq:1', columns => 'id, amount')").await;
    assert_eq!(columns.row_count(), 80);
    assert_reads_less(&columns, &whole, 4);

    for query in [
        "SELECT * FROM changes($t, 'seq:1') WHERE id < 1000",
        "SELECT * FROM changes($t, 'seq:1', key => 'id') WHERE id < 1000",
        "SELECT * FROM changes($t, 'seq:1', key => 'id', filter => 'id < 1000')",
    ] {
        let rows = cold(&table, query).await;
        assert_eq!(rows.row_count(), 2, "{query}");
        assert_reads_less(&rows, &whole, 10);
    }
}

#[tokio::test]
async fn position_deletes_read_only_the_pages_that_they_hit() {
    for version in [2, 3] {
        let mut table = paged_table(version);
        let whole = cold(&table, "SELECT * FROM changes($t, NULL)").await;
        table.commit(|commit| commit.delete(Mode::MergeOnRead, "id IN (123, 31234)"));
        let deleted = cold(&table, "SELECT * FROM changes($t, 'seq:1')").await;
        assert_eq!(deleted.row_count(), 2);
        assert_reads_less(&deleted, &whole, 15);
    }
}

#[tokio::test]
async fn equality_deletes_scan_old_keys_once_for_a_window() {
    let mut table = paged_table(2);
    let whole = cold(&table, "SELECT * FROM changes($t, NULL)").await;
    for _ in 0..20 {
        let rows = table.generate(0..2, &["i * 39999", &format!("'{}'", table.head().unwrap())]);
        table.commit(|commit| commit.upsert(&["id"], &rows));
    }
    let resolved = cold(&table, "SELECT * FROM changes($t, 'seq:1')").await;
    assert_eq!(resolved.row_count(), 80);
    assert_reads_less(&resolved, &whole, 4);
}

#[tokio::test]
async fn key_only_deletes_open_no_old_data_file() {
    let mut table = paged_table(2);
    table.files().iter().for_each(|file| fs::remove_file(file.path()).unwrap());
    let rows = table.generate(5..6, &ROW);
    table.commit(|commit| commit.upsert(&["id"], &rows));
    let keys = cold(&table, "SELECT _change_type, id FROM changes($t, 'seq:1', deletes => 'keys')");
    assert_eq!(keys.await.rows(), ["DELETE 5", "INSERT 5"]);
}

#[tokio::test]
async fn plans_and_trusted_compactions_open_no_data_file() {
    let mut table = long_table(3);
    table.commit(|commit| commit.delete(Mode::MergeOnRead, "id = 1"));
    table.compact();
    fs::remove_dir_all(format!("{}/data", table.path())).unwrap();
    assert_eq!(cold(&table, "SELECT * FROM change_plan($t, NULL)").await.row_count(), 5);
    let trusting = "SELECT * FROM changes($t, 'main~1', compactions => 'trust')";
    assert_eq!(cold(&table, trusting).await.row_count(), 0);
}

#[tokio::test]
async fn a_small_commit_reads_only_its_own_manifest() {
    let last = cold(&long_table(20), "SELECT * FROM changes($t, 'main~1')").await;
    assert_eq!((last.row_count(), last.metric("manifests_read")), (100, 1));
}

#[tokio::test]
async fn the_first_batch_of_a_long_window_leaves_later_commits_unread() {
    const COMMITS: usize = 300;
    let table = long_table(COMMITS as i64);
    let ctx = session_with(config().with_target_partitions(1), RuntimeEnvBuilder::new());
    let query = format!("SELECT * FROM changes('{}', NULL) ORDER BY _change_ordinal", table.path());
    let plan = ctx.sql(&query).await.unwrap().create_physical_plan().await.unwrap();
    let mut batches = execute_stream(plan.clone(), ctx.task_ctx()).unwrap();
    assert!(batches.next().await.unwrap().unwrap().num_rows() > 0);
    // Gives the reading ahead time to go as far as it will.
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    let read = metric(&plan, "files_read");
    assert!(read < COMMITS * 2 / 3, "{read} of {COMMITS} files were read");

    assert!(batches.count().await > 0);
    assert_eq!(metric(&plan, "files_read"), COMMITS);
}

#[tokio::test]
async fn a_long_list_prunes_as_a_short_one_does() {
    let list = (0..300).map(|id| (13_000 + 2 * id).to_string()).collect::<Vec<_>>().join(", ");
    let query = format!("SELECT * FROM changes($t, NULL) WHERE id IN ({list})");
    let found = cold(&paged_table(2), &query).await;
    assert_eq!([found.row_count(), found.metric("files_read")], [300, 1]);
    assert_eq!(found.metric("page_rows_skipped"), 1_750);
}

#[tokio::test]
async fn the_operator_counts_its_time() {
    let found = cold(&paged_table(2), "SELECT * FROM changes($t, NULL)").await;
    assert!(found.metric("elapsed_compute") >= found.metric("decode_time"));
    assert!(found.metric("decode_time") > 1_000);
}

#[tokio::test]
async fn bloom_filters_rule_out_row_groups_of_scattered_keys() {
    let mut table = TestTable::new(2, orders());
    table.layout.row_group_rows = 1_000;
    table.layout.bloom_filters = true;
    table.append(&table.generate(0..4_000, &["i * 7919 % 4000", ROW[1]]));
    let feed = format!("changes('{}', NULL)", table.path());
    let found = run(&session(), &format!("SELECT id, name FROM {feed} WHERE id = 2000")).await;
    assert_eq!((found.row_count(), found.metric("row_groups_skipped")), (1, 3));
    let others = run(&session(), &format!("SELECT id, name FROM {feed} WHERE id <> 2000")).await;
    assert_eq!(others.row_count(), 3_999);
}

#[tokio::test]
async fn a_filter_that_few_rows_pass_reads_only_their_pages_of_other_columns() {
    let mut table = TestTable::new(2, orders());
    (table.layout.page_rows, table.layout.dictionaries) = (250, false);
    let amount = "CASE WHEN i = 777 THEN NULL ELSE i % 100 END";
    table.append(&table.generate(0..40_000, &[ROW[0], ROW[1], ROW[2], amount]));
    table.commit(|commit| commit.delete(Mode::MergeOnRead, "id = 20000"));
    table.commit(|commit| commit.remove_files(|_| true));
    let read = async |window: &str, predicate: &str| {
        let feed = format!("changes('{}', {window})", table.path());
        run(&session(), &format!("SELECT * FROM {feed} WHERE {predicate}")).await
    };
    let (inserts, deletes) = ("NULL, 'seq:2', net => true", "'seq:2'");
    let all_bytes = read(inserts, "true").await.metric("bytes_read");
    let rare = read(inserts, "(id + amount) % 10000 = 0").await;
    assert_eq!((rare.row_count(), rare.metric("files_read")), (7, 2));
    assert!(rare.metric("bytes_read") < all_bytes / 4);
    assert_eq!(read(deletes, "(id + amount) % 10000 = 0").await.row_count(), 8);

    let common = read(inserts, "id % 2 = 0").await;
    assert_eq!(common.row_count(), 19_999);
    assert!(common.metric("bytes_read") < all_bytes * 5 / 4);
    assert_eq!(read(inserts, "id % 20000 = 1 OR id * 2 > 60000").await.row_count(), 10_001);
}

#[tokio::test]
async fn the_values_that_a_filter_passed_stay_with_their_rows() {
    let mut table = TestTable::new(2, orders());
    table.layout.dictionaries = false;
    table.append(&table.generate(0..40_000, &ROW));
    let ctx = session_with(config().with_batch_size(500), RuntimeEnvBuilder::new());
    let feed = format!("changes('{}', NULL)", table.path());
    let query = format!("SELECT * FROM {feed} WHERE amount IN (7, 58, 99) AND id + 0 > 100");
    let hidden = format!(
        "SELECT * FROM (SELECT * FROM {feed} LIMIT 50000) WHERE amount IN (7, 58, 99) AND id > 100"
    );
    let found = run(&ctx, &query).await;
    assert_eq!(found.row_count(), 1_197);
    assert_eq!(found.rows(), run(&ctx, &hidden).await.rows());
}

#[tokio::test]
async fn text_that_is_only_grouped_by_is_read_as_views() {
    let mut table = paged_table(2);
    table.commit(|commit| commit.update(Mode::CopyOnWrite, "id < 3", &[("country", "NULL")]));
    let ctx = session_with(config().with_target_partitions(2), RuntimeEnvBuilder::new());
    for (rest, is_viewed, expected) in [
        ("count(*) FROM $f", true, ["NO 20001", "NULL 3", "SE 20002"]),
        (
            "sum(amount * 0 + 1) + min(amount * 0 + 1) - 1 FROM $f",
            true,
            ["NO 20001", "NULL 3", "SE 20002"],
        ),
        ("count(country) FROM $f", false, ["NO 20001", "NULL 0", "SE 20002"]),
        ("count(*) FROM $f WHERE country IS NULL OR id < 2", false, ["NO 2", "NULL 3", "SE 2"]),
    ] {
        let rest = rest.replace("$f", &format!("changes('{}', NULL)", table.path()));
        let found = run(&ctx, &format!("SELECT country, {rest} GROUP BY 1")).await;
        assert_eq!(found.rows(), expected);
        assert_eq!(found.batches[0].column(0).data_type(), &DataType::Utf8);
        assert_eq!(found.explain().contains("CAST(country"), is_viewed, "{}", found.explain());
    }
}

#[tokio::test]
async fn a_filter_on_text_judges_the_values_of_its_dictionary() {
    let mut table = TestTable::new(2, orders());
    let country = "CASE i % 100 WHEN 0 THEN NULL WHEN 1 THEN 'junk' ELSE CAST(i % 50 AS text) END";
    table.append(&table.generate(0..20_000, &["i", "i || repeat('n', 60)", country, "1"]));
    table.commit(|commit| commit.delete(Mode::MergeOnRead, "country = 'junk'"));
    let (ctx, judged) = (session(), Arc::new(AtomicUsize::new(0)));
    let counter = judged.clone();
    let seen = move |arguments: &[ColumnarValue]| {
        counter.fetch_add(arguments[0].to_array(1)?.len(), Ordering::Relaxed);
        Ok(arguments[0].clone())
    };
    let text = DataType::Utf8;
    ctx.register_udf(create_udf(
        "seen",
        vec![text.clone()],
        text,
        Volatility::Immutable,
        Arc::new(seen),
    ));
    let path = table.path();
    for (test, rows, most_judged) in [
        ("seen(country) = '7'", 400, 1_000),
        ("seen(country) IS NULL", 200, 1_000),
        ("seen(country) <> '7'", 19_200, usize::MAX),
        // Only deleted rows have the value that cannot be cast.
        ("CAST(country AS int) = 7", 400, 0),
    ] {
        let option = format!(
            "changes('{path}', NULL, net => true, filter => '{}')",
            test.replace('\'', "''")
        );
        for feed in [option, format!("changes('{path}', NULL, net => true) WHERE {test}")] {
            judged.store(0, Ordering::Relaxed);
            let found = run(&ctx, &format!("SELECT * FROM {feed}")).await;
            assert_eq!(found.row_count(), rows, "{feed}");
            assert!(judged.load(Ordering::Relaxed) <= most_judged, "{feed}: {judged:?}");
        }
    }
}

#[tokio::test]
async fn a_file_that_two_partitions_share_gives_each_row_once() {
    let mut table = TestTable::new(2, orders());
    (table.layout.file_rows, table.layout.dictionaries) = (20_000, false);
    table.append(&table.generate(0..60_000, &["i", "repeat('x', 900)", "'SE'", "1"]));
    let query = "SELECT count(*), count(DISTINCT id) FROM changes($t, NULL)";
    let found = cold(&table, query).await;
    assert_eq!((found.rows(), found.metric("files_read")), (vec!["60000 60000".into()], 4));
}

#[tokio::test]
async fn rows_early_in_a_compressed_page_are_read_whole() {
    let mut table = TestTable::new(2, orders());
    table.layout.compression = Compression::ZSTD(Default::default());
    (table.layout.page_rows, table.layout.dictionaries) = (50_000, false);
    let name = "CASE WHEN i % 3 = 0 THEN NULL ELSE 'row ' || i END";
    let amount = "CASE WHEN i % 5 = 0 THEN NULL ELSE i END";
    table.append(&table.generate(0..150_000, &["i", name, "'SE'", amount]));
    // Among them are those whose values lie where one of zstd's blocks ends.
    for last in [0, 1, 16_383, 16_384, 16_385, 32_768, 49_999] {
        let ids = [last / 2, last, 60_000 + last, 149_999].map(|id| id.to_string()).join(", ");
        let select =
            |rows| format!("SELECT id, name, country, amount FROM {rows} WHERE id IN ({ids})");
        let all = select("(SELECT * FROM changes($t, NULL) LIMIT 150000)");
        let found = cold(&table, &select("changes($t, NULL)")).await;
        assert_eq!(found.rows(), cold(&table, &all).await.rows());
        assert!(found.row_count() >= 3);
    }
}
