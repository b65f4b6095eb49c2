//! Who reads what: registered providers, paths, and the access hook.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{SchemaProvider, Session, TableProvider};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_plan::collect;
use datafusion::prelude::{SessionContext, col, lit};
use datafusion_iceberg_changes::{
    Bound, ChangesExtension, ChangesOptions, ChangesTableProvider, Grant, TableAccess,
    TableRequest, TableSource, register, register_catalog, register_table, sql,
};
use futures::TryStreamExt;
use serde_json::json;

use super::{ask, assert_refused, embedded, people, register_two_deletes};
use crate::harness::{config, failure, fixture, rows};
use crate::sources::catalog_of;
use crate::support::{TestTable, lines, orders};

tokio::task_local! {
    static USER: &'static str;
}

/// A user who is named for a country sees the ids and names of its rows in `orders`, and nothing
/// else. Work without a user is the engine's own, and may read everything.
#[derive(Debug)]
struct ByUser;

#[async_trait]
impl TableAccess for ByUser {
    async fn grant(&self, request: &TableRequest, _: &dyn Session) -> Result<Option<Grant>> {
        tokio::task::yield_now().await;
        let Some(whole) = request.source.clone().map(Grant::new) else { return Ok(None) };
        match USER.try_get() {
            Err(_) => Ok(Some(whole)),
            Ok("guest") => plan_err!("guests may not read"),
            Ok(_) if &*request.name.table != "orders" => Ok(None),
            Ok(country) => Ok(Some(
                whole.with_rows(col("country").eq(lit(country))).with_columns(["id", "name"]),
            )),
        }
    }
}

async fn guarded(orders: TableSource) -> SessionContext {
    let ctx = SessionContext::new_with_config(config().with_information_schema(true));
    register(&ctx).unwrap();
    ChangesExtension::new().with_paths(true).with_access(Arc::new(ByUser)).register(&ctx).unwrap();
    register(&ctx).unwrap();
    register_table(&ctx, "orders", orders).await.unwrap();
    ctx
}

fn two_countries() -> TestTable {
    let mut table = TestTable::new(2, orders());
    table.append(&table.batch(json!([
        [1, "Ada", "SE", 10],
        [2, "Bo", "NO", 20],
        [3, "Cy", null, 30]
    ])));
    table
}

#[tokio::test]
async fn a_function_does_not_read_past_a_registered_feed() {
    let ctx = embedded().await;
    register_two_deletes(&ctx).await;
    let restricted = [
        ChangesOptions::new().with_filter("country = 'SE'"),
        ChangesOptions::new().with_columns(["id"]),
    ];
    for (name, options) in ["se", "ids"].into_iter().zip(restricted) {
        let state = ctx.state();
        let feed =
            ChangesTableProvider::try_new(&state, people(), Bound::Open, Bound::Open, options);
        ctx.register_table(name, Arc::new(feed.await.unwrap())).unwrap();
    }
    for call in
        ["changes('se', NULL)", "table_at('se', 'main')", "snapshots(ids)", "changes(f, NULL)"]
    {
        assert_refused(&ctx, &format!("SELECT * FROM {call}"), "a feed of part of a table").await;
    }
}

#[tokio::test]
async fn paths_are_off_until_the_session_asks() {
    let query = format!("SELECT id FROM changes('{}', 'seq:3', 'seq:4')", fixture("copy_on_write"));
    let ctx = embedded().await;
    assert_refused(&ctx, &query, "paths and URLs are off").await;
    assert_refused(&ctx, "SELECT * FROM snapshots('file:///no/such/folder')", "are off").await;
    // The tests run in the folder that holds `src`.
    assert_refused(&ctx, "SELECT * FROM snapshots('src')", "no such table;").await;
    assert_eq!(ask(&ctx.clone().enable_url_table(), &query).await, "4,7");
    ChangesExtension::new().with_paths(true).register(&ctx).unwrap();
    assert_eq!(ask(&ctx, &query).await, "4,7");
}

#[derive(Debug)]
struct NoGuests(Arc<dyn TableProvider>);

#[async_trait]
impl SchemaProvider for NoGuests {
    fn table_names(&self) -> Vec<String> {
        vec![]
    }

