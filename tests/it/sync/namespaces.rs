//! Many tables in one run: patterns, one transaction for all, and failures that pass.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    Database, DatabaseSync, ExternalTable, TableLocation, TableSource, TableSync,
};
use iceberg::TableIdent;
use serde_json::json;

use super::db::{Db, state};
use super::shop::set;
use crate::support::TestTable;

on_both_databases!(
    a_follower_takes_up_and_leaves_the_tables_of_a_pattern,
    an_atomic_run_writes_all_or_nothing,
    a_failed_table_is_tried_again,
);

const CATALOG: [&str; 3] = ["--catalog=prod", "--property=uri=sqlite:///catalog.db", "--key=id"];

/// Makes these tables, as they are now, all that the catalog has.
fn register(db: &Db, tables: &[(&str, &TestTable)]) {
    let mut catalog = rusqlite::Connection::open(db.home.path("catalog.db")).unwrap();
    let catalog = catalog.transaction().unwrap();
    let empty = "CREATE TABLE IF NOT EXISTS iceberg_tables \
        (catalog_name, table_namespace, table_name, metadata_location); DELETE FROM iceberg_tables";
    catalog.execute_batch(empty).unwrap();
    for (namespace, table) in tables {
        let row = [namespace, table.path().rsplit('/').next().unwrap(), &table.metadata_path()];
        catalog.execute("INSERT INTO iceberg_tables VALUES ('prod', ?, ?, ?)", row).unwrap();
    }
    catalog.commit().unwrap();
}

fn a_follower_takes_up_and_leaves_the_tables_of_a_pattern(db: &Db) {
    let [mut orders, returns, hidden] =
        ["orders", "returns", "hidden"].map(|name| db.table(name, json!([[1, 1, name]])));
    let sync = |arguments: &[&str]| db.sync_all(&[arguments, &CATALOG].concat());
    register(db, &[("shop", &orders), ("other", &hidden)]);
    sync(&["shop.x*"]).fails(1, "no such table");
    sync(&["shop.*", "--into=t"]).fails(2, "--schema");

    let mut follower = db.follow_all(&[&["prod.shop.*"][..], &CATALOG].concat());
    follower.until(|| db.equals(&orders));
    set(&mut orders, json!([[2, 2, "b"]]));
    register(db, &[("shop", &orders), ("shop", &returns), ("other", &hidden)]);
    follower.until(|| db.equals(&orders) && db.equals(&returns));
    register(db, &[("shop", &orders)]);
    assert!(follower.until_it_says("has left the catalog").contains("prod.shop.returns"));
    follower.stop().text();
    assert!(db.equals(&returns) && !db.equals(&hidden));

    let again = sync(&["shop.*", "shop.orders"]);
    again.text();
    assert!(again.stderr.contains("prod.shop.returns has left"), "{}", again.stderr);
    assert!(sync(&["shop.o*s", "--verify"]).text().starts_with("orders: equals"));

    register(db, &[("shop", &orders), ("other", &orders)]);
    let clash = sync(&["shop.*", "other.*", "--adopt"]);
    assert!(clash.stderr.contains("is synced into `orders` too"), "{}", clash.stderr);
    if db.is_postgres() {
        sync(&["shop.*", "--schema=Shop"]).text();
        assert_eq!(db.sql("SELECT email FROM \"Shop\".orders"), ["b"]);
    }
}

fn an_atomic_run_writes_all_or_nothing(db: &Db) {
    let (mut orders, mut returns) =
        (db.table("orders", json!([[1, 1, "a"]])), db.table("returns", json!([])));
    let atomic = ["--key=id", "--atomic"];
    assert_eq!(db.sync_all(&["./orders", "./missing", "--atomic"]).code, Some(1));
    assert!(!db.equals(&orders));
    db.catch_up_all(&[&orders, &returns], &atomic);
    set(&mut orders, json!([[1, 2, "b"]]));
    set(&mut returns, json!([[1, 1, "twin"], [1, 2, "twin"]]));
    let failed = db.sync_all(&[&["./orders", "./returns"][..], &atomic].concat());
    assert!(
        failed.stderr.contains("./returns: ") && failed.stderr.contains("2 of 2"),
        "{}",
        failed.stderr
    );
    assert_eq!(db.sql("SELECT email FROM orders"), ["a"]);
    set(&mut returns, json!([[1, 1, "one"]]));
    orders.add_column("note", iceberg::spec::PrimitiveType::Int);
    db.sync_all(&[&["./orders", "./returns"][..], &atomic].concat()).text();
    assert_eq!(db.sql("SELECT email, note FROM orders"), ["b NULL"]);
    assert!(db.equals(&returns));
}

