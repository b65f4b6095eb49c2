//! Whatever grows with the data comes from DataFusion's pool, and spills when that is full.

use std::fs;
use std::path::Path;

use datafusion::error::DataFusionError;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;
use futures::StreamExt;
use iceberg::spec::PrimitiveType::Long;

use crate::harness::{assert_pool_empties, config, failure, run, session, session_with};
use crate::support::{Mode, Scope, TestTable, orders, primitive_schema};

const ROWS: i64 = 60_000;
const POOL_BYTES: usize = 2 << 20;

fn limited(runtime: RuntimeEnvBuilder, bytes: usize) -> SessionContext {
    session_with(config().with_batch_size(512), runtime.with_memory_limit(bytes, 1.0))
}

/// A table several times the pool, whose last commit shuffles and updates its rows.
fn shuffled() -> TestTable {
    let mut table = TestTable::new(2, orders());
    table.layout.file_rows = 20_000;
    table.layout.row_group_rows = 2_000;
    let name = "'a name of some length, for the row numbered ' || i";
    table.append(&table.generate(0..ROWS, &["i", name, "'SE'", "0"]));
    table.layout.merge_files = true;
    table.layout.shuffle = Some(1);
    table.commit(|commit| commit.update(Mode::CopyOnWrite, "true", &[("amount", "1")]));
    table
}

