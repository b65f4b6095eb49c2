//! Rewrites are compared by their pages' bytes where they keep them, and by fingerprints where
//! they reorder their rows.

use arrow::array::UInt32Array;
use arrow::compute::take_record_batch;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionConfig;
use itertools::Itertools;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use crate::harness::{Outcome, config, failure, run, seeds, session_with};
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
async fn a_shuffle_into_many_files_loses_no_row_and_reads_few_new_pages_again() {
    let mut table = TestTable::new(2, orders());
    (table.layout.file_rows, table.layout.page_rows) = (20_000, 500);
    table.layout.dictionaries = false;
    // In the first file each row has a twin, so that a change leaves a copy behind.
    let id = "CASE WHEN i < 20000 THEN i / 2 ELSE i END";
    let name = &format!("'a name of some length, for the row numbered ' || {id}");
    table.append(&table.generate(0..160_000, &[id, name, "'SE'", "0"]));
    let raised = "CASE WHEN i % 500 = 7 THEN 1 ELSE 0 END";
    let rows = table.generate(0..160_000, &[id, name, "'SE'", raised]);
    let mut order = (0..160_000u32).collect_vec();
    order.shuffle(&mut StdRng::seed_from_u64(1));
    let rows = take_record_batch(&rows, &UInt32Array::from(order)).unwrap();
    table.commit(|commit| {
        commit.remove_files(|_| true);
        commit.add(&rows);
    });
    let read = async |window: &str| {
        let runtime = RuntimeEnvBuilder::new().with_memory_limit(32 << 20, 1.0);
        let feed = format!("changes('{}', {window})", table.path());
        let query = format!("SELECT _change_type, id, amount, length(name) > 0 FROM {feed}");
        run(&session_with(config().with_batch_size(256), runtime), &query).await
    };
    let (found, one_side) = (read("'main~1'").await, read("NULL, net => true").await);
    let changes = (7..160_000).step_by(500).flat_map(|i| {
        let id = if i < 20_000 { i / 2 } else { i };
        [format!("DELETE {id} 0 true"), format!("INSERT {id} 1 true")]
    });
    assert_eq!(found.rows(), changes.sorted().collect_vec());
    assert_eq!(found.metric("rows_cancelled"), 2 * (160_000 - 320));
    let (read, one_side) = (found.metric("bytes_read"), one_side.metric("bytes_read"));
    assert!(read < one_side * 7 / 2, "{read} bytes, where one side has {one_side}");
}

