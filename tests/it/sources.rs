//! The ways to name a table, and when each sees new commits.

use std::collections::HashMap;
use std::fs;
use std::sync::Arc;

use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    ChangesOptions, ChangesTableProvider, DeltaPlan, Error, TableSource, register_catalog,
    register_table,
};
use iceberg::io::LocalFsStorageFactory;
use iceberg::memory::{MEMORY_CATALOG_WAREHOUSE, MemoryCatalogBuilder};
use iceberg::spec::PrimitiveType;
use iceberg::{Catalog, CatalogBuilder, TableIdent};
use url::Url;

use crate::harness::{Outcome, feed_error, rows, session};
use crate::support::{Mode, TestTable, orders};

const LAST_COMMIT: [&str; 1] = ["DELETE 1"];

/// Ids 0 to 2, then a position delete of 1.
fn table() -> TestTable {
    let mut table = TestTable::new(2, orders());
    table.append(&table.generate(0..3, &["i"]));
    table.commit(|commit| commit.delete(Mode::MergeOnRead, "id = 1"));
    table
}

/// Through plain `ctx.sql`.
async fn last_commit(ctx: &SessionContext, table: &str) -> Vec<String> {
    let query = format!("SELECT _change_type, id FROM changes('{table}', 'main~1')");
    Outcome::of(ctx.sql(&query).await.unwrap()).await.unwrap().rows()
}

fn orders_name() -> TableIdent {
    TableIdent::from_strs(["shop", "orders"]).unwrap()
}

/// A catalog that has `table` as `shop.orders`.
pub async fn catalog_of(table: &TestTable) -> Arc<dyn Catalog> {
    Arc::new(memory_catalog(table).await)
}

async fn memory_catalog(table: &TestTable) -> impl Catalog + use<> {
    let properties = HashMap::from([(MEMORY_CATALOG_WAREHOUSE.into(), table.path().into())]);
    let builder =
        MemoryCatalogBuilder::default().with_storage_factory(Arc::new(LocalFsStorageFactory));
    let catalog = builder.load("lake", properties).await.unwrap();
    catalog.create_namespace(orders_name().namespace(), HashMap::new()).await.unwrap();
    catalog.register_table(&orders_name(), table.metadata_path()).await.unwrap();
    catalog
}

/// Adds a column and commits id 7 with a value in it.
fn grow(table: &mut TestTable) {
    table.add_column("added", PrimitiveType::Int);
    table.append(&table.generate(7..8, &["i", "NULL", "NULL", "NULL", "70"]));
}

async fn point_at_latest(catalog: &dyn Catalog, table: &TestTable) {
    catalog.drop_table(&orders_name()).await.unwrap();
    catalog.register_table(&orders_name(), table.metadata_path()).await.unwrap();
}

async fn registered_tables_stay_current() {
    let (mut table, ctx) = (table(), session());
    let catalog = catalog_of(&table).await;
    register_table(&ctx, "by_path", TableSource::path(table.path())).await.unwrap();
    let source = TableSource::catalog(catalog.clone(), orders_name());
    register_table(&ctx, "by.catalog", source).await.unwrap();
    register_catalog(&ctx, "lake", catalog.clone());
    let mut names = vec![table.path().to_owned()];
    names.extend(["by_path", "by.catalog", "lake.shop.orders"].map(str::to_owned));
    #[cfg(feature = "iceberg-datafusion")]
    {
        let theirs = iceberg_datafusion::IcebergCatalogProvider::try_new(catalog.clone()).await;
        ctx.register_catalog("theirs", Arc::new(theirs.unwrap()));
        names.push("theirs.shop.orders".to_owned());
    }
    for name in &names {
        assert_eq!(last_commit(&ctx, name).await, LAST_COMMIT, "{name}");
    }

    grow(&mut table);
    point_at_latest(&*catalog, &table).await;
    for name in &names {
        let query = format!("SELECT id, added FROM changes('{name}', 'seq:2')");
        assert_eq!(rows(&ctx, &query).await, ["7 70"], "{name}");
    }
    assert_eq!(rows(&ctx, "SELECT id FROM lake.shop.orders").await, ["0", "2", "7"]);
    assert_eq!(rows(&ctx, "SELECT id FROM by_path").await, ["0", "2", "7"]);
}

