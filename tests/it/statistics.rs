//! What manifests say of a file may save work, but only the data decides the rows.

use iceberg::spec::{Datum, Literal, Struct, Transform};

use crate::harness::{rows, session};
use crate::support::{Commit, Mode, Scope, TestTable, orders};

/// Makes the files so far claim to hold just the id 1000, and no row at all.
fn misdescribe(commit: &mut Commit) {
    commit.edit_entries(|entry| {
        let bounds = || [(1, Datum::long(1000))].into();
        entry.lower_bounds(bounds()).upper_bounds(bounds()).record_count(0);
    });
}

/// The ids 0 to 4, in a file that its manifest describes wrongly.
fn misdescribed_table() -> TestTable {
    let mut table = TestTable::new(2, orders());
    let rows = table.generate(0..5, &["i", "'n'", "'SE'", "0"]);
    table.commit(|commit| {
        commit.add(&rows);
        misdescribe(commit);
    });
    table
}

async fn last_commit(table: &TestTable, options: &str, predicate: &str) -> Vec<String> {
    let feed = format!("changes('{}', 'main~1'{options})", table.path());
    rows(&session(), &format!("SELECT _change_type, id FROM {feed} WHERE {predicate}")).await
}

#[tokio::test]
async fn a_rewrite_is_compared_whatever_its_bounds_say() {
    let mut table = misdescribed_table();
    table.commit(|commit| commit.update(Mode::CopyOnWrite, "id = 2", &[("amount", "1")]));
    for (options, predicate) in [("", "true"), ("", "id < 4"), (", filter => 'id < 4'", "true")] {
        assert_eq!(last_commit(&table, options, predicate).await, ["DELETE 2", "INSERT 2"]);
    }
}

#[tokio::test]
async fn a_rewrite_is_compared_whatever_its_partition_says() {
    let mut table = TestTable::new(2, orders());
    table.partition_by(&[("id", Transform::Truncate(100))]);
    let rows = table.generate(0..5, &["i"]);
    table.commit(|commit| {
        commit.add(&rows);
        commit.edit_entries(|entry| {
            entry.partition(Struct::from_iter([Some(Literal::long(700))]));
        });
    });
    table.commit(|commit| commit.delete(Mode::CopyOnWrite, "id = 2"));
    assert_eq!(last_commit(&table, "", "true").await, ["DELETE 2"]);
}

#[tokio::test]
async fn deletes_reach_rows_that_bounds_and_counts_leave_out() {
    let mut table = misdescribed_table();
    table.commit(|commit| commit.delete(Mode::MergeOnRead, "id = 4"));
    assert_eq!(last_commit(&table, "", "id = 4").await, ["DELETE 4"]);

    let keys = table.generate(1..3, &["i"]);
    table.commit(|commit| {
        commit.delete_keys(Scope::Global, &["id"], &keys);
        commit.edit_entries(|entry| {
            entry
                .lower_bounds([(1, Datum::long(-9))].into())
                .upper_bounds([(1, Datum::long(-9))].into());
        });
    });
    for options in ["", ", deletes => 'keys'"] {
        assert_eq!(last_commit(&table, options, "id > 0").await, ["DELETE 1", "DELETE 2"]);
    }
}

#[tokio::test]
async fn a_count_is_of_the_rows_in_the_files() {
    let table = misdescribed_table();
    let query = format!("SELECT count(*) FROM changes('{}', NULL)", table.path());
    assert_eq!(rows(&session(), &query).await, ["5"]);
}

#[tokio::test]
async fn a_compaction_that_changes_rows_is_read() {
    let mut table = TestTable::new(2, orders());
    table.append(&table.generate(0..5, &["i", "'n'", "'SE'", "0"]));
    let trust = ", compactions => 'trust'";

    table.commit_as(Some("replace"), |commit| commit.delete(Mode::CopyOnWrite, "id = 1"));
    assert_eq!(last_commit(&table, "", "true").await, ["DELETE 1"]);
    assert_eq!(last_commit(&table, trust, "true").await, ["DELETE 1"]);

    let edit = |commit: &mut Commit| commit.update(Mode::CopyOnWrite, "id = 2", &[("amount", "1")]);
    table.commit_as(Some("replace"), edit);
    assert_eq!(last_commit(&table, "", "true").await, ["DELETE 2", "INSERT 2"]);
    assert!(last_commit(&table, trust, "true").await.is_empty());

    table.commit_as(Some("replace"), |commit| commit.delete(Mode::MergeOnRead, "id = 3"));
    assert_eq!(last_commit(&table, trust, "true").await, ["DELETE 3"]);
}
