//! A join or a window that does not fit its pool gives the rows of DataFusion's own.

use std::sync::Arc;

use datafusion::error::DataFusionError;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_iceberg_changes::{ChangesExtension, TableSource, register_table};
use futures::future::join_all;
use itertools::iproduct;

use crate::harness::{assert_pool_empties, config, failure, rows, run, session_with};
use crate::support::{Mode, TestTable, lines, orders};

const POOL_BYTES: usize = 3 << 20;

/// Each side is twice the pool, and its rows of the key 0, and those without one, each outweigh a bucket's room.
const TABLES: [&str; 2] = [
    "CREATE TABLE l AS SELECT value AS id, CASE value % 5 WHEN 0 THEN 0 WHEN 1 THEN NULL ELSE value / 2 END AS k, \
        repeat(chr(97 + CAST(value % 7 AS int)), 100000) AS pad FROM range(60)",
    "CREATE TABLE r AS SELECT value AS id, CASE value % 6 WHEN 0 THEN 0 WHEN 1 THEN NULL ELSE value / 3 END AS k, \
        arrow_cast(repeat(chr(97 + CAST(value % 4 AS int)), 100000), 'Utf8View') AS pad FROM range(66)",
];

/// A session without spilling joins or a limit, and one with both.
async fn sessions(config: SessionConfig, runtime: RuntimeEnvBuilder) -> [SessionContext; 2] {
    let config = config.with_batch_size(4).with_sort_spill_reservation_bytes(64 << 10);
    let plain = SessionContext::new_with_config(config.clone());
    ChangesExtension::for_every_query().register(&plain).unwrap();
    let runtime = runtime.with_memory_limit(POOL_BYTES, 1.0).build_arc().unwrap();
    let limited = SessionContext::new_with_config_rt(config, runtime);
    ChangesExtension::for_every_query().with_spilling().register(&limited).unwrap();
    for (statement, name) in TABLES.into_iter().zip(["l", "r"]) {
        run(&plain, statement).await;
        limited.register_table(name, plain.table_provider(name).await.unwrap()).unwrap();
    }
    [plain, limited]
}

fn spills(plan: &Arc<dyn ExecutionPlan>) -> usize {
    let own = plan.metrics().filter(|_| plan.name() == "SpillingJoinExec");
    own.and_then(|metrics| metrics.spill_count()).unwrap_or(0)
        + plan.children().into_iter().map(spills).sum::<usize>()
}

