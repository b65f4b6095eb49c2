//! The bugs of DataFusion's that `src/sql/workaround` has a file for, in a test of that file's name.
//!
//! Each query must be right on our tables. On the same rows in Parquet files it must still be wrong,
//! in a plain session, or the workaround can go; and in a registered one, whose other queries we
//! leave alone.

use std::sync::Arc;

use datafusion::common::{JoinType, ScalarValue};
use datafusion::dataframe::DataFrameWriteOptions;
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::functions::core::expr_fn::nvl;
use datafusion::logical_expr::{col, lit, not_in_subquery};
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion_iceberg_changes::{ChangesExtension, TableSource, register_table, sql};
use iceberg::spec::PrimitiveType;
use serde_json::json;

use crate::embedding::{Wrapping, wrapping_session};
use crate::harness::{Outcome, config, fixture, rows, run, session, session_with};
use crate::support::{TestTable, lines, primitive_schema};

const UUID: &str = "7db42e4d-263f-4008-8e59-afc581b10e5c";

/// | Table | Rows |
/// |---|---|
/// | `big` | `id` from 0 to 99, with `k` = `id` / 10 |
/// | `few` | (1, 1) twice, (2, 1), (500, 50) |
/// | `holey` | (1, 1), (NULL, 2) |
/// | `keyed` | 1 with [`UUID`], and 2 with zeros |
fn tables() -> Vec<(&'static str, TestTable)> {
    let pairs = || primitive_schema([("id", PrimitiveType::Long), ("k", PrimitiveType::Long)]);
    let of = |rows| {
        let mut table = TestTable::new(2, pairs());
        table.append(&table.batch(rows));
        table
    };
    let mut big = TestTable::new(2, pairs());
    big.append(&big.generate(0..100, &["i", "i / 10"]));
    let schema = primitive_schema([("id", PrimitiveType::Long), ("u", PrimitiveType::Uuid)]);
    let mut keyed = TestTable::new(2, schema);
    let bytes = format!("CASE i WHEN 1 THEN x'{}' ELSE x'{:032}' END", UUID.replace('-', ""), 0);
    keyed.append(&keyed.generate(1..3, &["i", &bytes]));
    vec![
        ("big", big),
        ("few", of(json!([[1, 1], [1, 1], [2, 1], [500, 50]]))),
        ("holey", of(json!([[1, 1], [null, 2]]))),
        ("keyed", keyed),
    ]
}