/// The count, id sum and amount sum of each label in the last commit, which must spill.
async fn summary(table: &TestTable, options: &str) -> Vec<String> {
    let ctx = limited(RuntimeEnvBuilder::new(), POOL_BYTES);
    let feed = format!("SELECT * FROM changes('{}', 'main~1'{options})", table.path());
    let outcome = run(&ctx, &feed).await;
    assert!(outcome.metric("spill_count") > 0 && outcome.metric("spilled_bytes") > 0);
    assert_pool_empties(&ctx).await;

    let totals = SessionContext::new();
    totals
        .register_table("feed", totals.read_batches(outcome.batches).unwrap().into_view())
        .unwrap();
    let query = "SELECT _change_type, count(*), sum(id), sum(amount) FROM feed GROUP BY 1";
    run(&totals, query).await.rows()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn pairing_spills() {
    let ids = ROWS * (ROWS - 1) / 2;
    assert_eq!(
        summary(&shuffled(), ", key => 'id'").await,
        [format!("UPDATE_AFTER {ROWS} {ids} {ROWS}"), format!("UPDATE_BEFORE {ROWS} {ids} 0")]
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn pairing_spills_a_row_once_whatever_becomes_of_it() {
    let mut table = shuffled();
    table.commit(|commit| {
        let changes = [("id", "CASE WHEN id % 4 = 1 THEN -id ELSE id END"), ("amount", "2")];
        commit.update(Mode::CopyOnWrite, "id % 4 > 0", &changes);
    });
    let ctx = limited(RuntimeEnvBuilder::new(), POOL_BYTES);
    let feed = format!("SELECT * FROM changes('{}', 'main~1', key => 'id')", table.path());
    let spilled = run(&ctx, &feed).await.metric("spilled_bytes");
    // A row takes about 80 bytes, and its batch's header adds to that.
    assert!(spilled < 2 * ROWS as usize * 130, "{spilled}");

    let ids = |rest: i64| (rest..ROWS).step_by(4).sum::<i64>();
    let (moved, updated) = (ids(1), ids(2) + ids(3));
    assert_eq!(
        summary(&table, ", key => 'id'").await,
        [
            format!("DELETE 15000 {moved} 15000"),
            format!("INSERT 15000 -{moved} 30000"),
            format!("UPDATE_AFTER 30000 {updated} 60000"),
            format!("UPDATE_BEFORE 30000 {updated} 30000"),
        ]
    );
}

#[tokio::test]
async fn the_events_of_a_wide_table_spill() {
    let names: Vec<_> = (0..200).map(|at| format!("c{at}")).collect();
    let mut table = TestTable::new(2, primitive_schema(names.iter().map(|name| (&**name, Long))));
    table.append(&table.generate(0..3_000, &["i"; 200]));
    table.commit(|commit| commit.update(Mode::CopyOnWrite, "true", &[("c1", "-1")]));
    let ctx = limited(RuntimeEnvBuilder::new(), 16 << 20);
    let events = format!("change_events('{}', 'main~1', key => 'c0')", table.path());
    let query = format!("SELECT op, count(*), sum(before.c1 + after.c1) FROM {events} GROUP BY 1");
    let found = run(&ctx, &query).await;
    assert_eq!(found.rows(), [format!("update 3000 {}", 3_000 * 2_999 / 2 - 3_000)]);
    assert!(found.metric("spill_count") > 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn equality_keys_spill() {
    let mut table = TestTable::new(2, orders());
    table.layout.row_group_rows = 10_000;
    table.append(&table.generate(0..1_000, &["i * 401", "'n'", "'SE'", "1"]));
    let even_keys = table.generate(0..300_000, &["i * 2"]);
    table.commit(|commit| commit.delete_keys(Scope::Global, &["id"], &even_keys));
    let ids: i64 = (0..1_000).step_by(2).map(|i| i * 401).sum();
    assert_eq!(summary(&table, "").await, [format!("DELETE 500 {ids} 500")]);
}

#[tokio::test]
async fn a_limit_that_cannot_be_met_is_datafusions_resource_error() {
    let table = shuffled();
    let query = format!("SELECT * FROM changes('{}', 'main~1', key => 'id')", table.path());
    let no_disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    for ctx in [
        limited(RuntimeEnvBuilder::new(), 1_000),
        limited(RuntimeEnvBuilder::new().with_disk_manager_builder(no_disk), POOL_BYTES),
    ] {
        let error = failure(&ctx, &query).await;
        assert!(matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)), "{error:?}");
    }
}

#[tokio::test]
async fn dropping_a_stream_frees_the_pool_and_removes_spill_files() {
    let (table, spills) = (shuffled(), tempfile::tempdir().unwrap());
    let ctx = limited(RuntimeEnvBuilder::new().with_temp_file_path(spills.path()), POOL_BYTES);
    let query = format!("SELECT * FROM changes('{}', 'main~1', key => 'id')", table.path());
    let mut stream = ctx.sql(&query).await.unwrap().execute_stream().await.unwrap();
    stream.next().await.unwrap().unwrap();
    assert!(count_files(spills.path()) > 0);

    drop(stream);
    // Aborted tasks let go when the runtime next reaches them.
    let held = || (count_files(spills.path()), ctx.runtime_env().memory_pool.reserved());
    for _ in 0..1_000 {
        if held() == (0, 0) {
            break;
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    assert_eq!(held(), (0, 0));
}

fn count_files(folder: &Path) -> usize {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| if path.is_dir() { count_files(&path) } else { 1 }).sum()
}

#[tokio::test]
async fn history_spills_however_many_versions_end() {
    let (table, ctx) = (shuffled(), limited(RuntimeEnvBuilder::new(), POOL_BYTES));
    for from in ["NULL", "'main~1'"] {
        let versions = format!("history('{}', {from}, key => 'id')", table.path());
        let query = format!("SELECT _is_current, count(*), sum(amount) FROM {versions} GROUP BY 1");
        let expected = [format!("false {ROWS} 0"), format!("true {ROWS} {ROWS}")];
        assert_eq!(run(&ctx, &query).await.rows(), expected);
        assert_pool_empties(&ctx).await;
    }
}

#[tokio::test]
async fn the_rows_of_a_small_file_take_little_memory() {
    let mut table = TestTable::new(2, orders());
    table.append(&table.generate(0..1, &["i", "'n'", "'SE'", "0"]));
    let query = format!("SELECT * FROM changes('{}', NULL)", table.path());
    let batches = run(&session(), &query).await.batches;
    assert!(batches[0].get_array_memory_size() < 8 << 10);
}