    fn table_exist(&self, name: &str) -> bool {
        name == "orders"
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        Ok((name == "orders" && USER.try_get().ok() != Some("guest")).then(|| self.0.clone()))
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_catalog_is_asked_in_the_callers_task() {
    let ctx = embedded().await;
    let schema = Arc::new(NoGuests(ctx.table_provider("orders").await.unwrap()));
    ctx.catalog("datafusion").unwrap().register_schema("public", schema).unwrap();
    let call = "SELECT count(*) FROM table_at('orders', 'main')";
    assert!(!ask(&ctx, call).await.starts_with("error"));
    let as_guest = USER.scope("guest", async move {
        assert_refused(&ctx, call, "no such table").await;
        assert!(sql(&ctx, call).await.is_err() && sql(&ctx, "SELECT * FROM orders").await.is_err());
    });
    tokio::spawn(as_guest).await.unwrap();
}

#[tokio::test]
async fn every_way_to_name_a_table_goes_through_the_hook() {
    let table = two_countries();
    let ctx = guarded(TableSource::path(table.path())).await;
    register_catalog(&ctx, "lake", catalog_of(&table).await);
    let create =
        format!("CREATE EXTERNAL TABLE x.orders STORED AS ICEBERG LOCATION '{}'", table.path());
    ctx.sql("CREATE SCHEMA x").await.unwrap();
    ctx.sql(&create).await.unwrap();
    let functions = [
        "orders",
        "lake.shop.orders",
        "changes('Datafusion.PUBLIC.Orders', NULL)",
        "changes(lake.shop.orders, NULL)",
        "table_at(orders, 'main')",
        "history(orders, NULL, key => 'id')",
        "diff(orders, orders, '2000-01-01')",
        "diff(orders, lake.shop.orders, to => '2000-01-01')",
        "(SELECT after.name AS name FROM change_events(orders, NULL))",
    ];
    for from in functions {
        let query = format!("SELECT name FROM {from}");
        assert_eq!(USER.scope("SE", ask(&ctx, &query)).await, "Ada", "{from}");
        assert_eq!(ask(&ctx, &query).await, "Ada,Bo,Cy", "{from}");
        USER.scope("guest", assert_refused(&ctx, &query, "guests may not read")).await;
    }
    USER.scope("NO", async {
        for from in ["orders", "orders CHANGES FROM VERSION 1", "orders VERSION AS OF 'main'"] {
            assert!(rows(&ctx, &format!("SELECT * FROM {from}")).await[0].starts_with("2 Bo"));
            let error = failure(&ctx, &format!("SELECT amount FROM {from}")).await;
            assert!(error.to_string().contains("No field named amount"), "{error}");
        }
        assert_refused(&ctx, "SELECT * FROM orders", "may not be read").await;
        assert_refused(&ctx, "SELECT id FROM orders WHERE amount > 0", "may not be read").await;
        // The name of an external table does not make its path another table.
        for from in
            ["x.orders", "changes(x.orders, NULL)", &format!("snapshots('{}')", table.path())]
        {
            assert_refused(&ctx, &format!("SELECT count(*) FROM {from}"), "no such table").await;
        }
        assert_eq!(
            rows(&ctx, "SHOW TABLES").await,
            ["datafusion public orders", "lake shop orders"]
        );
        let columns = "SELECT DISTINCT column_name FROM information_schema.columns";
        assert_eq!(rows(&ctx, columns).await, ["id", "name"]);
        assert_eq!(rows(&ctx, "DESCRIBE orders").await.len(), 2);
    })
    .await;
}

#[tokio::test]
async fn a_diff_shows_of_each_side_what_whoever_runs_it_may_see() {
    let (table, ctx) = (two_countries(), guarded(people()).await);
    register_table(&ctx, "staging.orders", TableSource::path(table.path())).await.unwrap();
    register_table(&ctx, "secrets", TableSource::path(table.path())).await.unwrap();
    sql(&ctx, "CREATE VIEW seen AS SELECT id, name FROM staging.orders").await.unwrap();
    let call = "diff(staging.orders, orders, columns => 'id, name')";
    sql(&ctx, &format!("CREATE VIEW of_admin AS SELECT * FROM {call}")).await.unwrap();
    sql(&ctx, "CREATE VIEW whole AS SELECT * FROM diff(staging.orders, orders)").await.unwrap();
    USER.scope("NO", async {
        // Ada has moved to Norway in one of them, and Bo differs only in a hidden column.
        for from in ["diff(staging.orders, orders)", "diff(seen, orders)", "of_admin"] {
            let query = format!("SELECT _change_type, name FROM {from}");
            assert_eq!(rows(&ctx, &query).await, ["INSERT Ada"], "{from}");
            let plan = rows(&ctx, &format!("EXPLAIN ANALYZE {query}")).await.concat();
            assert!(!plan.contains("files_read") && !plan.contains("rows_cancelled"), "{plan}");
        }
        assert_refused(&ctx, "SELECT name FROM whole", "may not be read").await;
        for call in ["diff(orders, secrets)", "diff(secrets, orders)"] {
            assert_refused(&ctx, &format!("SELECT * FROM {call}"), "no such table").await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_view_or_a_cached_plan_shows_what_whoever_runs_it_may_see() {
    let table = two_countries();
    let ctx = guarded(TableSource::path(table.path())).await;
    sql(&ctx, "CREATE VIEW of_admin AS SELECT * FROM changes(orders, NULL)").await.unwrap();
    let as_swede = USER.scope("SE", async {
        sql(&ctx, "CREATE VIEW of_swede AS SELECT * FROM changes(orders, NULL)").await.unwrap();
        sql(&ctx, "PREPARE q AS SELECT name FROM orders").await.unwrap();
        sql(&ctx, "SELECT name FROM history(orders, NULL, key => 'id')").await.unwrap()
    });
    let cached = as_swede.await.into_optimized_plan().unwrap();
    USER.scope("NO", async {
        for query in ["SELECT name FROM of_admin", "SELECT name FROM of_swede", "EXECUTE q"] {
            assert_eq!(ask(&ctx, query).await, "Bo", "{query}");
        }
        assert_refused(&ctx, "SELECT amount FROM of_admin", "may not be read").await;
        assert_refused(&ctx, "SELECT id FROM of_admin WHERE amount > 0", "may not be read").await;
        let state = ctx.state();
        let plan = state.query_planner().create_physical_plan(&cached, &state).await.unwrap();
        assert_eq!(lines(&collect(plan, ctx.task_ctx()).await.unwrap()), ["Bo"]);
    })
    .await;
    USER.scope("guest", assert_refused(&ctx, "EXECUTE q", "guests may not read")).await;
}

#[tokio::test]
async fn a_renaming_brings_no_hidden_column_into_view() {
    let mut table = two_countries();
    let first = table.head().unwrap();
    table.evolve(|fields| {
        for (at, name) in [(1, "amount"), (3, "name")] {
            Arc::make_mut(&mut fields[at]).name = name.to_owned();
        }
    });
    let ctx = guarded(TableSource::path(table.path())).await;
    let query = format!("SELECT name FROM table_at(orders, {first})");
    assert_eq!(ask(&ctx, &query).await, "Ada,Bo,Cy");
    assert_eq!(USER.scope("SE", ask(&ctx, &query)).await, "10");
}

#[tokio::test]
async fn a_live_join_keeps_the_grants_that_it_started_with() {
    let mut table = two_countries();
    let ctx = guarded(TableSource::path(table.path())).await;
    let query = "SELECT c.name, o.name FROM changes(orders, 'seq:1', follow => true, \
                 poll_interval => '10 ms') c JOIN orders o ON o.id < c.id";
    let start = async { sql(&ctx, query).await?.execute_stream().await };
    let mut stream = USER.scope("SE", start).await.unwrap();
    table.append(&table.batch(json!([[4, "Di", "NO", 40], [5, "Eva", "SE", 50]])));
    assert_eq!(lines(&[stream.try_next().await.unwrap().unwrap()]), ["Eva Ada"]);
}

#[tokio::test]
async fn an_error_names_no_file_of_a_restricted_table() {
    let table = two_countries();
    let ctx = guarded(TableSource::path(table.path())).await;
    let file = table.files()[0].path().to_owned();
    std::fs::write(file.trim_start_matches("file://"), "no Parquet").unwrap();
    let query = "SELECT name FROM changes(orders, NULL)";
    assert_refused(&ctx, query, ".parquet").await;
    let answer = USER.scope("SE", ask(&ctx, query)).await;
    assert!(answer.contains("a file is damaged") && !answer.contains(".parquet"), "{answer}");
}

#[tokio::test]
async fn a_config_that_has_lost_its_hook_is_refused() {
    let extension = ChangesExtension::new().with_access(Arc::new(ByUser));
    let builder = extension.install(SessionStateBuilder::new_with_default_features());
    let ctx = SessionContext::from(builder.with_config(config()).build());
    register_table(&ctx, "orders", people()).await.unwrap();
    assert_refused(&ctx, "SELECT * FROM changes(orders, NULL)", "lost its access hook").await;
    assert!(sql(&ctx, "SELECT * FROM orders").await.is_err());
}

#[cfg(feature = "proto")]
#[tokio::test]
async fn a_logical_plan_is_not_sent_where_no_hook_is_asked() {
    use datafusion_iceberg_changes::{ChangesLogicalCodec, ChangesPhysicalCodec};
    use datafusion_proto::bytes::*;

    let table = two_countries();
    let ctx = guarded(TableSource::path(table.path())).await;
    let frame = ctx.sql("SELECT name FROM changes(orders, NULL)").await.unwrap();
    let plan = frame.clone().into_optimized_plan().unwrap();
    let sent = logical_plan_to_bytes_with_extension_codec(&plan, &ChangesLogicalCodec::default());
    assert!(sent.unwrap_err().to_string().contains("send the physical plan"));

    let (codec, there) = (ChangesPhysicalCodec::default(), SessionContext::new().task_ctx());
    let plan = USER.scope("NO", frame.create_physical_plan()).await.unwrap();
    let bytes = physical_plan_to_bytes_with_extension_codec(plan, &codec).unwrap();
    let plan = physical_plan_from_bytes_with_extension_codec(&bytes, &there, &codec).unwrap();
    assert_eq!(lines(&collect(plan, there).await.unwrap()), ["Bo"]);
}

/// Looks its answer up in another session.
#[derive(Debug)]
struct AsksFirst;

#[async_trait]
impl TableAccess for AsksFirst {
    async fn grant(&self, _: &TableRequest, _: &dyn Session) -> Result<Option<Grant>> {
        let lookup = embedded().await.sql("SELECT * FROM snapshots(orders)").await?;
        Ok((lookup.count().await? > 0).then(|| Grant::new(people())))
    }
}

#[tokio::test]
async fn a_hook_may_run_a_query_and_know_names_that_the_session_lacks() {
    let ctx = SessionContext::new();
    ChangesExtension::new().with_access(Arc::new(AsksFirst)).register(&ctx).unwrap();
    assert_eq!(ask(&ctx, "SELECT id FROM changes(a.b.c, 'seq:3', 'seq:4')").await, "4,7");
    assert_eq!(rows(&ctx, "SELECT name FROM a.b.c WHERE id = 2").await, ["Bo"]);
}

#[tokio::test]
async fn the_hook_is_asked_about_each_table_of_a_view() {
    let mut table = two_countries();
    table.append(&table.batch(json!([
        [4, "Di", "NO", 40],
        [5, "Eli", "SE", 50],
        [6, "Fay", "NO", 60]
    ])));
    let ctx = guarded(TableSource::path(table.path())).await;
    rows(&ctx, "CREATE VIEW counted AS SELECT count(*) AS n, median(id) AS id FROM orders").await;
    rows(&ctx, "CREATE VIEW amounts AS SELECT sum(amount) AS total FROM orders").await;
    let changes = "SELECT _change_type, n FROM changes('counted', 'main~1')";
    assert_eq!(rows(&ctx, changes).await, ["DELETE 3", "INSERT 6"]);
    assert_eq!(USER.scope("SE", rows(&ctx, changes)).await, ["DELETE 1", "INSERT 2"]);
    let refused = [
        ("guest", changes, "guests may not read"),
        ("SE", "SELECT * FROM changes('amounts', NULL)", "`amount`"),
        ("SE", "SELECT * FROM change_plan('counted', 'main~1')", "restricted"),
    ];
    for (user, query, words) in refused {
        let error = USER.scope(user, failure(&ctx, query)).await.to_string();
        assert!(error.contains(words), "{error}");
    }
}
