//! Planning under load, in odd runtimes, ahead of time, and once for many runs.

use std::sync::Arc;
use std::time::Duration;

use datafusion::common::ScalarValue;
use datafusion::physical_plan::collect;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    TableSource, load_tables, parse_sql, register_catalog, register_table, sql,
};
use futures::future::join_all;
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use tokio::runtime::Builder;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::timeout;

use super::{ask, embedded};
use crate::harness::{Outcome, rows};
use crate::sources::catalog_of;
use crate::support::{TestTable, lines, orders};

fn one_row() -> TestTable {
    let mut table = TestTable::new(2, orders());
    table.append(&table.generate(0..1, &["i"]));
    table
}

/// Gives `ctx` the table `remote`, and sets how long each of its reads takes from then on.
async fn register_remote(ctx: &SessionContext, delay: Duration) {
    let store =
        Arc::new(ThrottledStore::new(one_row().copy_to_memory(), ThrottleConfig::default()));
    ctx.register_object_store(&"memory://lake".parse().unwrap(), store.clone());
    register_table(ctx, "remote", TableSource::path("memory://lake/table")).await.unwrap();
    store.config_mut(|config| config.wait_get_per_call = delay);
}

#[test]
fn more_queries_are_planned_at_once_than_there_are_threads() {
    let mut runtime = Builder::new_multi_thread();
    let runtime = runtime.worker_threads(2).max_blocking_threads(8).enable_all().build().unwrap();
    runtime.block_on(async {
        let ctx = embedded().await;
        register_remote(&ctx, Duration::from_millis(20)).await;
        let plan = |n: usize| {
            let table = ["orders", "remote"][n / 100 % 2];
            let (ctx, query) = (ctx.clone(), format!("SELECT id FROM changes({table}, NULL)"));
            tokio::spawn(async move {
                if n < 200 {
                    ctx.sql(&query).await.map(drop)
                } else {
                    sql(&ctx, &query).await.map(drop)
                }
            })
        };
        for planned in join_all((0..400).map(plan)).await {
            planned.unwrap().unwrap();
        }
    });
}

#[test]
fn a_local_set_can_plan() {
    for mut runtime in [Builder::new_multi_thread(), Builder::new_current_thread()] {
        let query = async {
            ask(&embedded().await, "SELECT id FROM changes('orders', 'seq:3', 'seq:4')").await
        };
        let runtime = runtime.enable_all().build().unwrap();
        let answer = LocalSet::new().block_on(&runtime, async { spawn_local(query).await });
        assert_eq!(answer.unwrap(), "4,7");
    }
}

/// On one thread, a timer can fire only if nothing blocks.
#[tokio::test]
async fn loading_can_be_timed_out() {
    let ctx = embedded().await;
    register_remote(&ctx, Duration::from_secs(3600)).await;
    let soon = Duration::from_millis(10);
    for query in [
        "SELECT * FROM changes(remote, NULL)",
        "EXPLAIN SELECT 1 WHERE EXISTS (SELECT * FROM remote VERSION AS OF 'main')",
        "PREPARE q(BIGINT) AS SELECT * FROM orders, LATERAL table_at('re' || 'mote', $1)",
        "COPY (SELECT * FROM SNAPSHOTS(remote)) TO 'memory://lake/out.csv'",
    ] {
        assert!(timeout(soon, sql(&ctx, query)).await.is_err(), "{query}");
        let statement = parse_sql(&ctx.state(), query).unwrap();
        assert!(timeout(soon, load_tables(ctx.state(), &statement)).await.is_err(), "{query}");
    }
}

#[tokio::test]
async fn a_loaded_statement_is_planned_without_its_store() {
    let (ctx, table) = (embedded().await, one_row());
    register_table(&ctx, "t", TableSource::path(table.path())).await.unwrap();
    let query = "SELECT * FROM changes(t, NULL, now()), table_at(t, $1)";
    let statement = parse_sql(&ctx.state(), query).unwrap();
    let state = load_tables(ctx.state(), &statement).await.unwrap();
    drop(table);
    state.statement_to_plan(statement).await.unwrap();
}

#[tokio::test]
async fn a_cached_optimized_plan_sees_new_commits_and_parameters() {
    let (ctx, mut table) = (embedded().await, one_row());
    register_table(&ctx, "t", TableSource::path(table.path())).await.unwrap();
    let state = ctx.state();
    let query = "SELECT count(*) FROM t UNION ALL SELECT count(*) FROM changes(t, $1)";
    let cached = state.optimize(&state.create_logical_plan(query).await.unwrap()).unwrap();
    let (first, mut kept) = (table.head(), Vec::new());
    for commits in 1..=4 {
        let plan = cached.clone().with_param_values(vec![ScalarValue::from(first)]).unwrap();
        let state = if commits < 3 { ctx.state() } else { state.clone() };
        kept.push(state.query_planner().create_physical_plan(&plan, &state).await.unwrap());
        let mut counts = lines(&collect(kept[commits - 1].clone(), ctx.task_ctx()).await.unwrap());
        counts.sort();
        assert_eq!(counts, [(commits - 1).to_string(), commits.to_string()]);
        table.append(&table.generate(0..1, &["i"]));
    }
    let frame = ctx.sql("SELECT count(*) FROM changes(t, $from)").await.unwrap();
    let frame = frame.with_param_values(vec![("from", ScalarValue::from("main~2"))]).unwrap();
    assert_eq!(Outcome::of(frame).await.unwrap().rows(), ["2"]);
}

#[tokio::test]
async fn a_catalogs_tables_are_in_the_information_schema() {
    let (ctx, table) = (embedded().await, one_row());
    ctx.sql("SET datafusion.catalog.information_schema = true").await.unwrap();
    register_catalog(&ctx, "lake", catalog_of(&table).await);
    for (query, expected) in [
        (
            "SELECT table_schema, table_name FROM information_schema.tables WHERE table_type = 'BASE TABLE'",
            "public orders,shop orders",
        ),
        (
            "SELECT column_name FROM information_schema.columns WHERE table_catalog = 'lake'",
            "amount,country,id,name",
        ),
    ] {
        assert_eq!(rows(&ctx, query).await.join(","), expected);
        assert_eq!(ask(&ctx, query).await, expected);
    }
    assert_eq!(rows(&ctx, "SHOW COLUMNS FROM lake.shop.orders").await.len(), 4);
}
