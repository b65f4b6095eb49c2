//! A plan that is encoded, and decoded in another session, gives the rows that it gives here.

#![cfg(feature = "proto")]

use std::sync::Arc;

use apache_avro::types::Value;
use datafusion::catalog::TableProvider;
use datafusion::common::TableReference;
use datafusion::datasource::MemTable;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::{Extension, LogicalPlan};
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_iceberg_changes::{
    ChangesLogicalCodec, ChangesPhysicalCodec, Distributed, Error, TableSource, register_table, sql,
};
use datafusion_proto::bytes::{
    logical_plan_from_bytes_with_extension_codec, logical_plan_to_bytes_with_extension_codec,
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use datafusion_proto::logical_plan::LogicalExtensionCodec;
use serde_json::json;
use uuid::Uuid;

use crate::harness::{Outcome, config, fixture, rows, run, session, session_with};
use crate::support::{Mode, TestTable, orders};

/// Shuffles every group of files that can be.
fn shuffling() -> SessionConfig {
    config().with_target_partitions(3).with_repartition_file_min_size(0)
}

async fn encode_logical(here: &SessionContext, query: &str) -> Vec<u8> {
    let plan = sql(here, query).await.unwrap().into_optimized_plan().unwrap();
    logical_plan_to_bytes_with_extension_codec(&plan, &ChangesLogicalCodec::default())
        .unwrap()
        .into()
}

async fn run_logical(there: &SessionContext, bytes: &[u8]) -> Result<Outcome> {
    let (context, codec) = (there.task_ctx(), ChangesLogicalCodec::default());
    let plan = logical_plan_from_bytes_with_extension_codec(bytes, &context, &codec)?;
    Outcome::of(there.execute_logical_plan(plan).await?).await
}

async fn encode_physical(here: &SessionContext, query: &str) -> Vec<u8> {
    let plan = sql(here, query).await.unwrap().create_physical_plan().await.unwrap();
    physical_plan_to_bytes_with_extension_codec(plan, &ChangesPhysicalCodec::default())
        .unwrap()
        .into()
}

fn decode_physical(bytes: &[u8], context: &TaskContext) -> Arc<dyn ExecutionPlan> {
    physical_plan_from_bytes_with_extension_codec(bytes, context, &ChangesPhysicalCodec::default())
        .unwrap()
}

/// Checks both codecs against a local run, and returns whether both plans had a shuffle.
async fn assert_same_there(query: &str) -> bool {
    let local = run(&session(), query).await;
    let there = SessionContext::new_with_config(shuffling());
    let logical = run_logical(&there, &encode_logical(&session(), query).await).await;
    let logical = logical.unwrap_or_else(|error| panic!("{query}\n{error}"));

    let distributed = shuffling().with_extension(Arc::new(Distributed));
    let bytes = encode_physical(&session_with(distributed, RuntimeEnvBuilder::new()), query).await;
    let plan = decode_physical(&bytes, &there.task_ctx());
    let physical =
        Outcome { batches: collect(plan.clone(), there.task_ctx()).await.unwrap(), plan };
    for remote in [&logical, &physical] {
        assert_eq!(remote.rows(), local.rows(), "{query}");
        assert_eq!(remote.plan.schema(), local.plan.schema(), "{query}");
    }
    [logical, physical].iter().all(|remote| remote.explain().contains("DifferenceExec"))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn variants_and_their_functions_travel() {
    let table = crate::fixtures::format_fixture("variant_shredded");
    let filter = "filter => 'variant_get(doc, ''kind'', ''string'') <> ''buy'''";
    assert_same_there(&format!(
        "SELECT doc, variant_to_json(variant_get(doc, '$.at')) FROM changes('{table}', NULL, {filter}) \
         WHERE try_variant_get(doc, '$.n', 'int') > 1"
    ))
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn what_the_workarounds_add_travels() {
    let feed = format!("changes('{}', NULL)", fixture("all_types"));
    for query in [
        "SELECT id, m FROM FEED WHERE _change_type = 'INSERT' EXCEPT ALL SELECT id, m FROM FEED WHERE id = 1",
        "SELECT count(*) FROM (SELECT DISTINCT m FROM FEED)",
        "SELECT array_agg(id ORDER BY id) AS up, array_agg(id ORDER BY id DESC) AS down FROM FEED WHERE id = 1",
        "SELECT _change_ordinal, id FROM FEED GROUP BY GROUPING SETS ((_change_ordinal, id), (id))",
    ] {
        assert_same_there(&query.replace("FEED", &feed)).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn time_travel_and_changed_columns_travel_and_a_live_feed_does_not() {
    let table = fixture("copy_on_write");
    assert_same_there(&format!("SELECT * FROM table_at('{table}', 'seq:1')")).await;
    let events = format!("change_events('{table}', 'main~1', key => 'id')");
    assert_same_there(&format!("SELECT changed_columns(before, after) AS c FROM {events}")).await;

    let live = format!("SELECT * FROM changes('{table}', NULL, follow => true)");
    let plan = sql(&session(), &live).await.unwrap().into_optimized_plan().unwrap();
    let encoded =
        logical_plan_to_bytes_with_extension_codec(&plan, &ChangesLogicalCodec::default());
    assert!(encoded.unwrap_err().to_string().contains("cannot be sent"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_fixture_travels() {
    let mut shuffled = 0;
    for case in std::fs::read_dir(crate::harness::fixtures()).unwrap() {
        let case = case.unwrap().file_name().into_string().unwrap();
        if cfg!(feature = "orc") || case != "orc_files" {
            let mut location = fixture(&case);
            // Only its catalog knows which version is current.
            if case == "pyiceberg_writer" {
                location += "/metadata/00004-9615dbe7-fff2-4622-ac0c-1ee87f618997.metadata.json";
            }
            let query = format!("SELECT * FROM changes('{location}', NULL)");
            shuffled += usize::from(assert_same_there(&query).await);
        }
    }
    assert!(shuffled >= 5, "only {shuffled} tables were shuffled");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_option_and_filter_travels() {
    let calls = [
        "changes('@', 'main~2', 'main~1')",
        "changes('@', NULL, key => 'id')",
        "changes('@', 'main~2', net => true)",
        "changes('@', NULL, columns => 'id, country', filter => 'lower(name) LIKE ''%a%''')",
        "changes('@', NULL, deletes => 'keys') WHERE country IS NOT NULL",
        "changes('@', NULL, dialect => 'spark', key => 'id')",
        "changes('@', NULL) WHERE country = 'SE' AND amount BETWEEN 5 AND 1000",
        "changes('@', NULL) WHERE coalesce(country, 'SE') IN ('SE', 'NO') OR id % 2 = 0",
        "changes('@', NULL) WHERE country IN (SELECT 'SE')",
        "changes('@', NULL) c JOIN (VALUES ('SE')) v(name) ON c.country = v.name",
        "change_events('@', NULL, key => 'id') WHERE before.country = 'SE'",
    ];
    for case in ["copy_on_write", "equality_deletes"] {
        for call in calls {
            assert_same_there(&format!("SELECT * FROM {}", call.replace('@', &fixture(case))))
                .await;
        }
    }
    let lineage = fixture("row_lineage");
    assert!(
        assert_same_there(&format!("SELECT * FROM changes('{lineage}', NULL, updates => true)"))
            .await
    );
    assert_same_there(&format!("SELECT snapshot_id, refs FROM snapshots('{lineage}')")).await;
    assert_same_there(&format!("SELECT * FROM change_plan('{lineage}', NULL)")).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_rewrite_in_order_shuffles_only_its_changes() {
    for old_files in [1, 3] {
        let mut table = TestTable::new(2, orders());
        table.layout.file_rows = 100;
        table.append(&table.generate(0..100 * old_files, &["i", "'n'", "'SE'", "0"]));
        (table.layout.file_rows, table.layout.merge_files) = (usize::MAX, true);
        table.commit(|c| c.update(Mode::CopyOnWrite, "id % 100 = 7", &[("amount", "1")]));
        let config = shuffling().with_batch_size(50).with_extension(Arc::new(Distributed));
        let query = format!("SELECT * FROM changes('{}', 'main~1')", table.path());
        let outcome = run(&session_with(config, RuntimeEnvBuilder::new()), &query).await;
        assert!(outcome.explain().contains("DifferenceExec"));
        // This counts what was cancelled before the shuffle.
        assert_eq!(outcome.metric("rows_cancelled"), 2 * 99 * old_files as usize);
    }
}

/// One commit inserts a row without a country, and the next deletes it.
fn unjudged_delete() -> TestTable {
    let mut table = TestTable::new(2, orders());
    table.append(&table.batch(json!([[1, "Ada", "SE", 10], [2, "Bo", null, 20]])));
    table.commit(|commit| commit.delete(Mode::CopyOnWrite, "id = 2"));
    table
}

#[tokio::test]
async fn the_keep_deletes_rule_runs_once() {
    let table = unjudged_delete();
    let feed = format!("SELECT id FROM changes('{}', 'main~1') c", table.path());
    let kept = format!("{feed} WHERE country = 'SE'");
    // The optimizer makes a filter of this join condition, and that stays plain SQL.
    let dropped = format!("{feed} JOIN (SELECT 1) ON c.country = 'SE' OR random() > 2");
    let pushed = format!("{feed} JOIN (SELECT 1) ON c.country = 'SE'");
    for there in [SessionContext::new(), session()] {
        for (query, expected) in [(&kept, &["2"][..]), (&dropped, &[]), (&pushed, &[])] {
            assert_eq!(rows(&session(), query).await, expected, "{query}");
            let remote = run_logical(&there, &encode_logical(&session(), query).await).await;
            assert_eq!(remote.unwrap().rows(), expected, "{query}");
        }
    }
}

#[tokio::test]
async fn encoding_pins_the_latest_commit() {
    let (mut table, here) = (unjudged_delete(), session());
    register_table(&here, "t", TableSource::path(table.path())).await.unwrap();
    let view = "CREATE VIEW v AS SELECT id, _change_type FROM changes('t', 'main~1')";
    here.sql(view).await.unwrap();
    table.append(&table.batch(json!([[3, "Cy", "NO", 30]])));
    let (feed, current) = (
        encode_logical(&here, "SELECT * FROM v").await,
        encode_logical(&here, "SELECT id FROM t").await,
    );
    table.append(&table.batch(json!([[4, "Di", "DK", 40]])));

    let there = SessionContext::new();
    assert_eq!(run_logical(&there, &feed).await.unwrap().rows(), ["3 INSERT"]);
    assert_eq!(run_logical(&there, &current).await.unwrap().rows(), ["1", "3"]);
}

#[tokio::test]
async fn a_replaced_metadata_file_is_refused() {
    let (table, other) = (unjudged_delete(), unjudged_delete());
    let bytes =
        encode_logical(&session(), &format!("SELECT * FROM changes('{}', NULL)", table.path()))
            .await;
    std::fs::copy(other.metadata_path(), table.metadata_path()).unwrap();
    let error = run_logical(&SessionContext::new(), &bytes).await.err().unwrap();
    assert!(matches!(Error::find(&error), Some(Error::InvalidRequest(_))), "{error}");
    assert!(error.to_string().contains("not the file that the query was planned on"), "{error}");
}

#[tokio::test]
async fn a_fallback_is_still_reported() {
    let table = unjudged_delete();
    std::fs::remove_file(format!("{}/metadata/version-hint.text", table.path())).unwrap();
    let bytes =
        encode_logical(&session(), &format!("SELECT * FROM changes('{}', NULL)", table.path()))
            .await;
    let plan = run_logical(&SessionContext::new(), &bytes).await.unwrap().explain();
    assert!(plan.contains("fell_back=[no version hint"), "{plan}");
}

/// Encodes any provider as an empty one.
#[derive(Debug)]
struct Emptying;

impl LogicalExtensionCodec for Emptying {
    fn try_decode(&self, _: &[u8], _: &[LogicalPlan], _: &TaskContext) -> Result<Extension> {
        unreachable!()
    }

    fn try_encode(&self, _: &Extension, _: &mut Vec<u8>) -> Result<()> {
        unreachable!()
    }

    fn try_decode_table_provider(
        &self,
        bytes: &[u8],
        _: &TableReference,
        schema: arrow::datatypes::SchemaRef,
        _: &TaskContext,
    ) -> Result<Arc<dyn TableProvider>> {
        assert_eq!(bytes, b"empty");
        Ok(Arc::new(MemTable::try_new(schema, vec![vec![]])?))
    }

    fn try_encode_table_provider(
        &self,
        _: &TableReference,
        _: Arc<dyn TableProvider>,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        bytes.extend(b"empty");
        Ok(())
    }
}

#[tokio::test]
async fn other_providers_go_to_the_inner_codec() {
    let (table, here) = (unjudged_delete(), session());
    here.sql("CREATE TABLE other (id BIGINT) AS VALUES (7)").await.unwrap();
    let query = format!(
        "SELECT id FROM changes('{}', 'main~1') UNION ALL SELECT id FROM other",
        table.path()
    );
    let plan = here.sql(&query).await.unwrap().into_optimized_plan().unwrap();
    let (codec, there) = (ChangesLogicalCodec::new(Arc::new(Emptying)), SessionContext::new());
    let bytes = logical_plan_to_bytes_with_extension_codec(&plan, &codec).unwrap();
    let plan =
        logical_plan_from_bytes_with_extension_codec(&bytes, &there.task_ctx(), &codec).unwrap();
    let remote = Outcome::of(there.execute_logical_plan(plan).await.unwrap()).await;
    assert_eq!(remote.unwrap().rows(), ["2"]);
}

/// A manifest of `count` added files that do not exist, named and sized as Spark's are.
fn manifest_of(count: u64) -> Vec<u8> {
    let field = |id: i32, name: &str, kind: serde_json::Value| json!({ "field-id": id, "name": name, "type": kind });
    let record = |name: &str, fields: &[serde_json::Value]| json!({ "type": "record", "name": name, "fields": fields });
    let file = [
        field(100, "file_path", json!("string")),
        field(101, "file_format", json!("string")),
        field(103, "record_count", json!("long")),
        field(104, "file_size_in_bytes", json!("long")),
    ];
    let entry = [field(0, "status", json!("int")), field(2, "data_file", record("r2", &file))];
    let schema = apache_avro::Schema::parse(&record("manifest_entry", &entry)).unwrap();
    let mut writer = apache_avro::Writer::new(&schema, Vec::new());
    for n in 0..count {
        let (uuid, random) = (Uuid::new_v4(), Uuid::new_v4().as_u64_pair().1);
        let path = format!(
            "s3://company-lakehouse-production/warehouse/commerce.db/order_lines/data/{:08x}/\
             created_day=2025-{:02}-{:02}/{:05}-{n}-{uuid}-0-00001.parquet",
            random as u32,
            n % 12 + 1,
            n % 28 + 1,
            n % 2000,
        );
        let file = [
            ("file_path", Value::String(path)),
            ("file_format", "PARQUET".into()),
            ("record_count", Value::Long((random >> 20) as i64 % 9_000_000 + 1)),
            ("file_size_in_bytes", Value::Long((random >> 30) as i64 % 500_000_000 + 1)),
        ];
        let file = Value::Record(file.map(|(name, value)| (name.to_owned(), value)).into());
        let entry = vec![("status".to_owned(), Value::Int(1)), ("data_file".to_owned(), file)];
        writer.append(Value::Record(entry)).unwrap();
    }
    writer.into_inner().unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_window_of_100_000_files_fits_in_a_message() {
    const BALLISTA_MESSAGE_BYTES: usize = 16 << 20;
    let mut table = TestTable::new(2, orders());
    table.append(&table.batch(json!([[1, "Ada", "SE", 10]])));
    std::fs::write(&table.manifest_paths()[0], manifest_of(100_000)).unwrap();

    let query = format!("SELECT * FROM changes('{}', NULL)", table.path());
    let bytes = encode_physical(&session(), &query).await;
    eprintln!("{} bytes", bytes.len());
    assert!(bytes.len() < BALLISTA_MESSAGE_BYTES / 2, "{} bytes", bytes.len());
    let plan = decode_physical(&bytes, &TaskContext::default());
    assert!(Outcome { batches: vec![], plan }.explain().contains("data_files=100000"));
}
