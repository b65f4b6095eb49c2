//! Rewrites that reorder their rows are compared by fingerprints, without holding them.

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionConfig;

use crate::harness::{Outcome, config, failure, run, session_with};
use crate::support::{Commit, Mode, TestTable, orders};

const ROWS: i64 = 40_000;
/// Far less than the table takes.
const POOL_BYTES: usize = 4 << 20;

/// A table whose last commit makes `change`, and shuffles the rows that it rewrites.
fn shuffled(operation: &str, change: impl FnOnce(&mut Commit)) -> TestTable {
    let mut table = TestTable::new(2, orders());
    table.layout.file_rows = 15_000;
    table.layout.row_group_rows = 2_000;
    let name = "'a name of some length, for the row numbered ' || i";
    table.append(&table.generate(0..ROWS, &["i", name, "'SE'", "0"]));
    table.layout.merge_files = true;
    table.layout.shuffle = Some(1);
    table.commit_as(Some(operation), change);
    table
}

fn updated(predicate: &str) -> TestTable {
    shuffled("overwrite", |commit| commit.update(Mode::CopyOnWrite, predicate, &[("amount", "1")]))
}

async fn last_commit(table: &TestTable, options: &str, config: SessionConfig) -> Outcome {
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(POOL_BYTES, 1.0);
    let feed = format!("changes('{}', 'main~1'{options})", table.path());
    let query = format!("SELECT _change_type, id, amount FROM {feed}");
    run(&session_with(config.with_batch_size(512), runtime), &query).await
}

#[tokio::test]
async fn a_few_changes_among_shuffled_rows_need_no_spill() {
    let found = last_commit(&updated("id IN (1, 20000, 39999)"), "", config()).await;
    let expected = [
        "DELETE 1 0",
        "DELETE 20000 0",
        "DELETE 39999 0",
        "INSERT 1 1",
        "INSERT 20000 1",
        "INSERT 39999 1",
    ];
    assert_eq!(found.rows(), expected);
    assert!(found.metric("rows_fingerprinted") > ROWS as usize);
    assert_eq!([found.metric("rows_cancelled"), found.metric("spill_count")], [79_994, 0]);
}

#[tokio::test]
async fn a_faithful_compaction_is_read_once() {
    let table = shuffled("replace", |commit| commit.rewrite_files(|_| true));
    let found = last_commit(&table, "", config()).await;
    let work = ["files_read", "rows_cancelled", "spill_count"].map(|name| found.metric(name));
    assert_eq!((found.row_count(), work), (0, [6, 80_000, 0]));
}

#[tokio::test]
async fn a_large_compaction_that_loses_a_row_shows_it() {
    let table = shuffled("replace", |commit| {
        commit.rewrite_files(|_| true);
        commit.delete(Mode::CopyOnWrite, "id = 7");
    });
    assert_eq!(last_commit(&table, "", config()).await.rows(), ["DELETE 7 0"]);
}

#[tokio::test]
async fn rows_without_a_twin_are_streamed() {
    let found = last_commit(&updated("id % 2 = 0"), "", config()).await;
    let rows = found.rows();
    let count = |label| rows.iter().filter(|row| row.starts_with(label)).count();
    assert_eq!(
        [count("DELETE"), count("INSERT"), found.metric("rows_cancelled")],
        [20_000, 20_000, 40_000]
    );
}

#[tokio::test]
async fn spills_are_compressed_as_the_session_asks() {
    let (table, mut spilled) = (updated("true"), vec![]);
    for codec in ["uncompressed", "zstd"] {
        let config = config().set_str("datafusion.execution.spill_compression", codec);
        let found = last_commit(&table, ", key => 'id'", config).await;
        assert_eq!(found.row_count(), 80_000);
        spilled.push(found.metric("spilled_bytes"));
    }
    assert!(0 < spilled[1] && spilled[1] < spilled[0] * 3 / 4, "{spilled:?}");
}

#[tokio::test]
async fn a_spill_that_fails_names_its_folder() {
    let (table, folder) = (updated("true"), tempfile::tempdir().unwrap());
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(POOL_BYTES, 1.0);
    let ctx =
        session_with(config().with_batch_size(512), runtime.with_temp_file_path(folder.path()));
    std::fs::remove_dir_all(folder.path()).unwrap();
    let query = format!("SELECT * FROM changes('{}', 'main~1', key => 'id')", table.path());
    let error = failure(&ctx, &query).await.to_string();
    assert!(error.contains(folder.path().to_str().unwrap()), "{error}");
}