/// With so many partitions, and either one build side for all or one for each.
fn partitioned(partitions: usize, shares_build_side: bool) -> SessionConfig {
    let mut config = config().with_target_partitions(partitions);
    let (optimizer, most) =
        (&mut config.options_mut().optimizer, if shares_build_side { usize::MAX } else { 0 });
    optimizer.hash_join_single_partition_threshold = most;
    optimizer.hash_join_single_partition_threshold_rows = most;
    config
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_kind_of_join_spills_whatever_its_keys() {
    // The last condition takes both sides' text into the join.
    let ons = ["l.k = r.k", "(l.k IS NOT DISTINCT FROM r.k)", "l.id - r.id BETWEEN 8 AND 9"]
        .map(|on| format!("{on} AND l.pad > r.pad"));
    let queries = [
        "SELECT l.id, r.id FROM l JOIN r ON MATCH",
        "SELECT r.id, l.id FROM l LEFT JOIN r ON MATCH",
        "SELECT l.id, r.id FROM l RIGHT JOIN r ON MATCH",
        "SELECT r.id, l.k, l.id FROM l FULL JOIN r ON MATCH",
        "SELECT count(*) FROM l FULL JOIN r ON MATCH",
        "SELECT id FROM l WHERE EXISTS (SELECT 1 FROM r WHERE MATCH)",
        "SELECT id FROM r WHERE EXISTS (SELECT 1 FROM l WHERE MATCH)",
        "SELECT id FROM l WHERE NOT EXISTS (SELECT 1 FROM r WHERE MATCH)",
        "SELECT id FROM r WHERE NOT EXISTS (SELECT 1 FROM l WHERE MATCH)",
        "SELECT id FROM l WHERE id = 1 OR EXISTS (SELECT 1 FROM r WHERE MATCH)",
        "SELECT id FROM r WHERE id = 1 OR EXISTS (SELECT 1 FROM l WHERE MATCH)",
    ];
    for (partitions, shares_build_side) in [(1, true), (3, true), (3, false)] {
        let [plain, limited] =
            sessions(partitioned(partitions, shares_build_side), Default::default()).await;
        for (query, on) in iproduct!(queries, &ons) {
            let query = query.replace("MATCH", on);
            let outcome = run(&limited, &query).await;
            assert_eq!(outcome.rows(), rows(&plain, &query).await, "{}", outcome.explain());
            assert!(outcome.row_count() > 0 && spills(&outcome.plan) > 0, "{}", outcome.explain());
        }
        assert_pool_empties(&limited).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_cross_join_spills() {
    let [plain, limited] = sessions(partitioned(3, true), Default::default()).await;
    let query =
        "SELECT l.id, r.id, ascii(l.pad), ascii(r.pad) FROM l, r WHERE l.id < 30 AND r.id < 30";
    let outcome = run(&limited, query).await;
    assert!(spills(&outcome.plan) > 0, "{}", outcome.explain());
    assert_eq!(outcome.rows(), rows(&plain, query).await);
}

/// A partition of the outer join that has no keys drops its partition of the inner one unread.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_partition_waits_for_one_that_was_dropped() {
    let mut table = TestTable::new(2, orders());
    table.layout.file_rows = 500;
    table.append(&table.generate(0..2_000, &["i", "'n' || i", "'SE'", "1"]));
    let ctx = SessionContext::new_with_config(partitioned(4, false).with_batch_size(64));
    ChangesExtension::new().with_spilling().register(&ctx).unwrap();
    register_table(&ctx, "t", TableSource::path(table.path())).await.unwrap();
    let query = "SELECT b.id, c.name FROM t b JOIN t c ON b.id = c.id \
                 WHERE b.id IN (SELECT id FROM t WHERE name = 'n7')";
    for _ in 0..10 {
        let found = tokio::time::timeout(std::time::Duration::from_secs(60), rows(&ctx, query));
        assert_eq!(found.await.unwrap(), ["7 n7"]);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn one_null_in_a_subquery_still_rules_out_all_rows() {
    let [plain, limited] = sessions(config(), Default::default()).await;
    for (others, has_rows) in [("k IS NOT NULL", true), ("true", false), ("id < 0", true)] {
        let query =
            format!("SELECT id, ascii(pad) FROM l WHERE k NOT IN (SELECT k FROM r WHERE {others})");
        let found = rows(&limited, &query).await;
        assert_eq!(found, rows(&plain, &query).await);
        assert_eq!(!found.is_empty(), has_rows, "{query}");
    }
}

#[tokio::test]
async fn the_order_and_the_limit_that_the_optimizer_relied_on_hold() {
    let [plain, limited] = sessions(partitioned(1, true), Default::default()).await;
    let join = "SELECT value, ascii(pad) FROM l JOIN range(100000) ON value = id";
    for query in [format!("{join} ORDER BY value"), format!("{join} ORDER BY value LIMIT 7")] {
        let outcome = run(&limited, &query).await;
        assert!(spills(&outcome.plan) > 0, "{}", outcome.explain());
        assert_eq!(lines(&outcome.batches), lines(&run(&plain, &query).await.batches));
    }
    assert_eq!(run(&limited, &format!("{join} LIMIT 7")).await.row_count(), 7);
}

#[tokio::test]
async fn a_recursion_runs_its_join_again() {
    let [plain, limited] = sessions(config(), Default::default()).await;
    let query = "WITH RECURSIVE t AS (SELECT 1 AS n UNION ALL \
                 SELECT n + ascii(pad) - 90 FROM l JOIN t ON n = id) SELECT * FROM t";
    let found = rows(&limited, query).await;
    assert!(found.len() > 3);
    assert_eq!(found, rows(&plain, query).await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn many_joins_share_one_pool() {
    let [plain, limited] = sessions(partitioned(1, true), Default::default()).await;
    let query = "SELECT l.id, ascii(l.pad), ascii(r.pad) FROM l JOIN r USING (id)";
    let expected = rows(&plain, query).await;
    for found in join_all((0..20).map(|_| rows(&limited, query))).await {
        assert_eq!(found, expected);
    }
    assert_pool_empties(&limited).await;
}

#[tokio::test]
async fn without_a_disk_it_is_datafusions_resource_error() {
    let no_disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    let runtime = RuntimeEnvBuilder::new().with_disk_manager_builder(no_disk);
    let [_, limited] = sessions(config(), runtime).await;
    let error = failure(&limited, "SELECT l.pad, r.pad FROM l JOIN r USING (id)").await;
    assert!(matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)), "{error:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_views_joins_spill_in_any_session() {
    let mut table = TestTable::new(2, orders());
    table.layout.row_group_rows = 100;
    table.append(&table.generate(0..3_000, &["i", "i || repeat('n', 3000)", "'SE'", "1"]));
    table.commit(|commit| commit.update(Mode::MergeOnRead, "id = 7", &[("amount", "2")]));
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(2 * POOL_BYTES, 1.0);
    let ctx = session_with(config().with_batch_size(64), runtime);
    register_table(&ctx, "t", TableSource::path(table.path())).await.unwrap();
    let view =
        "SELECT count(*) AS n, sum(a.amount * b.amount) FROM t a JOIN t b ON a.name = b.name";
    run(&ctx, &format!("CREATE VIEW v AS {view}")).await;
    for (from, expected) in
        [("NULL", vec!["3000 3003"]), ("'main~1'", vec!["3000 3000", "3000 3003"])]
    {
        let feed = format!("changes('v', {from})");
        let found = run(&ctx, &format!("SELECT * FROM {feed}")).await.batches;
        let values: Vec<_> = found.iter().map(|batch| batch.project(&[0, 1]).unwrap()).collect();
        assert_eq!(lines(&values), expected);
    }
    assert_pool_empties(&ctx).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_window_takes_a_few_partitions_at_a_time() {
    let [plain, limited] = sessions(config(), Default::default()).await;
    let query = "SELECT value, sum(value) OVER w, ntile(3) OVER (w ORDER BY value), count(*) OVER () \
                 FROM (SELECT value, nullif(CAST(sqrt(value) AS int), 9) AS a, value % 2 AS b FROM range(300)) \
                 WINDOW w AS (PARTITION BY a, b)";
    let outcome = run(&limited, query).await;
    assert!(outcome.explain().contains("ChunkedWindowAggExec"), "{}", outcome.explain());
    assert_eq!(outcome.rows(), rows(&plain, query).await);
}

#[tokio::test]
async fn a_join_that_fits_still_gives_its_keys_to_a_feed() {
    let mut table = TestTable::new(2, orders());
    table.layout.file_rows = 100;
    table.append(&table.generate(0..2_000, &["i", "'n'", "'SE'", "1"]));
    let ctx = SessionContext::new_with_config(config());
    ChangesExtension::new().with_paths(true).with_spilling().register(&ctx).unwrap();
    let feed = format!("changes('{}', NULL)", table.path());
    let query = format!("SELECT id FROM (VALUES (5), (7)) v(k) JOIN {feed} ON id = k");
    let outcome = run(&ctx, &query).await;
    assert!(outcome.explain().contains("SpillingHashJoinExec"), "{}", outcome.explain());
    assert_eq!((outcome.rows().join(" "), outcome.metric("files_read")), ("5 7".to_owned(), 1));
}
