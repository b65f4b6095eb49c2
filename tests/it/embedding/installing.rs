//! The extension as values, and `register` in a session that is in use.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{ChangesExtension, TableSource, register, register_table};
use itertools::Itertools;

use super::{ask, assert_refused, embedded, people};
use crate::harness::{config, failure, fixture, rows, session_with};

#[tokio::test]
async fn register_keeps_a_sessions_own_functions() {
    let mine = |name: &str, arguments| {
        let body = |_: &[ColumnarValue]| Ok(ColumnarValue::Scalar("mine".into()));
        let types = vec![DataType::Utf8; arguments];
        create_udf(name, types, DataType::Utf8, Volatility::Immutable, Arc::new(body))
    };
    // DataFusion rebuilds a session in hash order.
    for _ in 0..10 {
        let ctx = SessionContext::new();
        ctx.register_udf(mine("length", 1));
        ctx.register_udf(mine("variant_get", 2));
        ctx.register_udtf("history", ctx.table_function("range").unwrap().function().clone());
        ctx.deregister_udf("char_length");
        ctx.register_udf(mine("length", 1));
        register(&ctx).unwrap();
        let query =
            "SELECT length('a'), variant_get('a', 'b'), character_length('ab') FROM history(1)";
        assert_eq!(ask(&ctx, query).await, "mine mine 2");
        assert_refused(&ctx, "SELECT char_length('a')", "Invalid function").await;
    }
}

#[tokio::test]
async fn register_keeps_prepared_statements_and_adds_nothing_twice() {
    let ctx = SessionContext::new();
    for statement in [
        "CREATE TABLE t(n INT, s VARCHAR) AS VALUES (1, 'a'), (2, 'b')",
        "PREPARE none AS SELECT count(*) FROM t",
        "PREPARE typed(INT, VARCHAR) AS SELECT n + $1, $2 FROM t WHERE s = $2",
        "PREPARE untyped AS SELECT s FROM t WHERE n IN (SELECT n FROM t WHERE n > $1) AND n < $2",
    ] {
        ctx.sql(statement).await.unwrap();
    }
    let id = ctx.state().session_id().to_owned();
    register(&ctx).unwrap();
    let sizes = || {
        let state = ctx.state();
        let planners = state.expr_planners().len() + state.relation_planners().len();
        (state.analyzer().rules.len(), format!("{:?}", state.optimizers()), planners)
    };
    let once = sizes();
    register(&ctx).unwrap();
    assert_eq!((sizes(), ctx.state().session_id()), (once, &*id));
    assert_eq!(ask(&ctx, "EXECUTE none").await, "2");
    assert_eq!(ask(&ctx, "EXECUTE typed('10', 'b')").await, "12 b");
    assert_eq!(ask(&ctx, "EXECUTE untyped(1, 5)").await, "b");
}

#[tokio::test]
async fn functions_can_be_renamed_and_left_out() {
    let mut extension = ChangesExtension::new()
        .with_function_name("changes", "table_changes")
        .with_function_name("changed_columns", "edited");
    extension.table_functions.remove("table_at");
    let builder = SessionStateBuilder::new_with_default_features();
    let ctx = SessionContext::from(extension.install(builder).build());
    register_table(&ctx, "orders", people()).await.unwrap();

    let call = "SELECT id FROM table_changes(orders, 'seq:3', to => 'seq:4') WHERE country = 'SE'";
    assert_eq!(ask(&ctx, call).await, "4,7");
    assert_eq!(
        rows(&ctx, "SELECT id FROM orders CHANGES FROM VERSION 4 TO VERSION 4").await,
        ["4", "7"]
    );
    let edited =
        "SELECT edited(before, after) FROM change_events(orders, 'seq:2', 'seq:3', key => 'id')";
    assert!(ask(&ctx, edited).await.contains("[amount]"));
    assert_refused(&ctx, "SELECT * FROM changes('orders', NULL)", "not found").await;
    let error = failure(&ctx, "SELECT * FROM orders VERSION AS OF 'main'").await;
    assert!(error.to_string().contains("needs table_at()"), "{error}");
}

#[tokio::test]
async fn every_function_that_is_added_is_in_the_manual() {
    let (plain, ours) = (SessionContext::new().state(), embedded().await.state());
    let tables =
        ours.table_functions().keys().filter(|f| !plain.table_functions().contains_key(*f));
    let scalars =
        ours.scalar_functions().keys().filter(|f| !plain.scalar_functions().contains_key(*f));
    let added = tables.chain(scalars).collect_vec();
    assert_eq!(added.len(), 11);
    for name in added {
        assert!(include_str!("../../../docs/sql.md").contains(&format!("`{name}(")), "{name}");
    }
}

#[tokio::test]
async fn sparks_clauses_work_in_every_dialect() {
    let dialects = "generic mysql postgresql hive sqlite snowflake redshift mssql clickhouse bigquery \
                    ansi duckdb databricks";
    for dialect in dialects.split(' ') {
        let ctx = embedded().await;
        ctx.sql(&format!("SET datafusion.sql_parser.dialect = '{dialect}'")).await.unwrap();
        let query = "SELECT id FROM orders CHANGES FROM VERSION 3 EXCLUSIVE TO VERSION 4 \
                     WITH (deduplicationMode = 'netChanges', computeUpdates = 'false')";
        assert_eq!(rows(&ctx, query).await, ["4", "7"], "{dialect}");
    }
}

#[tokio::test]
async fn a_tiny_feed_fits_a_small_fair_pool() {
    for disk in [DiskManagerMode::Disabled, DiskManagerMode::OsTmpDirectory] {
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::new(FairSpillPool::new(8 << 20)))
            .with_disk_manager_builder(DiskManagerBuilder::default().with_mode(disk));
        let ctx = session_with(config().with_target_partitions(8), runtime);
        register_table(&ctx, "t", TableSource::path(fixture("random_v2"))).await.unwrap();
        assert_eq!(ask(&ctx, "SELECT count(*) FROM changes('t', NULL)").await, "349");
    }
}

#[tokio::test]
async fn an_external_table_is_an_iceberg_table() {
    let create = format!(
        "CREATE EXTERNAL TABLE t STORED AS ICEBERG LOCATION '{}'",
        fixture("copy_on_write")
    );
    assert_refused(&embedded().await, &create, "paths and URLs are off").await;

    let ctx = embedded().await.enable_url_table();
    assert_refused(&ctx, &format!("{create} OPTIONS ('key' 'id')"), "the only option").await;
    assert_refused(&ctx, &create.replace(" t ", " t(id INT) "), "describes itself").await;
    assert_eq!(ask(&ctx, &format!("{create} OPTIONS ('guess_version' 'true')")).await, "");
    assert_eq!(ask(&ctx, "SELECT * FROM t").await, ask(&ctx, "SELECT * FROM orders").await);
    assert_eq!(ask(&ctx, "SELECT id FROM changes(t, 'seq:3', 'seq:4')").await, "4,7");
    assert_eq!(ask(&ctx, "DROP TABLE t").await, "");
}