struct Sessions {
    ours: SessionContext,
    /// One without the rules and one with them, whose tables are Parquet files.
    theirs: [SessionContext; 2],
    _folders: (Vec<(&'static str, TestTable)>, tempfile::TempDir),
}

impl Sessions {
    async fn new() -> Self {
        let (tables, folder) = (tables(), tempfile::tempdir().unwrap());
        let config = || {
            let small_batches = config().with_target_partitions(4).with_batch_size(16);
            small_batches.set_bool("datafusion.execution.parquet.pushdown_filters", true)
        };
        let registered = || session_with(config(), RuntimeEnvBuilder::new());
        let (ours, theirs) =
            (registered(), [SessionContext::new_with_config(config()), registered()]);
        let paths = tables.iter().map(|(name, table)| (*name, table.path().to_owned()));
        for (name, path) in paths.chain([("all_types", fixture("all_types"))]) {
            register_table(&ours, name, TableSource::path(path)).await.unwrap();
            let file = format!("{}/{name}.parquet", folder.path().display());
            let options = DataFrameWriteOptions::new().with_single_file_output(true);
            ours.table(name).await.unwrap().write_parquet(&file, options, None).await.unwrap();
            for ctx in &theirs {
                ctx.register_parquet(name, &file, Default::default()).await.unwrap();
            }
        }
        // Beside ours, their tables must be right too.
        for name in ["big", "holey"] {
            let file = format!("{}/{name}.parquet", folder.path().display());
            ours.register_parquet(format!("their_{name}"), &file, Default::default())
                .await
                .unwrap();
            for ctx in &theirs {
                ctx.register_parquet(format!("their_{name}"), &file, Default::default())
                    .await
                    .unwrap();
            }
        }
        Self { ours, theirs, _folders: (tables, folder) }
    }
}

/// The rows of the last statement, in their order, on one line.
async fn answer(ctx: &SessionContext, script: &str) -> Result<String> {
    let mut batches = Vec::new();
    for statement in script.split("; ") {
        batches = ctx.sql(statement).await?.collect().await?;
    }
    Ok(lines(&batches).join("; "))
}

/// Checks queries against their right answers. `None` stands for our refusal.
async fn check<const N: usize>(cases: [(&str, Option<&str>); N]) {
    let (sessions, mut faults) = (Sessions::new().await, Vec::new());
    for (query, right) in cases {
        match (answer(&sessions.ours, query).await, right) {
            (Ok(rows), Some(right)) if rows == right => {}
            (Err(error), None) if error.to_string().contains("DataFusion gives wrong rows") => {}
            (outcome, _) => faults.push(format!("{query}\n  gave {outcome:?}, not {right:?}")),
        }
        for (ctx, who) in sessions.theirs.iter().zip(["DataFusion", "a host's own query"]) {
            let (ctx, text) = (ctx.clone(), query.to_owned());
            let outcome = tokio::spawn(async move { answer(&ctx, &text).await.ok() }).await;
            if right.is_some() && outcome.ok().flatten().as_deref() == right {
                faults.push(format!("{query}\n  is right in {who}"));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[tokio::test]
async fn filter_pushdown() {
    let nodes =
        "SELECT * FROM big l WHERE EXISTS (SELECT 1 FROM big r WHERE r.k = l.id AND r.id > l.id)";
    check([
        (
            "SELECT c.id FROM big o RIGHT JOIN (SELECT id FROM few GROUP BY id HAVING sum(k) > 0) c \
             ON o.id = c.id WHERE o.id IS NULL",
            Some("500"),
        ),
        (
            &format!("SELECT count(*) FROM (VALUES (2)) c(id) JOIN ({nodes}) x ON x.id = c.id"),
            Some("1"),
        ),
        ("SELECT count(*) FROM (SELECT id FROM holey INTERSECT SELECT nullif(id, 7) FROM their_big)", Some("2")),
    ])
    .await;
}

#[tokio::test]
async fn projection_pushdown() {
    check([
        (
            "SELECT count(id) FROM big o WHERE (o.k >= ANY (SELECT i.k FROM few i)) IS NOT NULL",
            Some("100"),
        ),
        (
            "SET datafusion.optimizer.prefer_hash_join = false; \
             SELECT l.id, r.id FROM few l JOIN big r ON l.id = r.id AND l.k > r.k AND r.id = 2",
            Some("2 2"),
        ),
    ])
    .await;
}

#[tokio::test]
async fn not_in() {
    let count = |condition| format!("SELECT count(*) FROM big WHERE {condition}");
    check([
        (&count("id > 97 AND id NOT IN (SELECT id FROM holey)"), Some("0")),
        (&count("7 NOT IN (SELECT id FROM holey)"), Some("0")),
        (&count("id = 5 OR id NOT IN (SELECT id FROM holey)"), Some("1")),
        (&count("(id IN (SELECT id FROM holey)) IS NULL"), Some("99")),
        (&count("(7 IN (SELECT id FROM holey)) IS NULL"), Some("100")),
        (&count("id NOT IN (SELECT h.id FROM holey h WHERE h.k = big.k)"), Some("90")),
        (
            &format!(
                "SET datafusion.optimizer.prefer_hash_join = false; {}",
                count("id NOT IN (SELECT id FROM holey)")
            ),
            Some("0"),
        ),
    ])
    .await;
}

#[tokio::test]
async fn set_operations() {
    check([
        ("SELECT id FROM few EXCEPT ALL SELECT id FROM holey ORDER BY id", Some("1; 2; 500")),
        ("SELECT id FROM few INTERSECT ALL SELECT id FROM holey", Some("1")),
        (
            "PREPARE p AS SELECT k FROM few EXCEPT ALL SELECT CAST(k AS INT) FROM holey ORDER BY k; EXECUTE p",
            Some("1; 1; 50"),
        ),
    ])
    .await;
}

#[tokio::test]
async fn a_join_on_all_columns_is_no_set_operation() {
    let Sessions { ours, _folders, .. } = Sessions::new().await;
    let query = "SELECT f.id FROM few f LEFT ANTI JOIN holey h ON (f.id IS NOT DISTINCT FROM h.id)";
    let optimized = ours.sql(query).await.unwrap().into_optimized_plan().unwrap();
    let again = Outcome::of(DataFrame::new(ours.state(), optimized)).await.unwrap();
    assert_eq!(again.rows(), ["2", "500"]);
}

#[tokio::test]
async fn ordered_aggregates() {
    let sorted = "(SELECT id FROM big ORDER BY id LIMIT 4)";
    check([
        (
            "SELECT array_agg(id ORDER BY id), array_agg(id ORDER BY id DESC) FROM big WHERE id % 30 = 0",
            Some("[0, 30, 60, 90] [90, 60, 30, 0]"),
        ),
        (
            &format!("SELECT array_agg(id) OVER (ORDER BY id DESC) FROM {sorted} ORDER BY id LIMIT 1"),
            Some("[3, 2, 1, 0]"),
        ),
    ])
    .await;
}

#[tokio::test]
async fn sort_above_offset() {
    let page = "SELECT k, id FROM big WHERE id % 10 = 0 ORDER BY k LIMIT 2 OFFSET 3";
    let rest = "SELECT id, z FROM (SELECT id, k % 7 AS z FROM big) x ORDER BY z, id OFFSET 97";
    check([
        (&format!("SELECT * FROM ({page}) ORDER BY k, id"), Some("3 30; 4 40")),
        (&format!("SELECT id FROM ({rest}) y ORDER BY id"), Some("67; 68; 69")),
    ])
    .await;
}

#[tokio::test]
async fn grouping_sets() {
    let sorted = "(SELECT id, k FROM big WHERE id % 10 = 0 ORDER BY k LIMIT 3)";
    let query = format!(
        "SET datafusion.execution.target_partitions = 1; \
         SELECT k FROM {sorted} GROUP BY GROUPING SETS ((k, id), (k)) ORDER BY k"
    );
    let constant = "SELECT k, src FROM (SELECT id % 2 AS k, 'web' AS src FROM big) \
                    GROUP BY GROUPING SETS ((k, src), (k)) ORDER BY src, k";
    check([(&query, Some("0; 0; 1; 1; 2; 2")), (constant, Some("0 web; 1 web; 0 NULL; 1 NULL"))])
        .await;
}

#[tokio::test]
async fn nested_loops() {
    let [theirs, ours, spilling] = [(); 3].map(|()| {
        let runtime = RuntimeEnvBuilder::new().with_memory_limit(64, 1.0).build_arc().unwrap();
        let config = config().with_target_partitions(1).with_batch_size(16);
        SessionContext::new_with_config_rt(config, runtime)
    });
    ChangesExtension::for_every_query().register(&ours).unwrap();
    ChangesExtension::for_every_query().with_spilling().register(&spilling).unwrap();
    let script = "CREATE TABLE l AS SELECT value FROM range(200); \
                  CREATE TABLE r AS SELECT value FROM range(2, 90); \
                  SELECT value FROM l WHERE NOT EXISTS (SELECT 1 FROM r WHERE l.value > r.value)";
    assert_eq!(answer(&spilling, script).await.unwrap(), "0; 1; 2");
    assert_ne!(answer(&theirs, script).await.unwrap(), "0; 1; 2");
    let error = answer(&ours, script).await.unwrap_err().to_string();
    assert!(error.contains("a join without an equality does not fit"), "{error}");
}

#[tokio::test]
async fn outer_names() {
    check([
        ("SELECT id FROM few WHERE id >= ALL (SELECT id FROM few)", Some("500")),
        (
            "SELECT id FROM holey o WHERE id = ANY (SELECT CAST(i.k AS INT) FROM few i WHERE i.k = o.k)",
            Some("1"),
        ),
        ("SELECT id FROM few WHERE id = ANY (SELECT id FROM few WHERE k = 50)", Some("500")),
    ])
    .await;
}

#[tokio::test]
async fn count_bug() {
    let matches = "FROM holey h WHERE h.id = few.id";
    let ids = |condition: String| format!("SELECT id FROM few WHERE {condition} ORDER BY id");
    check([
        (&ids(format!("EXISTS (SELECT count(*) {matches})")), Some("1; 1; 2; 500")),
        (&ids(format!("EXISTS (SELECT 1 {matches} HAVING count(*) = 0)")), Some("2; 500")),
        (&ids(format!("k - 1 IN (SELECT count(*) {matches})")), Some("2")),
    ])
    .await;
}

#[tokio::test]
async fn correlation() {
    let matches = "FROM few f WHERE f.id = big.id";
    // Each with what DataFusion should count.
    let subqueries = [
        (format!("SELECT 1 {matches} OFFSET 1"), "1"),
        (format!("SELECT 1 FROM holey h LEFT JOIN (SELECT * {matches}) x ON h.id = x.k"), "100"),
        (format!("SELECT 1 {matches} GROUP BY ROLLUP (f.id)"), "100"),
        (format!("SELECT 1 FROM (SELECT id, count(*) OVER () AS n {matches}) WHERE n = 1"), "1"),
    ];
    let plain = Sessions::new().await;
    for (subquery, right) in subqueries {
        let query = format!("SELECT count(*) FROM big WHERE EXISTS ({subquery})");
        check([(&query, None)]).await;
        assert_ne!(answer(&plain.theirs[0], &query).await.ok().as_deref(), Some(right), "{query}");
    }
}

#[tokio::test]
async fn leaf_expressions() {
    let events = "(SELECT id, k, named_struct('a', id) AS s FROM few LIMIT 9) t";
    check([
        (
            &format!("SELECT id, k, s['a'] FROM (SELECT t.id AS k, t.k AS id, s FROM {events}) WHERE id > 1"),
            Some("50 500 500"),
        ),
        (
            "SELECT count(*) FROM all_types e JOIN big ON coalesce(e.st.x, e.st.x + 1) + 1000 = big.id",
            Some("0"),
        ),
    ])
    .await;
}

#[tokio::test]
async fn ungrouped_aggregates() {
    let totals = "SELECT count(*) AS n FROM big";
    let none = format!("SELECT count(*) FROM ({totals}) WHERE (SELECT max(id) FROM few) = 0");
    check([(&none, Some("0"))]).await;
}

#[tokio::test]
async fn map_keys() {
    let count = |operator| {
        format!(
            "SELECT count(*) FROM (SELECT id, m FROM all_types {operator} SELECT id, m FROM all_types)"
        )
    };
    let all =
        rows(&session_of("all_types").await, "SELECT count(*) FROM all_types").await.remove(0);
    check([
        (&count("UNION"), Some(all.as_str())),
        (&count("INTERSECT"), Some(&all)),
        (&count("EXCEPT"), Some("0")),
    ])
    .await;
}

async fn session_of(case: &str) -> SessionContext {
    let ctx = session();
    register_table(&ctx, case, TableSource::path(fixture(case))).await.unwrap();
    ctx
}

#[tokio::test]
async fn coercion() {
    let price = "CAST('12345678901234560.25' AS DECIMAL(20, 2)) + id";
    let ids = |condition: String| format!("SELECT id FROM keyed WHERE {condition}");
    check([
        (&format!("SELECT ifnull({price}, 0) FROM few WHERE id = 2"), Some("12345678901234562.25")),
        ("SELECT arrow_typeof(nvl(day, DATE '2000-01-01')) FROM all_types LIMIT 1", Some("Date32")),
        (&ids(format!("u = '{UUID}'")), Some("1")),
        (&ids(format!("'{}' <> u", UUID.to_uppercase())), Some("2")),
        (&ids(format!("u IN ('{UUID}', NULL)")), Some("1")),
        (&ids(format!("u BETWEEN '{UUID}' AND '{UUID}'")), Some("1")),
        (&ids(format!("u IS DISTINCT FROM '{UUID}'")), Some("2")),
        (&ids(format!("u IN (SELECT '{UUID}')")), Some("1")),
        (&ids(format!("CAST(u AS VARCHAR) = '{UUID}'")), Some("1")),
        (&ids(format!("u <> ALL (SELECT '{UUID}')")), Some("2")),
        (&ids("u LIKE '7db42e4d-%'".to_owned()), Some("1")),
        (&format!("SELECT u = '{UUID}' FROM keyed ORDER BY id"), Some("true; false")),
        (&format!("SELECT id FROM keyed JOIN (VALUES ('{UUID}')) v(text) ON u = text"), Some("1")),
    ])
    .await;
}

#[tokio::test]
async fn far_timestamps() {
    let (none, end) =
        ("(SELECT nullif(ts, ts) AS ts FROM all_types LIMIT 1)", "9999-12-31T00:00:00");
    check([
        (&format!("SELECT coalesce(ts, TIMESTAMP '9999-12-31') FROM {none}"), Some(end)),
        (&format!("SELECT TRY_CAST('9999-12-31' AS TIMESTAMP) FROM {none}"), Some(end)),
        (&format!("SELECT coalesce(ts, DATE '9999-12-31') FROM {none}"), Some(end)),
        (&format!("SELECT ifnull(ts, TIMESTAMP '0001-01-01') FROM {none}"), Some("0001-01-01T00:00:00")),
        (&format!("SELECT lead(ts, 1, TIMESTAMP '9999-12-31') OVER (ORDER BY ts) FROM {none}"), Some(end)),
        (&format!("SELECT now() < coalesce(ts, TIMESTAMP '9999-12-31') FROM {none}"), Some("true")),
        (
            &format!("SELECT max(t) FROM (SELECT TIMESTAMP '9999-12-31' AS t UNION ALL SELECT ts FROM {none})"),
            Some(end),
        ),
        (
            &format!("SELECT max(t) FROM {none}, (VALUES (TIMESTAMP '2020-01-01'), (TIMESTAMP '9999-12-31')) v(t)"),
            Some(end),
        ),
    ])
    .await;
}

#[tokio::test]
async fn a_filter_a_view_and_a_prepared_statement_get_the_same_types() {
    let Sessions { ours, _folders, .. } = Sessions::new().await;
    let filtered = format!("SELECT id FROM changes(keyed, NULL, filter => 'u = ''{UUID}''')");
    assert_eq!(rows(&ours, &filtered).await, ["1"]);
    let end = "coalesce(nullif(ts, ts), TIMESTAMP ''9999-12-31'') = TIMESTAMP ''9999-12-31''";
    let open = format!("SELECT id FROM changes(all_types, NULL, net => true, filter => '{end}')");
    let expected = "SELECT id FROM all_types";
    assert_eq!(rows(&ours, &open).await, rows(&ours, expected).await);

    let price = "ifnull(CAST('12345678901234560.25' AS DECIMAL(20, 2)) + id, 0)";
    run(&ours, &format!("CREATE VIEW v AS SELECT {price} FROM few WHERE id = 2")).await;
    assert_eq!(rows(&ours, "SELECT * FROM v").await, ["12345678901234562.25"]);
    run(&ours, "PREPARE p AS SELECT TIMESTAMP '9999-12-31' FROM few WHERE id = $1").await;
    assert_eq!(rows(&ours, "EXECUTE p(2)").await, ["9999-12-31T00:00:00"]);

    let refusal = sql(&ours, "SELECT id FROM keyed WHERE u = '7db42e4d'").await.unwrap_err();
    assert!(refusal.to_string().contains("'7db42e4d' is compared with a uuid"), "{refusal}");
}

#[tokio::test]
async fn data_frames_are_mended_too() {
    let Sessions { ours, _folders, .. } = Sessions::new().await;
    let ids = async |name: &str| ours.table(name).await.unwrap().select_columns(&["id"]).unwrap();
    let result = async |frame: Result<DataFrame>| Outcome::of(frame.unwrap()).await.unwrap().rows();

    assert_eq!(result(ids("few").await.except(ids("holey").await)).await, ["1", "2", "500"]);
    let anti =
        ids("few").await.join(ids("holey").await, JoinType::LeftAnti, &["id"], &["id"], None);
    assert_eq!(result(anti).await, ["2", "500"]);
    let absent = not_in_subquery(col("id"), Arc::new(ids("holey").await.into_unoptimized_plan()));
    assert!(result(ids("big").await.filter(absent.and(col("id").gt(lit(97))))).await.is_empty());
    let keyed = ours.table("keyed").await.unwrap().filter(col("u").eq(lit(UUID))).unwrap();
    let price = lit(ScalarValue::Decimal128(Some(1234567890123456025), 20, 2)) + col("id");
    assert_eq!(result(keyed.select(vec![nvl(price, lit(0))])).await, ["12345678901234561.25"]);
}

#[tokio::test]
async fn from_first() {
    let Sessions { ours, theirs: [plain, _], _folders } = Sessions::new().await;
    assert_eq!(rows(&ours, "FROM (SELECT * FROM (FROM few) WHERE id = 2)").await, ["2 1"]);
    assert!(plain.sql("FROM few").await.unwrap().schema().fields().is_empty());
}

#[tokio::test]
async fn wrapped_providers_are_mended_and_every_query_on_request() {
    let Sessions { theirs: [plain, _], _folders, .. } = Sessions::new().await;
    ChangesExtension::for_every_query().register(&plain).unwrap();
    let mut sessions = vec![(plain, ["big".to_owned(), "few".to_owned()])];
    for wrapping in Wrapping::ALL {
        let call = |at: usize| format!("table_at('{}', 'main')", _folders.0[at].1.path());
        sessions.push((wrapping_session(wrapping), [call(0), call(1)]));
    }
    for (ctx, [big, few]) in sessions {
        let rest = format!("SELECT id FROM {few} EXCEPT ALL SELECT id FROM {big}");
        assert_eq!(rows(&ctx, &rest).await, ["1", "500"]);
        let new = format!(
            "SELECT c.id FROM {big} o RIGHT JOIN (SELECT id FROM {few} GROUP BY id HAVING sum(k) > 0) c \
             ON o.id = c.id WHERE o.id IS NULL"
        );
        assert_eq!(rows(&ctx, &new).await, ["500"]);
    }
}
