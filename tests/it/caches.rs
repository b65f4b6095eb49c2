//! A repeated query rereads no metadata, within the caches' budgets.

use std::fs;

use datafusion_iceberg_changes::{CacheBudgets, Caches};

use crate::harness::{NO_CACHES, Outcome, run, session, session_caching};
use crate::support::{Mode, TestTable, orders};

/// Three appends and a delete, and the query of its 31 changes.
fn table_and_query() -> (TestTable, String) {
    let mut table = TestTable::new(2, orders());
    for start in [0, 10, 20] {
        table.append(&table.generate(start..start + 10, &["i"]));
    }
    table.commit(|commit| commit.delete(Mode::MergeOnRead, "id = 5"));
    let query = format!("SELECT * FROM changes('{}', NULL)", table.path());
    (table, query)
}

fn reads(outcome: &Outcome) -> [usize; 2] {
    ["manifests_read", "footers_read"].map(|name| outcome.metric(name))
}

#[tokio::test]
async fn a_repeated_query_rereads_no_manifest_or_footer() {
    let ((table, query), ctx) = (table_and_query(), session());
    let first = run(&ctx, &query).await;
    assert_eq!((first.row_count(), reads(&first)), (31, [4, 4]));

    for path in table.stored_files().iter().filter(|path| path.ends_with(".avro")) {
        fs::remove_file(path).unwrap();
    }
    let second = run(&ctx, &query).await;
    assert_eq!((second.rows(), reads(&second)), (first.rows(), [0, 0]));
    assert!(second.metric("manifest_cache_hits") >= 4);
    assert!(second.metric("footer_cache_hits") >= 4);
}

#[tokio::test]
async fn a_new_commit_costs_only_its_own_metadata() {
    let ((mut table, query), ctx) = (table_and_query(), session());
    run(&ctx, &query).await;
    table.append(&table.generate(30..31, &["i"]));
    let later = run(&ctx, &query).await;
    assert_eq!((later.row_count(), reads(&later)), (32, [1, 1]));
}

#[tokio::test]
async fn a_cache_holds_nothing_beyond_its_budget() {
    let (_table, query) = table_and_query();
    let too_small = CacheBudgets { table_metadata: 9, manifest_lists: 9, manifests: 9, footers: 9 };
    for budgets in [NO_CACHES, too_small] {
        let ctx = session_caching(budgets);
        run(&ctx, &query).await;
        let again = run(&ctx, &query).await;
        assert_eq!(again.row_count(), 31);
        assert!(reads(&again).iter().all(|reads| *reads >= 4), "{:?}", reads(&again));
        assert_eq!(ctx.copied_config().get_extension::<Caches>().unwrap().bytes(), 0);
    }
}

#[tokio::test]
async fn each_cache_turns_off_alone() {
    let (_table, query) = table_and_query();
    let ctx = session_caching(CacheBudgets { footers: 0, ..CacheBudgets::default() });
    run(&ctx, &query).await;
    let [manifests, footers] = reads(&run(&ctx, &query).await);
    assert!(manifests == 0 && footers >= 4, "{manifests} manifests, {footers} footers");
}

#[tokio::test]
async fn a_manifest_cached_for_one_filter_serves_another() {
    let ((_table, query), ctx) = (table_and_query(), session());
    for (predicate, rows) in
        [("id >= 20", 10), ("amount IS NULL", 31), ("id < 10", 11), ("true", 31)]
    {
        let found = run(&ctx, &format!("{query} WHERE {predicate}")).await;
        assert_eq!(found.row_count(), rows, "{predicate}");
    }
}

/// `v2.metadata.json` is the one kind of location that a new table uses again.
#[tokio::test]
async fn a_table_created_again_in_the_same_folder_is_read_afresh() {
    let (folder, ctx) = (tempfile::tempdir().unwrap(), session());
    let path = folder.path().join("table");
    for id in [1, 2] {
        let mut table = TestTable::create_in(&path, 2, orders());
        table.append(&table.generate(id..id + 1, &["i"]));
        let found = run(&ctx, &format!("SELECT id FROM changes('{}', NULL)", table.path())).await;
        assert_eq!(found.rows(), [id.to_string()]);
        fs::remove_dir_all(&path).unwrap();
    }
}