fn a_failed_table_is_tried_again(db: &Db) {
    let mut orders = db.table("orders", json!([[1, 1, "twin"], [1, 2, "twin"]]));
    let mut follower = db.follow_all(&["./orders", "--key=id"]);
    follower.until_it_says("waiting for the next commit");
    set(&mut orders, json!([[1, 1, "a"]]));
    follower.until(|| db.equals(&orders));

    // This time the database is mended, and no commit follows.
    db.sql("CREATE UNIQUE INDEX mine ON orders (email)");
    set(&mut orders, json!([[1, 1, "a"], [2, 1, "a"]]));
    follower.until_it_says("email");
    db.sql("DROP INDEX mine");
    follower.until(|| db.equals(&orders));
    follower.until_it_says(&orders.head().unwrap().to_string());
    follower.stop().text();

    db.follow_all(&["./orders", "--key=nothing", "--into=t"]).wait().fails(1, "nothing");
    db.follow_all(&["./missing"]).wait().fails(1, "no Iceberg table");
    db.follow_all(&["./orders", "--into=t", "--to=main~1"]).wait().fails(1, "only a branch");
    db.follow_all(&[&orders.metadata_path(), "--into=t"]).wait().fails(1, "cannot be followed");
}

#[test]
fn a_removed_file_is_made_again_with_every_replica() {
    let db = Db::sqlite();
    let (mut orders, quiet) =
        (db.table("orders", json!([])), db.table("quiet", json!([[1, 1, "q"]])));
    let mut follower = db.follow_all(&["./orders", "./quiet"]);
    follower.until_it_says("delivered");
    follower.until_it_says("delivered");
    for end in ["", "-wal", "-shm"] {
        std::fs::remove_file(db.home.path(&format!("replica.db{end}"))).unwrap();
    }
    set(&mut orders, json!([[1, 1, "a"]]));
    follower.until(|| db.equals(&orders) && db.equals(&quiet));
}

#[test]
fn a_hundred_syncs_share_one_database() {
    let db = Db::sqlite();
    let table = db.table("orders", json!([[1, 1, "a"]]));
    let database =
        Database::new(&format!("sqlite:///{}", db.home.path("replica.db").display())).unwrap();
    let sync_of =
        |at| TableSync::new(TableSource::path(table.path()), &database).with_into(format!("t{at}"));
    let ctx = SessionContext::new();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let reports = futures::future::try_join_all((0..100).map(|at| sync_of(at).run(&ctx))).await;
        assert!(reports.unwrap().iter().all(|report| report.rows == 1));

        let follows = sync_of(0).with_follow(std::time::Duration::ZERO);
        let refused = DatabaseSync::new(&database).with_table(follows).run(&ctx).await;
        assert!(refused.unwrap_err().to_string().contains("with_follow"));
    });
    assert_eq!(db.sql("SELECT count(*) FROM _iceberg_changes"), ["100"]);
}

/// A lake whose writer commits whenever a table is asked for.
struct Restless {
    table: usize,
    /// The tables' metadata files after each commit.
    moments: Arc<Vec<[String; 3]>>,
    now: Arc<AtomicUsize>,
}

#[async_trait::async_trait]
impl ExternalTable for Restless {
    async fn locate(&self) -> datafusion_iceberg_changes::Result<TableLocation> {
        let now = self.now.fetch_add(4, Ordering::Relaxed);
        Ok(TableLocation::new(&self.moments[now][self.table], []))
    }
}

#[test]
fn an_atomic_run_finds_one_moment_though_the_writers_never_rest() {
    for busy_tables in 1..=3 {
        let (db, names) = (Db::sqlite(), ["a", "b", "c"]);
        let mut tables = names.map(|name| db.table(name, json!([[0, 0, name]])));
        let (mut moments, mut states) = (Vec::new(), Vec::new());
        for commit in 1..=100 {
            let table = &mut tables[commit % busy_tables];
            table.set_clock(1_800_000_000_000 + 10_000 * commit as i64);
            set(table, json!([[commit, 0, "x"]]));
            moments.push(tables.each_ref().map(TestTable::metadata_path));
            states.push(tables.each_ref().map(state));
        }
        let database =
            Database::new(&format!("sqlite:///{}", db.home.path("replica.db").display())).unwrap();
        let (moments, now) = (Arc::new(moments), Arc::<AtomicUsize>::default());
        let mut sync = DatabaseSync::new(&database).with_atomic();
        for (table, name) in names.into_iter().enumerate() {
            let lake = Restless { table, moments: moments.clone(), now: now.clone() };
            let source =
                TableSource::external("prod", TableIdent::from_strs(["shop", name]).unwrap(), lake);
            sync = sync.with_table(TableSync::new(source, &database));
        }
        let outcomes =
            tokio::runtime::Runtime::new().unwrap().block_on(sync.run(&SessionContext::new()));
        outcomes.unwrap().into_iter().for_each(|outcome| drop(outcome.result.unwrap()));
        let found = names.map(|name| db.sql(&format!("SELECT id, parent, email FROM {name}")));
        assert!(states.contains(&found), "{found:?} with {busy_tables} busy");
    }
}
