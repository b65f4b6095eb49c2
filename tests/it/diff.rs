//! `diff()` on tables that sqllogictest has no fixture for.

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{TableSource, register_table};
use iceberg::spec::Datum;
use iceberg::spec::PrimitiveType::{Long, String as Text};
use serde_json::json;

use crate::harness::{assert_pool_empties, config, rows, run, session, session_with};
use crate::support::{Mode, TestTable, orders, primitive_schema};

async fn with_sides(ctx: SessionContext, a: &TestTable, b: &TestTable) -> SessionContext {
    for (name, table) in [("a", a), ("b", b)] {
        register_table(&ctx, name, TableSource::path(table.path())).await.unwrap();
    }
    ctx
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn large_tables_in_other_orders_hold_only_what_differs() {
    let schema = || primitive_schema([("id", Long), ("text", Text)]);
    let (mut a, mut b) = (TestTable::new(2, schema()), TestTable::new(3, schema()));
    let values = ["i", "repeat(CAST(i AS VARCHAR), 40)"];
    for part in 0..6 {
        a.append(&a.generate(part * 10_000..(part + 1) * 10_000, &values));
    }
    for part in [2, 0, 1] {
        b.append(&b.generate(part * 20_000..(part + 1) * 20_000, &values));
    }
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(256 << 20, 1.0);
    let ctx = with_sides(session_with(config(), runtime), &a, &b).await;
    let query = "SELECT _change_type, id FROM diff(a, b, key => 'id')";
    let equal = run(&ctx, query).await;
    assert_eq!((equal.row_count(), equal.metric("files_read")), (0, 9));

    b.commit(|commit| commit.update(Mode::MergeOnRead, "id = 31234", &[("text", "NULL")]));
    b.commit(|commit| commit.delete(Mode::CopyOnWrite, "id = 7"));
    b.append(&b.generate(59_999..60_000, &values));
    let other = run(&ctx, query).await;
    let changes = ["DELETE 7", "INSERT 59999", "UPDATE_AFTER 31234", "UPDATE_BEFORE 31234"];
    assert_eq!(other.rows(), changes);
    assert_eq!((other.metric("rows_cancelled"), other.metric("spill_count")), (119_996, 0));
    assert!(other.metric("files_read") > 12, "they were not read again");
    drop((equal, other));
    assert_pool_empties(&ctx).await;
}

#[tokio::test]
async fn a_filter_loses_no_delete_to_a_manifests_wrong_bounds() {
    let (mut a, b) = (TestTable::new(2, orders()), TestTable::new(2, orders()));
    let ada = a.batch(json!([[1, "Ada", "SE", 10]]));
    a.commit(|commit| {
        commit.add(&ada);
        let wrong = || [(1, Datum::long(5))].into();
        commit.edit_entries(|entry| _ = entry.lower_bounds(wrong()).upper_bounds(wrong()));
    });
    let ctx = with_sides(session(), &a, &b).await;
    let query = "SELECT _change_type, id FROM diff(a, b, filter => 'id = 1')";
    assert_eq!(rows(&ctx, query).await, ["DELETE 1"]);
}

#[tokio::test]
async fn a_kept_diff_sees_new_commits() {
    let (a, mut b) = (TestTable::new(2, orders()), TestTable::new(2, orders()));
    let ctx = with_sides(session(), &a, &b).await;
    run(&ctx, "CREATE VIEW kept AS SELECT _change_type, name FROM diff(a, b)").await;
    assert_eq!(run(&ctx, "SELECT * FROM kept").await.row_count(), 0);
    b.append(&b.batch(json!([[1, "Ada", "SE", 10]])));
    assert_eq!(rows(&ctx, "SELECT * FROM kept").await, ["INSERT Ada"]);
}
