//! Times a query from a new session to its last row, and prints one line for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::{DataFrame, ParquetReadOptions, SessionConfig, SessionContext};
use datafusion_iceberg_changes::ChangesExtension;
use futures::TryStreamExt;
use object_store::ObjectStore;
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use url::Url;

use crate::tables::Workload;

const RUNS: usize = 3;
const MIB: f64 = (1 << 20) as f64;

pub fn print_heading(title: &str) {
    println!(
        "\n{title:<34} {:>10} {:>9} {:>9} {:>9} {:>9} {:>11}",
        "rows", "seconds", "decode", "MiB read", "requests", "MiB spilled"
    );
}

/// A query of a workload's window.
pub struct Query<'a> {
    workload: &'a Workload,
    rows: usize,
    select: &'a str,
    options: &'a str,
    predicate: &'a str,
    pool_bytes: Option<usize>,
    remote: Option<Arc<dyn ObjectStore>>,
}

/// The fastest of a query's runs.
pub struct Measured {
    pub seconds: f64,
    rows: usize,
    plan: Arc<dyn ExecutionPlan>,
}

impl<'a> Query<'a> {
    pub fn of(workload: &'a Workload) -> Self {
        let rows = workload.changes;
        Query {
            workload,
            rows,
            select: "*",
            options: "",
            predicate: "true",
            pool_bytes: None,
            remote: None,
        }
    }

    pub fn with_options(self, options: &'a str) -> Self {
        Query { options, ..self }
    }

    /// A select list and a `WHERE`, which leaves `rows` rows.
    pub fn narrowed(self, select: &'a str, predicate: &'a str, rows: usize) -> Self {
        Query { select, predicate, rows, ..self }
    }

    pub fn with_pool(self, bytes: usize) -> Self {
        Query { pool_bytes: Some(bytes), ..self }
    }

    /// With a latency, reads a copy of the table from a store that waits before each request.
    pub fn with_latency(self, latency: Option<Duration>) -> Self {
        let Some(latency) = latency else { return self };
        let waits = ThrottleConfig {
            wait_get_per_call: latency,
            wait_list_per_call: latency,
            wait_list_with_delimiter_per_call: latency,
            ..ThrottleConfig::default()
        };
        let store = ThrottledStore::new(self.workload.table.copy_to_memory(), waits);
        Query { remote: Some(Arc::new(store)), ..self }
    }

    /// Checks the row count, and prints the figures beside the time to decode the window's files.
    pub async fn report(self, name: &str) -> Measured {
        let feed = fastest(async || self.frame().await).await;
        assert_eq!(feed.rows, self.rows, "{name} gave the wrong number of rows");
        let decode = match self.workload.files.clone() {
            files if files.is_empty() || self.remote.is_some() => "-".to_owned(),
            files => {
                let ctx = SessionContext::new;
                let options = ParquetReadOptions::default;
                let read = async || ctx().read_parquet(files.clone(), options()).await.unwrap();
                format!("{:.3}", fastest(read).await.seconds)
            }
        };
        println!(
            "{name:<34} {:>10} {:>9.3} {decode:>9} {:>9.2} {:>9} {:>11.0}",
            feed.rows,
            feed.seconds,
            feed.metric("bytes_read") as f64 / MIB,
            feed.metric("requests"),
            feed.metric("spilled_bytes") as f64 / MIB,
        );
        feed
    }

    async fn frame(&self) -> DataFrame {
        let mut runtime = RuntimeEnvBuilder::new();
        if let Some(bytes) = self.pool_bytes {
            runtime = runtime.with_memory_limit(bytes, 1.0);
        }
        let ctx =
            SessionContext::new_with_config_rt(SessionConfig::new(), runtime.build_arc().unwrap());
        ChangesExtension::new().with_paths(true).register(&ctx).unwrap();
        let mut table = self.workload.table.path();
        if let Some(store) = &self.remote {
            table = "memory://remote/table";
            ctx.register_object_store(&Url::parse(table).unwrap(), store.clone());
        }
        let Query { select, options, predicate, workload: Workload { from, .. }, .. } = self;
        let comma = if options.is_empty() { "" } else { ", " };
        let call = format!("changes('{table}', {from}{comma}{options})");
        ctx.sql(&format!("SELECT {select} FROM {call} WHERE {predicate}")).await.unwrap()
    }
}

impl Measured {
    /// A metric of the plan's scan.
    pub fn metric(&self, name: &str) -> usize {
        let scan = std::iter::successors(Some(&self.plan), |plan| plan.children().pop()).last();
        let sum = scan.unwrap().metrics().unwrap().sum(|metric| metric.value().name() == name);
        sum.map_or(0, |sum| sum.as_usize())
    }
}

async fn fastest(query: impl AsyncFn() -> DataFrame) -> Measured {
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        let started = Instant::now();
        let frame = query().await;
        let context = Arc::new(frame.task_ctx());
        let plan = frame.create_physical_plan().await.unwrap();
        let batches = execute_stream(plan.clone(), context).unwrap();
        let rows =
            batches.try_fold(0, async |rows, batch| Ok(rows + batch.num_rows())).await.unwrap();
        runs.push(Measured { seconds: started.elapsed().as_secs_f64(), rows, plan });
    }
    runs.into_iter().min_by(|a, b| a.seconds.total_cmp(&b.seconds)).unwrap()
}
