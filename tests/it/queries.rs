//! What the engine makes of a feed: live queries, joins, Spark's times, and the recipes.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    Bound, ChangesOptions, ChangesTableProvider, Error, TableSource, register_table, sql,
};
use futures::TryStreamExt;
use iceberg::spec::{NestedField, PrimitiveType};
use itertools::Itertools;
use serde_json::json;

use crate::harness::{feed_error, fixture, metric, rows, run, session};
use crate::support::{Mode, TestTable, lines, orders, primitive_schema};

pub const FOLLOW: &str = "follow => true, poll_interval => '5 ms'";

pub async fn with_table(table: &TestTable) -> SessionContext {
    let ctx = session();
    register_table(&ctx, "t", TableSource::path(table.path())).await.unwrap();
    ctx
}

pub fn add(table: &mut TestTable, id: i64, country: Option<&str>) -> i64 {
    table.append(&table.batch(json!([[id, "name", country, 1]])))
}

pub async fn start(ctx: &SessionContext, query: &str) -> SendableRecordBatchStream {
    ctx.sql(query).await.unwrap().execute_stream().await.unwrap()
}

/// The next `count` rows, or those up to the end.
pub async fn next(stream: &mut SendableRecordBatchStream, count: usize) -> Result<Vec<String>> {
    let mut rows = Vec::new();
    while rows.len() < count {
        let batch = tokio::time::timeout(Duration::from_secs(120), stream.try_next()).await;
        let Some(batch) = batch.expect("rows were held back")? else { break };
        rows.extend(lines(&[batch]));
    }
    Ok(rows)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_commit_passes_filters_projections_and_joins_as_it_lands() {
    let feed = format!("changes(t, NULL, {FOLLOW})");
    for query in [
        format!(
            "SELECT id + 0, _change_type FROM {feed} WHERE country = 'SE' ORDER BY _change_ordinal"
        ),
        format!("SELECT id + 0, _change_type FROM {feed} WHERE country = 'SE' AND random() < 2"),
        format!("SELECT id, _change_type FROM {feed} JOIN (VALUES (1), (3)) k(id) USING (id)"),
    ] {
        let mut table = TestTable::new(2, orders());
        add(&mut table, 1, Some("SE"));
        let mut stream = start(&with_table(&table).await, &query).await;
        assert_eq!(next(&mut stream, 1).await.unwrap(), ["1 INSERT"], "{query}");
        add(&mut table, 2, Some("NO"));
        add(&mut table, 3, Some("SE"));
        assert_eq!(next(&mut stream, 1).await.unwrap(), ["3 INSERT"], "{query}");
        table.commit(|commit| commit.delete(Mode::CopyOnWrite, "id = 1"));
        assert_eq!(next(&mut stream, 1).await.unwrap(), ["1 DELETE"], "{query}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_followed_provider_ends_at_its_limit_and_stops_when_dropped() {
    let mut table = TestTable::new(2, orders());
    add(&mut table, 1, None);
    let (ctx, source) = (session(), TableSource::path(table.path()));
    let feed = ChangesTableProvider::try_new(
        &ctx.state(),
        source,
        Bound::Open,
        Bound::Open,
        ChangesOptions::new(),
    )
    .await;
    let feed = Arc::new(feed.unwrap().with_follow(Duration::from_millis(5)));
    ctx.register_table("live", feed.clone()).unwrap();
    let mut stream = start(&ctx, "SELECT id FROM live LIMIT 2").await;
    assert_eq!(next(&mut stream, 1).await.unwrap(), ["1"]);
    add(&mut table, 2, None);
    add(&mut table, 3, None);
    assert_eq!(next(&mut stream, 9).await.unwrap(), ["2"]);

    let mut stream = start(&ctx, "SELECT id FROM live").await;
    assert_eq!(next(&mut stream, 3).await.unwrap(), ["1", "2", "3"]);
    let runtime = Arc::downgrade(&ctx.runtime_env());
    drop((stream, ctx));
    let is_stopped = async {
        while runtime.strong_count() > 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), is_stopped).await.unwrap();

    let refusal = SessionContext::new().read_table(feed).unwrap().collect().await.unwrap_err();
    assert!(refusal.to_string().contains("`register`"), "{refusal}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_live_query_keeps_its_columns_or_stops() {
    for (name, kind) in [("total", PrimitiveType::Int), ("amount", PrimitiveType::Long)] {
        let mut table = TestTable::new(2, orders());
        add(&mut table, 1, None);
        let query = format!("SELECT id FROM changes(t, NULL, {FOLLOW})");
        let mut stream = start(&with_table(&table).await, &query).await;
        assert_eq!(next(&mut stream, 1).await.unwrap(), ["1"]);
        table.add_column("note", PrimitiveType::String);
        table.commit(|commit| commit.update(Mode::CopyOnWrite, "id = 1", &[("note", "'new'")]));
        table.append(&table.generate(2..3, &["i"]));
        assert_eq!(next(&mut stream, 1).await.unwrap(), ["2"]);
        table.evolve(|fields| fields[3] = Arc::new(NestedField::optional(4, name, kind.into())));
        table.append(&table.generate(3..4, &["i"]));
        let error = next(&mut stream, 1).await.unwrap_err();
        assert!(matches!(Error::find(&error), Some(Error::SchemaChanged { .. })), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_live_query_stops_when_its_place_has_expired() {
    let mut table = TestTable::new(2, orders());
    add(&mut table, 1, None);
    let query = format!("SELECT id FROM changes(t, NULL, {FOLLOW})");
    let mut stream = start(&with_table(&table).await, &query).await;
    assert_eq!(next(&mut stream, 1).await.unwrap(), ["1"]);
    table.publish_once(|table| {
        table.commit(|commit| commit.delete(Mode::CopyOnWrite, "id = 1"));
        add(table, 2, None);
        table.expire(1);
    });
    let error = next(&mut stream, 1).await.unwrap_err();
    assert!(matches!(Error::find(&error), Some(Error::NeedsFullReload(_))), "{error}");
}

/// Ten files of a hundred ids each, and then a commit that adds the ids 150 and 850 again.
fn ten_files() -> TestTable {
    let mut table = TestTable::new(2, orders());
    for file in 0..10 {
        table.append(&table.generate(file * 100..(file + 1) * 100, &["i"]));
    }
    table.append(&table.generate(0..2, &["150 + 700 * i"]));
    table
}

fn join_in(plan: &Arc<dyn ExecutionPlan>) -> Option<&Arc<dyn ExecutionPlan>> {
    (plan.name() == "HashJoinExec")
        .then_some(plan)
        .or_else(|| plan.children().into_iter().find_map(join_in))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_small_feed_is_built_and_its_keys_choose_the_tables_files() {
    let table = ten_files();
    let ctx = with_table(&table).await;
    for threshold in [1000, 0] {
        run(
            &ctx,
            &format!(
                "SET datafusion.optimizer.hash_join_single_partition_threshold_rows = {threshold}"
            ),
        )
        .await;
        run(
            &ctx,
            &format!("SET datafusion.optimizer.hash_join_single_partition_threshold = {threshold}"),
        )
        .await;
        let outcome =
            run(&ctx, "SELECT t.id FROM t JOIN changes(t, 'main~1') c ON t.id = c.id").await;
        assert_eq!(outcome.rows(), ["150", "150", "850", "850"]);
        let sides = join_in(&outcome.plan).unwrap().children();
        let files = sides.into_iter().map(|side| metric(side, "files_read")).collect_vec();
        assert_eq!(files, [1, 3], "{}", outcome.explain());
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_top_k_skips_the_rows_of_later_steps() {
    let table = ten_files();
    let ctx = with_table(&table).await;
    run(&ctx, "SET datafusion.execution.target_partitions = 1").await;
    let outcome = run(&ctx, "SELECT id FROM changes(t, NULL) ORDER BY id LIMIT 2").await;
    assert_eq!(outcome.rows(), ["0", "1"]);
    assert_eq!(outcome.metric("output_rows"), 100, "{}", outcome.explain());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_dynamic_filter_takes_rows_that_the_query_needs() {
    let table = ten_files();
    let ctx = with_table(&table).await;
    let query = "SELECT v FROM (VALUES (5000), (NULL)) k(v) WHERE v NOT IN (SELECT id FROM t)";
    assert_eq!(rows(&ctx, query).await, ["5000"]);
    assert_eq!(rows(&ctx, "SELECT min(id), max(id + 1) FROM changes(t, NULL)").await, ["0 1000"]);

    run(&ctx, "SET datafusion.optimizer.join_reordering = false").await;
    let two_ids = "SELECT a.id, b.id FROM (VALUES (7)) k(v)
        JOIN (t a JOIN t b ON a.id = b.id + 500) ON k.v = b.id";
    assert_eq!(rows(&ctx, two_ids).await, ["507 7"]);
    let limited = "SELECT id FROM (VALUES (999)) k(id)
        JOIN (SELECT id FROM changes(t, NULL) WHERE random() < 2 ORDER BY _change_ordinal LIMIT 5) USING (id)";
    assert_eq!(rows(&ctx, limited).await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_filter_on_a_historys_key_reaches_the_files() {
    let table = ten_files();
    let query = "SELECT _is_current FROM history(t, 'seq:5', key => 'id') WHERE id = 42";
    let outcome = run(&with_table(&table).await, query).await;
    assert_eq!((outcome.rows(), outcome.metric("files_read")), (vec!["true".to_owned()], 1));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn after_a_fast_forward_sparks_changes_go_by_commit_time() {
    let mut table = TestTable::new(2, orders());
    for id in 1..=3 {
        add(&mut table, id, None);
    }
    // The second and third commits were made on a branch, and `main` reached them a minute later.
    table.publish_edited(|metadata| {
        let log = metadata["snapshot-log"].as_array_mut().unwrap();
        log.remove(1);
        log[1]["timestamp-ms"] = json!(log[1]["timestamp-ms"].as_i64().unwrap() + 60_000);
    });
    let (ctx, time) = (with_table(&table).await, "'2024-01-01 00:00:02.5'");
    assert_eq!(rows(&ctx, &format!("SELECT id FROM t CHANGES FROM TIMESTAMP {time}")).await, ["3"]);
    let until = format!("SELECT id FROM t CHANGES FROM VERSION 1 TO TIMESTAMP {time}");
    assert_eq!(rows(&ctx, &until).await, ["1", "2"]);
    assert_eq!(rows(&ctx, &format!("SELECT id FROM changes(t, {time})")).await, ["2", "3"]);
    assert_eq!(rows(&ctx, &format!("SELECT id FROM t TIMESTAMP AS OF {time}")).await, ["1"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_ref_wins_over_a_relative_time() {
    let mut table = TestTable::new(2, orders());
    add(&mut table, 1, None);
    table.tag("yesterday");
    add(&mut table, 2, None);
    let ctx = with_table(&table).await;
    assert_eq!(rows(&ctx, "SELECT id FROM changes(t, 'yesterday')").await, ["2"]);
    assert_eq!(rows(&ctx, "SELECT id FROM table_at(t, '2 hours ago')").await, ["1", "2"]);
    let plain = ctx.sql("SELECT id FROM table_at(t, 'yesterday')").await.unwrap().collect().await;
    assert_eq!(lines(&plain.unwrap()), ["1"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_column_in_another_case_is_to_be_quoted() {
    let table = TestTable::new(2, primitive_schema([("OrderId", PrimitiveType::Long)]));
    let ctx = with_table(&table).await;
    for query in [
        "SELECT OrderId FROM changes(t, NULL)",
        "SELECT 1 FROM t WHERE t.OrderId > 0",
        "SELECT 1 FROM changes(t, NULL, filter => 'OrderId > 0')",
    ] {
        let error = feed_error(&ctx, query).await.to_string();
        assert!(error.contains("quote it as \"OrderId\""), "{error}");
    }
}

/// Each `sql` block of the page gives the rows of the `text` block after it.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_recipes_give_the_rows_that_they_show() {
    let page =
        std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/recipes.md"))
            .unwrap();
    let ctx = session();
    for (name, case) in [("orders", "copy_on_write"), ("drafts", "branches")] {
        register_table(&ctx, name, TableSource::path(fixture(case))).await.unwrap();
    }
    // `tests/python` runs the incident, which needs PyIceberg.
    let (page, _) = page.split_once("## An incident").unwrap();
    let blocks = page.split("```").skip(1).step_by(2).filter(|block| !block.starts_with("sh\n"));
    let mut recipes = 0;
    for (query, shown) in blocks.tuples() {
        let query = query.strip_prefix("sql\n").unwrap();
        let batches = sql(&ctx, query).await.expect(query).collect().await.expect(query);
        let words = |line: &str| line.split_whitespace().join(" ");
        assert_eq!(lines(&batches), shown.lines().skip(2).map(words).collect_vec(), "{query}");
        recipes += 1;
    }
    assert_eq!(recipes, 6);
}