#[tokio::test]
async fn a_shuffle_into_one_file_loses_no_row_of_either_side() {
    let mut table = shuffled("replace", |commit| commit.rewrite_files(|_| true));
    table.layout.file_rows = ROWS as usize;
    table.layout.shuffle = Some(2);
    table.commit(|commit| {
        commit.rewrite_files(|_| true);
        commit.update(Mode::CopyOnWrite, "id IN (1, 39999)", &[("amount", "1")]);
    });
    assert_eq!(table.files().len(), 1);
    let found = last_commit(&table, "", config()).await;
    assert_eq!(found.rows(), ["DELETE 1 0", "DELETE 39999 0", "INSERT 1 1", "INSERT 39999 1"]);
    assert_eq!(found.metric("rows_cancelled"), 79_996);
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

/// A table whose last commit makes `change` to files that keep their order, in pages of 500 rows.
fn in_order(version: u8, change: impl FnOnce(&mut Commit)) -> TestTable {
    let mut table = TestTable::new(version, orders());
    table.layout.file_rows = 5_000;
    table.layout.page_rows = 500;
    table.layout.dictionaries = false;
    let name = "'a name of some length, for the row numbered ' || i";
    table.append(&table.generate(0..10_000, &["i", name, "'SE'", "0"]));
    table.commit(change);
    table
}

#[tokio::test]
async fn an_update_in_place_decodes_only_what_changed() {
    for version in [2, 3] {
        let table = in_order(version, |commit| {
            commit.update(Mode::CopyOnWrite, "id IN (3, 4999, 7000)", &[("amount", "1")]);
        });
        let found = last_commit(&table, "", config()).await;
        let sides = ["DELETE 3 0", "DELETE 4999 0", "DELETE 7000 0"].into_iter();
        let expected = sides.chain(["INSERT 3 1", "INSERT 4999 1", "INSERT 7000 1"]);
        assert_eq!(found.rows(), expected.collect::<Vec<_>>());
        assert_eq!(found.metric("rows_cancelled"), 19_994);
        assert_eq!(found.metric("rows_in_equal_pages"), 10_000);
    }
}

#[tokio::test]
async fn equal_pages_end_where_a_row_was_deleted_or_a_large_column_changed() {
    let table = in_order(2, |commit| commit.delete(Mode::CopyOnWrite, "id = 1700"));
    let found = last_commit(&table, "", config()).await;
    assert_eq!(found.rows(), ["DELETE 1700 0"]);
    assert_eq!(found.metric("rows_in_equal_pages"), 1_500);

    let same_length = "'A name of some length, for the row numbered 1700'";
    let table = in_order(2, |commit| {
        commit.update(Mode::CopyOnWrite, "id = 1700", &[("name", same_length)]);
    });
    let found = last_commit(&table, "", config()).await;
    assert_eq!(found.rows(), ["DELETE 1700 0", "INSERT 1700 0"]);
    assert_eq!(found.metric("rows_in_equal_pages"), 4_500);
}

#[tokio::test]
async fn equal_pages_of_other_dictionaries_are_not_equal_rows() {
    let mut table = TestTable::new(2, orders());
    table.append(&table.generate(0..2_000, &["0", "repeat('a', 1000)", "'SE'", "0"]));
    let name = "repeat('b', 1000)";
    table.commit(|commit| commit.update(Mode::CopyOnWrite, "true", &[("name", name)]));
    assert_eq!(last_commit(&table, "", config()).await.row_count(), 4_000);
}

#[tokio::test]
async fn equal_pages_change_no_row_of_any_columns() {
    const COLUMNS: [&str; 4] = ["id", "name", "country", "amount"];
    let mut in_equal_pages = 0;
    for seed in seeds(0..24) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut table = TestTable::new(*[2, 3].choose(rng).unwrap(), orders());
        table.layout.file_rows = *[100, 200].choose(rng).unwrap();
        table.layout.row_group_rows = *[50, 200].choose(rng).unwrap();
        table.layout.page_rows = 10;
        table.layout.dictionaries = rng.random();
        table.layout.merge_files = rng.random();
        table.append(&table.generate(0..200, &["i", "'name ' || (i % 70)", "'SE'", "i % 9"]));
        let dead = format!("id % 50 = {}", rng.random_range(0..100));
        table.commit(|commit| commit.delete(Mode::MergeOnRead, &dead));
        let edits = [("id", "-id"), ("name", "'NAME 10'"), ("country", "'NO'"), ("amount", "NULL")];
        let (edit, rows) = (*edits.choose(rng).unwrap(), rng.random_range(1..90));
        table.commit(|c| c.update(Mode::CopyOnWrite, &format!("id % 90 = {rows}"), &[edit]));

        let columns = COLUMNS.iter().filter(|name| **name == edit.0 || rng.random()).join(", ");
        let query =
            format!("SELECT * FROM changes('{}', 'main~1', columns => '{columns}')", table.path());
        // Files of less than a batch are compared row by row.
        let in_batches_of = async |rows| {
            let ctx = session_with(config().with_batch_size(rows), RuntimeEnvBuilder::new());
            run(&ctx, &query).await
        };
        let (found, expected) = (in_batches_of(16).await, in_batches_of(1000).await);
        assert_eq!(found.rows(), expected.rows(), "seed {seed}");
        in_equal_pages += found.metric("rows_in_equal_pages");
    }
    assert!(in_equal_pages > 1000, "{in_equal_pages}");
}
