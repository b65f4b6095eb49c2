//! Decides which part of a plan runs on the cluster.
//!
//! A feed goes there with the operators above it that treat each partition alone. The rest stays
//! in the client. That is the work on a single partition, which no cluster speeds up, and what
//! Ballista 54 gets wrong: it runs each partition in a plan of its own, so a join that collects one
//! side never emits that side's unmatched rows, and its shuffles do not keep the order of rows.

use std::fmt;
use std::sync::Arc;

use ballista_core::serde::protobuf::{KeyValuePair, operator_metric};
use bytes::Bytes;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{exec_err, internal_err};
use datafusion::config::ConfigOptions;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, TryFutureExt, TryStreamExt};

use super::client::{Client, Finished, fetch};
use super::settings::physical_codec;

const FEED_OPERATORS: [&str; 2] = ["ChangesExec", "DifferenceExec"];

/// The last rule of the physical optimizer.
#[derive(Clone, Debug)]
pub struct Offload {
    pub client: Arc<Client>,
    /// The functions that an executor has.
    pub functions: Arc<TaskContext>,
}

impl PhysicalOptimizerRule for Offload {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let settings = config.entries().into_iter();
        let settings: Arc<[_]> =
            settings.map(|entry| KeyValuePair { key: entry.key, value: entry.value }).collect();
        let offload = |plan: Arc<dyn ExecutionPlan>| {
            // A shuffle at the top would only be copied once more.
            if plan.is::<RepartitionExec>() || plan.exists(|node| Ok(!can_run_there(node)))? {
                return Ok(Transformed::no(plan));
            }
            match ClusterExec::new(plan.clone(), self.clone(), settings.clone()) {
                Ok(remote) => {
                    Ok(Transformed::new(Arc::new(remote) as _, true, TreeNodeRecursion::Jump))
                }
                Err(error) if plan.children().is_empty() => Err(error),
                // It has an expression that cannot be sent, such as a scalar subquery's result.
                Err(_) => Ok(Transformed::no(plan)),
            }
        };
        Ok(plan.transform_down(offload)?.data)
    }

    fn name(&self) -> &str {
        "offload_to_cluster"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn can_run_there(node: &Arc<dyn ExecutionPlan>) -> bool {
    let is_unordered = node.output_ordering().is_none();
    if let Some(join) = node.downcast_ref::<HashJoinExec>() {
        // The scheduler may swap its sides, and the codec drops a limit or an empty projection.
        return *join.partition_mode() == PartitionMode::Partitioned
            && is_unordered
            && !join.null_aware
            && node.fetch().is_none()
            && !node.schema().fields().is_empty();
    }
    if node.is::<RepartitionExec>() {
        return matches!(node.output_partitioning(), Partitioning::Hash(..)) && is_unordered;
    }
    if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
        // The codec drops an empty grouping set.
        return !aggregate.group_expr().has_grouping_set();
    }
    // No windows: the codec drops their `FILTER`.
    const PER_PARTITION: [&str; 7] = [
        "CooperativeExec",
        "FilterExec",
        "LocalLimitExec",
        "ProjectionExec",
        "SortExec",
        "SortExec(TopK)",
        "UnionExec",
    ];
    FEED_OPERATORS.contains(&node.name()) || PER_PARTITION.contains(&node.name())
}

/// Runs its input as one job, and has the same partitions.
struct ClusterExec {
    input: Arc<dyn ExecutionPlan>,
    offload: Offload,
    settings: Arc<[KeyValuePair]>,
    /// Starts when the first partition is read.
    job: Shared<BoxFuture<'static, Result<Arc<Finished>, Arc<DataFusionError>>>>,
    metrics: ExecutionPlanMetricsSet,
}

impl ClusterExec {
    fn new(
        input: Arc<dyn ExecutionPlan>,
        offload: Offload,
        settings: Arc<[KeyValuePair]>,
    ) -> Result<Self> {
        let codec = physical_codec();
        let plan = physical_plan_to_bytes_with_extension_codec(input.clone(), &*codec)?;
        physical_plan_from_bytes_with_extension_codec(&plan, &offload.functions, &*codec)?;
        let metrics = ExecutionPlanMetricsSet::new();
        let partitions = input.output_partitioning().partition_count();
        let job = run(offload.client.clone(), plan, settings.clone(), partitions, metrics.clone());
        let job = job.map_ok(Arc::new).map_err(Arc::new).boxed().shared();
        Ok(Self { input, offload, settings, job, metrics })
    }
}

async fn run(
    client: Arc<Client>,
    plan: Bytes,
    settings: Arc<[KeyValuePair]>,
    partitions: usize,
    metrics: ExecutionPlanMetricsSet,
) -> Result<Finished> {
    let job = client.run(&plan, &settings).await?;
    if !job.partitions.iter().map(|part| part.map_partition_id as usize).eq(0..partitions) {
        return exec_err!(
            "the scheduler's result lacks or repeats a partition; run the query again"
        );
    }
    // The rows are whole without their metrics.
    let operators = client.operators(&job).await.unwrap_or_default().into_iter();
    let feeds = operators.filter(|operator| FEED_OPERATORS.contains(&&*operator.operator_type));
    for metric in feeds.flat_map(|operator| operator.metrics) {
        if let Some(operator_metric::Metric::Count(count)) = metric.metric {
            MetricBuilder::new(&metrics).global_counter(count.name).add(count.value as usize);
        }
    }
    Ok(job)
}

impl ExecutionPlan for ClusterExec {
    fn name(&self) -> &str {
        "ClusterExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let [input] = &children[..] else { return internal_err!("ClusterExec has one input") };
        Ok(Arc::new(Self::new(input.clone(), self.offload.clone(), self.settings.clone())?))
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = self.job.clone().map(move |job| {
            match job.map_err(DataFusionError::Shared)?.partitions.get(partition) {
                Some(location) => Ok(fetch(location.clone())),
                None => internal_err!("ClusterExec has no partition {partition}"),
            }
        });
        // Decoding a plan may change the nullability and metadata of its columns.
        let schema = self.schema();
        let conform = move |batch: RecordBatch| {
            let (_, columns, rows) = batch.into_parts();
            let options = RecordBatchOptions::new().with_row_count(Some(rows));
            let batch = RecordBatch::try_new_with_options(schema.clone(), columns, &options);
            std::future::ready(batch.map_err(Into::into))
        };
        let batches = batches.try_flatten_stream().and_then(conform);
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

impl DisplayAs for ClusterExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        if format != DisplayFormatType::TreeRender {
            write!(f, "{}: ", self.name())?;
        }
        write!(f, "partitions={}", self.input.output_partitioning().partition_count())
    }
}

impl fmt::Debug for ClusterExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClusterExec").field("input", &self.input).finish_non_exhaustive()
    }
}
