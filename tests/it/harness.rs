//! Sessions, queries and seeds for the tests.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::empty::EmptyTable;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::{ExecutionPlan, collect, displayable};
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext};
use datafusion_iceberg_changes::{CacheBudgets, Caches, ChangesExtension, Error, sql};
use itertools::Itertools;

use crate::support::lines;

pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/tables")
}

/// The table folder of a fixture.
pub fn fixture(case: &str) -> String {
    fixtures().join(case).join("table").to_str().unwrap().to_owned()
}

/// The seeds of a random test: `TEST_SEEDS` (`17`, or `0..1000`), else `default`.
/// Each is printed as it starts, so a failure's output ends with its seed.
pub fn seeds(default: Range<u64>) -> impl Iterator<Item = u64> {
    let number = |text: &str| text.parse::<u64>().expect("TEST_SEEDS is like 17 or 0..1000");
    let seeds = std::env::var("TEST_SEEDS").map_or(default, |text| match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    });
    seeds.inspect(|seed| eprintln!("TEST_SEEDS={seed}"))
}

/// Two partitions, however many cores there are.
pub fn config() -> SessionConfig {
    SessionConfig::new().with_target_partitions(2)
}

pub fn session() -> SessionContext {
    session_with(config(), RuntimeEnvBuilder::new())
}

pub fn session_with(config: SessionConfig, runtime: RuntimeEnvBuilder) -> SessionContext {
    let ctx = SessionContext::new_with_config_rt(config, runtime.build_arc().unwrap());
    ChangesExtension::new().with_paths(true).register(&ctx).unwrap();
    ctx
}

/// A session whose caches have these budgets.
pub fn session_caching(budgets: CacheBudgets) -> SessionContext {
    session_with(config().with_extension(Arc::new(Caches::new(budgets))), RuntimeEnvBuilder::new())
}

pub const NO_CACHES: CacheBudgets =
    CacheBudgets { table_metadata: 0, manifest_lists: 0, manifests: 0, footers: 0 };

/// Gives `ctx` the table `on_scan`, of one integer column and no rows, whose scans call `act`. The
/// session then makes each query's scans one by one, so `act` comes between its neighbours.
pub fn register_on_scan(ctx: &SessionContext, act: impl Fn() + Send + Sync + 'static) {
    ctx.state_ref().write().config_mut().options_mut().execution.planning_concurrency = 1;
    ctx.register_table("on_scan", Arc::new(OnScan(Box::new(act)))).unwrap();
}

struct OnScan(Box<dyn Fn() + Send + Sync>);

impl fmt::Debug for OnScan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OnScan")
    }
}

#[async_trait]
impl TableProvider for OnScan {
    fn schema(&self) -> SchemaRef {
        Arc::new(Schema::new(vec![Field::new("n", DataType::Int64, false)]))
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.0();
        EmptyTable::new(self.schema()).scan(session, projection, &[], None).await
    }
}

/// A finished query.
pub struct Outcome {
    pub batches: Vec<RecordBatch>,
    pub plan: Arc<dyn ExecutionPlan>,
}

impl Outcome {
    pub async fn of(frame: DataFrame) -> Result<Self> {
        let context = Arc::new(frame.task_ctx());
        let plan = frame.create_physical_plan().await?;
        Ok(Outcome { batches: collect(plan.clone(), context).await?, plan })
    }

    /// The rows as sorted lines.
    pub fn rows(&self) -> Vec<String> {
        lines(&self.batches).into_iter().sorted().collect()
    }

    pub fn row_count(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    pub fn metric(&self, name: &str) -> usize {
        metric(&self.plan, name)
    }

    pub fn explain(&self) -> String {
        displayable(self.plan.as_ref()).indent(false).to_string()
    }
}

/// A metric's sum over the `ChangesExec` and `DiffExec` nodes of `plan`.
pub fn metric(plan: &Arc<dyn ExecutionPlan>, name: &str) -> usize {
    if !["ChangesExec", "DiffExec"].contains(&plan.name()) {
        return plan.children().into_iter().map(|child| metric(child, name)).sum();
    }
    let sum = plan.metrics().unwrap().sum(|metric| metric.value().name() == name);
    sum.unwrap_or_else(|| panic!("no metric `{name}`")).as_usize()
}

pub async fn try_run(ctx: &SessionContext, query: &str) -> Result<Outcome> {
    Outcome::of(sql(ctx, query).await?).await
}

pub async fn run(ctx: &SessionContext, query: &str) -> Outcome {
    try_run(ctx, query).await.unwrap_or_else(|error| panic!("{query}\n{error}"))
}

/// A query's rows as sorted lines.
pub async fn rows(ctx: &SessionContext, query: &str) -> Vec<String> {
    run(ctx, query).await.rows()
}

pub async fn failure(ctx: &SessionContext, query: &str) -> DataFusionError {
    match try_run(ctx, query).await {
        Ok(outcome) => panic!("{query}\ngave {} rows, not an error", outcome.row_count()),
        Err(error) => error,
    }
}

/// The typed error that a query fails with.
pub async fn feed_error(ctx: &SessionContext, query: &str) -> Error {
    let error = failure(ctx, query).await;
    Error::find(&error).unwrap_or_else(|| panic!("{query}\nuntyped error: {error}")).clone()
}

/// A read ahead that was not needed lets go when the runtime next reaches its aborted task.
pub async fn assert_pool_empties(ctx: &SessionContext) {
    let pool = &ctx.runtime_env().memory_pool;
    for _ in 0..1_000 {
        if pool.reserved() == 0 {
            return;
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    panic!("{} bytes stay reserved", pool.reserved());
}