#[tokio::test(flavor = "current_thread")]
async fn later_commits_and_columns_show_on_a_current_thread_runtime() {
    registered_tables_stay_current().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn later_commits_and_columns_show_on_a_multi_thread_runtime() {
    tokio::spawn(registered_tables_stay_current()).await.unwrap();
}

#[tokio::test]
async fn a_loaded_table_and_a_metadata_file_are_frozen() {
    let (mut table, ctx) = (table(), session());
    let loaded = catalog_of(&table).await.load_table(&orders_name()).await.unwrap();
    register_table(&ctx, "loaded", loaded).await.unwrap();
    let file = table.metadata_path();
    grow(&mut table);
    assert_eq!(last_commit(&ctx, "loaded").await, LAST_COMMIT);
    assert_eq!(last_commit(&ctx, &file).await, LAST_COMMIT);
}

#[cfg(feature = "iceberg-datafusion")]
#[tokio::test]
async fn a_static_provider_of_iceberg_datafusion_is_a_table() {
    let (table, ctx) = (table(), session());
    let loaded = catalog_of(&table).await.load_table(&orders_name()).await.unwrap();
    let theirs = iceberg_datafusion::IcebergStaticTableProvider::try_new_from_table(loaded).await;
    ctx.register_table("theirs", Arc::new(theirs.unwrap())).unwrap();
    assert_eq!(last_commit(&ctx, "theirs").await, LAST_COMMIT);
}

#[tokio::test]
async fn an_unknown_table_of_a_catalog_suggests_the_nearest() {
    let (table, ctx) = (table(), session());
    register_catalog(&ctx, "lake", catalog_of(&table).await);
    let error = feed_error(&ctx, "SELECT * FROM changes('lake.shop.ordres', NULL)").await;
    assert!(matches!(error, Error::InvalidRequest(_)), "{error:?}");
    assert!(error.to_string().contains("orders"), "{error}");
}

#[tokio::test]
async fn a_provider_and_a_view_see_commits_at_each_scan() {
    let (mut table, ctx) = (table(), session());
    let (state, source) = (ctx.state(), TableSource::path(table.path()));
    let feed =
        ChangesTableProvider::try_new(&state, source, "seq:1", None::<i64>, ChangesOptions::new());
    let feed = ctx.read_table(Arc::new(feed.await.unwrap())).unwrap();
    let feed = feed.select_columns(&["_change_type", "id"]).unwrap();
    let view = format!("CREATE VIEW v AS SELECT id FROM changes('{}', 'seq:1')", table.path());
    rows(&ctx, &view).await;
    assert_eq!(Outcome::of(feed.clone()).await.unwrap().rows(), LAST_COMMIT);

    grow(&mut table);
    assert_eq!(Outcome::of(feed).await.unwrap().rows(), ["DELETE 1", "INSERT 7"]);
    assert_eq!(rows(&ctx, "SELECT * FROM v").await, ["1", "7"]);
}

#[tokio::test]
async fn paths_and_urls_work_as_people_type_them() {
    let (table, ctx) = (table(), session());
    let path = table.path();
    for name in [format!("{path}/"), format!("file://{path}"), format!("file:{path}")] {
        assert_eq!(last_commit(&ctx, &name).await, LAST_COMMIT, "{name}");
    }
}

#[tokio::test]
async fn a_moved_table_is_read_from_its_new_place() {
    let (table, ctx) = (table(), session());
    ctx.register_object_store(
        &Url::parse("memory://lake").unwrap(),
        Arc::new(table.copy_to_memory()),
    );
    let folder = tempfile::tempdir().unwrap();
    let moved = folder.path().join("50% of å #1");
    fs::rename(table.path(), &moved).unwrap();
    assert_eq!(last_commit(&ctx, "memory://lake/table").await, LAST_COMMIT);
    assert_eq!(last_commit(&ctx, moved.to_str().unwrap()).await, LAST_COMMIT);
}

#[tokio::test]
async fn a_url_without_a_registered_store_is_an_invalid_request() {
    let error = feed_error(&session(), "SELECT * FROM changes('memory://nowhere/t', NULL)").await;
    assert!(matches!(error, Error::InvalidRequest(_)), "{error:?}");
    assert!(error.to_string().contains("memory://nowhere"), "{error}");
}

fn hint(table: &TestTable) -> String {
    format!("{}/metadata/version-hint.text", table.path())
}

async fn plan_of(table: &TestTable) -> DeltaPlan {
    let (state, source) = (session().state(), TableSource::path(table.path()));
    let feed =
        ChangesTableProvider::try_new(&state, source, "main~1", "main", ChangesOptions::new());
    feed.await.unwrap().plan(&state).await.unwrap()
}

#[tokio::test]
async fn a_stale_hint_is_probed_forward() {
    let table = table();
    fs::write(hint(&table), "1\n").unwrap();
    assert_eq!(last_commit(&session(), table.path()).await, LAST_COMMIT);
    assert_eq!(plan_of(&table).await.fallbacks().count(), 0);
}

#[tokio::test]
async fn a_stale_hint_at_a_name_gives_way_to_the_highest_version() {
    let table = table();
    let first = format!("{}/metadata/v1.metadata.json", table.path());
    fs::copy(&first, first.replace("v1.", "00001-a.")).unwrap();
    for (name, fallbacks) in [("v1.metadata.json", 0), ("00001-a", 1)] {
        fs::write(hint(&table), name).unwrap();
        assert_eq!(last_commit(&session(), table.path()).await, LAST_COMMIT);
        assert_eq!(plan_of(&table).await.fell_back.len(), fallbacks);
    }
}

#[tokio::test]
async fn a_newer_table_beside_a_dropped_one_is_an_error() {
    let (dropped, created) = (table(), table());
    let first = format!("{}/metadata/00000-a.metadata.json", dropped.path());
    fs::copy(created.metadata_path(), &first).unwrap();
    let later = std::time::SystemTime::now() + std::time::Duration::from_secs(1);
    fs::File::options().write(true).open(first).unwrap().set_modified(later).unwrap();
    fs::remove_file(hint(&dropped)).unwrap();
    let error =
        feed_error(&session(), &format!("SELECT * FROM changes('{}', NULL)", dropped.path())).await;
    assert!(error.to_string().contains("two tables"), "{error}");
}

#[tokio::test]
async fn without_a_hint_the_highest_version_is_a_fallback() {
    let mut table = table();
    // Past 9, so that the order of the names is not that of the versions.
    (0..10).for_each(|_| table.publish_edited(|_| ()));
    table.append(&table.generate(7..8, &["i"]));
    fs::remove_file(hint(&table)).unwrap();
    assert_eq!(last_commit(&session(), table.path()).await, ["INSERT 7"]);
    assert_eq!(plan_of(&table).await.fell_back.len(), 1);
}

#[tokio::test]
async fn a_tie_for_the_highest_version_is_an_error() {
    let table = table();
    fs::remove_file(hint(&table)).unwrap();
    let rivals = ["00009-aaaa.metadata.json", "00009-bbbb.metadata.json"];
    for name in rivals {
        fs::copy(table.metadata_path(), format!("{}/metadata/{name}", table.path())).unwrap();
    }
    let query = format!("SELECT * FROM changes('{}', NULL)", table.path());
    let error = feed_error(&session(), &query).await.to_string();
    assert!(rivals.iter().all(|name| error.contains(name)), "{error}");
}

#[tokio::test]
async fn a_plan_survives_serialisation() {
    let table = table();
    let json = serde_json::to_value(plan_of(&table).await).unwrap();
    let plan: DeltaPlan = serde_json::from_value(json.clone()).unwrap();
    assert_eq!((plan.to, plan.steps.len()), (table.head(), 1));
    assert_eq!(serde_json::to_value(plan).unwrap(), json);
}

/// Renames the metadata files as a catalog's writer would have named them, and drops the hint.
pub fn name_as_a_catalog_does(table: &TestTable) {
    fs::remove_file(hint(table)).unwrap();
    for file in fs::read_dir(format!("{}/metadata", table.path())).unwrap() {
        let path = file.unwrap().path();
        let name = path.file_name().unwrap().to_str().unwrap();
        if let Some(version) =
            name.strip_prefix('v').and_then(|rest| rest.strip_suffix(".metadata.json"))
        {
            fs::rename(&path, path.with_file_name(format!("{version:0>5}-a.metadata.json")))
                .unwrap();
        }
    }
}

async fn head_of(source: &TableSource, ctx: &SessionContext) -> Result<Option<i64>, Error> {
    Ok(source.load(&ctx.state()).await?.current_snapshot().map(|snapshot| snapshot.snapshot_id))
}

#[tokio::test]
async fn a_file_that_only_a_catalog_could_vouch_for_is_read_if_hinted_or_on_request() {
    let (table, ctx) = (table(), session());
    name_as_a_catalog_does(&table);
    let source = || TableSource::path(table.path());
    for stale_hint in [None, Some("00002-a.metadata.json"), Some("2"), Some("")] {
        stale_hint.inspect(|text| fs::write(hint(&table), text).unwrap());
        let error = head_of(&source(), &ctx).await.unwrap_err();
        assert!(matches!(error, Error::InvalidRequest(_)), "{error:?}");
        for part in ["00003-a.metadata.json", "catalog", "guess_version"] {
            assert!(error.to_string().contains(part), "{error}");
        }
        assert_eq!(head_of(&source().with_guess_version(true), &ctx).await.unwrap(), table.head());
    }
    for text in ["00003-a", "00003-a.metadata.json\n", "3"] {
        fs::write(hint(&table), text).unwrap();
        assert_eq!(head_of(&source(), &ctx).await.unwrap(), table.head(), "{text}");
    }
}

#[tokio::test]
async fn a_version_that_is_still_being_written_is_not_current_yet() {
    let (mut table, ctx) = (table(), session());
    fs::remove_file(hint(&table)).unwrap();
    let (source, before) = (TableSource::path(table.path()), table.head());
    assert_eq!(head_of(&source, &ctx).await.unwrap(), before);

    table.append(&table.generate(7..8, &["i"]));
    fs::remove_file(hint(&table)).unwrap();
    let whole = fs::read(table.metadata_path()).unwrap();
    for length in [0, whole.len() / 2] {
        fs::write(table.metadata_path(), &whole[..length]).unwrap();
        assert_eq!(head_of(&source, &ctx).await.unwrap(), before);
        // One that has seen no earlier version cannot tell it from damage, except by its age.
        let newcomer = TableSource::path(table.path());
        assert!(head_of(&newcomer, &ctx).await.unwrap_err().is_retryable());
        let file = fs::File::options().write(true).open(table.metadata_path()).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        assert!(matches!(head_of(&newcomer, &ctx).await, Err(Error::Damaged(_))));
    }
    fs::write(table.metadata_path(), whole).unwrap();
    assert_eq!(head_of(&source, &ctx).await.unwrap(), table.head());
}

#[tokio::test]
async fn metadata_that_is_kept_outside_the_table_does_not_move_its_data() {
    let (mut table, ctx) = (table(), session());
    let elsewhere = tempfile::tempdir().unwrap();
    for name in ["metadata", "orders"] {
        let folder = elsewhere.path().join(name).to_str().unwrap().to_owned();
        table.publish_edited(|metadata| {
            metadata["properties"] =
                serde_json::json!({ "write.metadata.path": format!("file://{folder}") });
        });
        fs::create_dir(&folder).unwrap();
        let file = format!("{folder}/v9.metadata.json");
        fs::copy(table.metadata_path(), &file).unwrap();
        assert_eq!(last_commit(&ctx, &file).await, LAST_COMMIT);
        assert_eq!(last_commit(&ctx, &folder).await, LAST_COMMIT);
    }
}

#[tokio::test]
async fn a_catalog_is_taken_as_its_own_type_and_named_in_any_case() {
    let (table, ctx) = (table(), session());
    let catalog = Arc::new(memory_catalog(&table).await);
    register_catalog(&ctx, "Lake", catalog_of(&TestTable::new(2, orders())).await);
    register_catalog(&ctx, "Lake", catalog.clone());
    assert_eq!(rows(&ctx, "SELECT id FROM Lake.shop.orders").await, ["0", "2"]);
    let source = TableSource::catalog(catalog, orders_name());
    assert_eq!(head_of(&source, &ctx).await.unwrap(), table.head());

    // Its `FileIO` tells that a file is missing only in words.
    fs::remove_file(table.files()[0].path()).unwrap();
    let error = feed_error(&ctx, "SELECT name FROM changes('LAKE.shop.orders', NULL)").await;
    assert!(matches!(error, Error::Damaged(_)), "{error:?}");
}
