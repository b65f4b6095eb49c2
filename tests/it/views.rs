//! What a view reads, and how it fares under other schemas, tight memory and a follower.

use std::sync::Arc;
use std::time::Duration;

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::prelude::{SessionContext, col};
use datafusion_iceberg_changes::{
    Bound, ChangeFeed, ChangesOptions, ChangesTableProvider, Error, FeedEvent, TableSource,
    register_table, sql,
};
use futures::{StreamExt, TryStreamExt};
use iceberg::spec::PrimitiveType::{Long, Timestamp};
use itertools::Itertools;
use serde_json::json;

use crate::harness::{
    Outcome, assert_pool_empties, config, feed_error, rows, run, session, session_with,
};
use crate::support::{Mode, TestTable, lines, orders, primitive_schema};

async fn with_view(
    ctx: SessionContext,
    tables: &[(&str, &TestTable)],
    query: &str,
) -> SessionContext {
    for (name, table) in tables {
        register_table(&ctx, name, TableSource::path(table.path())).await.unwrap();
    }
    run(&ctx, &format!("CREATE VIEW v AS {query}")).await;
    ctx
}

/// Twenty files of 100 rows, in the order of `id`. The amount is the id's last digit.
fn clustered() -> TestTable {
    let mut table = TestTable::new(3, orders());
    table.layout.file_rows = 100;
    table.append(&table.generate(0..2000, &["i", "'n' || i", "'SE'", "i % 10"]));
    table.tag("old");
    table
}

fn files_read(outcome: &Outcome) -> usize {
    let mut plan = &outcome.plan;
    while plan.name() != "ViewChangesExec" {
        plan = plan.children()[0];
    }
    plan.metrics().unwrap().sum_by_name("files_read").unwrap().as_usize()
}

#[tokio::test]
async fn the_keys_of_a_change_reach_the_files() {
    let (a, b, mut c) = (clustered(), clustered(), clustered());
    c.append(&c.batch(json!([[5, "new", "NO", 1], [1995, "new", "NO", 1]])));
    let queries = [
        "SELECT a.name, c.name AS n FROM a JOIN b USING (id) JOIN c ON c.id = b.id",
        "SELECT a.name, c.country FROM a LEFT JOIN c USING (id)",
        "SELECT id, median(amount) FROM c GROUP BY id",
        "SELECT id, rank() OVER (PARTITION BY id ORDER BY amount) FROM c",
        // The keys of `a` come from the rows of `b`.
        "SELECT a.name FROM a JOIN b ON a.id = b.amount JOIN c ON c.id = b.id",
    ];
    for query in queries {
        let ctx = with_view(session(), &[("a", &a), ("b", &b), ("c", &c)], query).await;
        let outcome = run(&ctx, "SELECT * FROM changes('v', 'old')").await;
        assert!(outcome.row_count() >= 2, "{query}");
        // Of each table's twenty files, at most two hold the keys.
        assert!((3..=8).contains(&files_read(&outcome)), "{query}: {}", files_read(&outcome));
    }
}

#[tokio::test]
async fn a_total_for_each_day_reads_no_earlier_day() {
    let mut table = TestTable::new(2, primitive_schema([("at", Timestamp), ("n", Long)]));
    table.layout.file_rows = 24;
    let hours = ["to_timestamp_micros(i * 3600000000)", "1"];
    table.append(&table.generate(0..230, &hours));
    table.append(&table.generate(230..232, &hours));
    let query = "SELECT date_trunc('day', at) AS day, sum(n) AS n FROM t GROUP BY 1";
    let ctx = with_view(session(), &[("t", &table)], query).await;
    let outcome = run(&ctx, "SELECT _change_type, n FROM changes('v', 'main~1')").await;
    assert_eq!(
        (outcome.rows(), files_read(&outcome)),
        (vec!["DELETE 14".into(), "INSERT 16".into()], 3)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_window_in_which_most_rows_change_is_computed_again_and_spills() {
    let mut table = TestTable::new(2, orders());
    table.append(&table.generate(0..10, &["i", "'n'", "'SE'", "1"]));
    table.append(&table.generate(10..150_000, &["i", "repeat('n', 200)", "'SE'", "1"]));
    let ctx = session_with(
        config().with_batch_size(1024),
        RuntimeEnvBuilder::new().with_memory_limit(24 << 20, 1.0),
    );
    let query = "SELECT id, name FROM t WHERE amount IN (SELECT amount FROM t WHERE id = 0)";
    let ctx = with_view(ctx, &[("t", &table)], query).await;
    let reasons = rows(
        &ctx,
        "SELECT fell_back FROM change_plan('v', 'main~1') WHERE operation = 'semi join'",
    )
    .await;
    assert!(reasons[0].contains("most rows have changed"), "{reasons:?}");
    let counted = "SELECT _change_type, count(name) FROM changes('v', 'main~1') GROUP BY 1";
    assert_eq!(rows(&ctx, counted).await, ["INSERT 149990"]);
    assert_pool_empties(&ctx).await;
}

#[tokio::test]
async fn a_view_names_a_column_that_has_gone_and_ignores_the_others() {
    let mut table = clustered();
    let ctx = with_view(session(), &[("t", &table)], "SELECT sum(amount) AS total FROM t").await;
    table.drop_column("name");
    table.commit(|c| c.delete(Mode::MergeOnRead, "id = 7"));
    let changes = "SELECT _change_type, total FROM changes('v', 'old')";
    assert_eq!(rows(&ctx, changes).await, ["DELETE 9000", "INSERT 8993"]);
    table.drop_column("amount");
    let error = feed_error(&ctx, changes).await;
    assert!(error.to_string().contains("`amount` was dropped"), "{error}");
}

#[tokio::test]
async fn a_frame_is_a_view() {
    let mut table = clustered();
    table.commit(|c| c.update(Mode::CopyOnWrite, "id = 3", &[("country", "'NO'")]));
    let ctx = session();
    register_table(&ctx, "t", TableSource::path(table.path())).await.unwrap();
    let frame =
        ctx.table("t").await.unwrap().aggregate(vec![col("country")], vec![sum(col("amount"))]);
    let options = ChangesOptions::new().with_updates(true);
    let feed =
        ChangesTableProvider::try_new(&ctx.state(), frame.unwrap(), "old", Bound::Open, options)
            .await
            .unwrap();
    let (_, to) = feed.view_range(&ctx.state()).await.unwrap();
    assert_eq!(to, format!("t={}", table.head().unwrap()));
    let batches = ctx.read_table(Arc::new(feed)).unwrap().collect().await.unwrap();
    let batches = batches.iter().map(|batch| batch.project(&[2, 0, 1]).unwrap()).collect_vec();
    assert_eq!(lines(&batches), ["UPDATE_BEFORE SE 9000", "INSERT NO 3", "UPDATE_AFTER SE 8997"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_live_query_follows_a_view() {
    let mut table = clustered();
    let ctx =
        with_view(session(), &[("t", &table)], "SELECT country, count(*) AS n FROM t GROUP BY 1")
            .await;
    let query = "SELECT op, before.n, after.n, ordinal FROM change_events('v', NULL, follow => true, poll_interval => '5 ms')";
    let mut batches = sql(&ctx, query).await.unwrap().execute_stream().await.unwrap();
    assert_eq!(lines(&[batches.next().await.unwrap().unwrap()]), ["insert NULL 2000 0"]);
    table.add_column("extra", Long);
    table.commit(|c| c.delete(Mode::MergeOnRead, "id < 5"));
    assert_eq!(lines(&[batches.next().await.unwrap().unwrap()]), ["update 2000 1995 1"]);
}

#[tokio::test]
async fn a_stream_reloads_when_its_columns_change_if_it_may() {
    let mut table = clustered();
    let view = TableSource::query(
        "SELECT * FROM t WHERE id < 2",
        [("t", TableSource::path(table.path()))],
    );
    let (ctx, feed) = (SessionContext::new(), ChangeFeed::new(view, ChangesOptions::new()));
    let events: Vec<_> = feed.clone().stream(&ctx).try_collect().await.unwrap();
    let Some(FeedEvent::End(cursor)) = events.last() else { panic!("{events:?}") };
    let feed = feed.with_cursor(cursor.clone()).with_follow(Duration::from_millis(1));
    table.add_column("extra", Long);
    let error = feed.clone().stream(&ctx).try_next().await.unwrap_err();
    assert!(matches!(error, Error::NeedsFullReload(_)), "{error}");
    let events: Vec<_> = feed.with_reloads().stream(&ctx).take(2).try_collect().await.unwrap();
    assert!(
        matches!(&events[1], FeedEvent::Begin(step) if step.is_reload && step.columns.len() == 5)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_chain_of_joins_fits_the_stack() {
    let mut table = TestTable::new(2, orders());
    table.append(&table.generate(0..2, &["i", "'n'", "'SE'", "1"]));
    table.append(&table.generate(2..3, &["i", "'n'", "'SE'", "1"]));
    let joins = (1..12).map(|n| format!("LEFT JOIN t t{n} ON t{n}.id = t{}.id", n - 1)).join(" ");
    let ctx =
        with_view(session(), &[("t", &table)], &format!("SELECT t11.id FROM t t0 {joins}")).await;
    assert_eq!(
        rows(&ctx, "SELECT _change_type, id FROM changes('v', 'main~1')").await,
        ["INSERT 2"]
    );
}
