//! `SpillingHashJoinExec`, which takes a hash join's place once the optimizer has finished.

use std::fmt;
use std::sync::{Arc, OnceLock};

use datafusion::common::JoinType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder, PartitionMode};
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
    execute_stream,
};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};

use super::buckets::{BucketJoin, bucket_count, keys_of, without_limit};
use super::build_side::BuildSide;
use super::rows::{Bucket, streamed};
use crate::exec::runtime::{Cores, Resources, StandIn};
use crate::format::Batches;
use crate::model::{Error, Metrics, Result};

type Plan = Arc<dyn ExecutionPlan>;

/// `plan`, in which each hash join of bounded inputs can spill. No codec can send the result.
pub(crate) fn with_spilling_joins(plan: Plan) -> DataFusionResult<Plan> {
    let wrapped = plan.transform_up(|node| match node.downcast_ref::<HashJoinExec>() {
        Some(join) if !node.boundedness().is_unbounded() => {
            let inputs = vec![join.left().clone(), join.right().clone()];
            SpillingHashJoinExec::plan(join.builder(), inputs).map(Transformed::yes)
        }
        _ => Ok(Transformed::no(node)),
    });
    Ok(wrapped?.data)
}

#[derive(Clone)]
struct SpillingHashJoinExec {
    /// It reads the `stand_ins`.
    join: Arc<HashJoinExec>,
    inputs: [Plan; 2],
    stand_ins: [Arc<StandIn>; 2],
    build_side: OnceLock<Shared<BoxFuture<'static, Result<Arc<BuildSide>>>>>,
    /// Of its work on buckets.
    metrics: ExecutionPlanMetricsSet,
}

impl SpillingHashJoinExec {
    fn plan(join: HashJoinExecBuilder, inputs: Vec<Plan>) -> DataFusionResult<Plan> {
        let inputs: [Plan; 2] = inputs.try_into().or(Err(Error::bug("a join has two inputs")))?;
        let stand_ins = inputs.each_ref().map(StandIn::like);
        let join = join.with_new_children(stand_ins.clone().map(|input| input as _).into())?;
        let (join, metrics) = (Arc::new(join.build()?), ExecutionPlanMetricsSet::new());
        Ok(Arc::new(Self { join, inputs, stand_ins, build_side: OnceLock::new(), metrics }))
    }

    /// Whether each partition has a build side of its own.
    fn is_partitioned(&self) -> bool {
        self.join.mode == PartitionMode::Partitioned
    }

    async fn rows(
        self,
        partition: usize,
        resources: Resources,
        built: &BuildSide,
    ) -> Result<Batches> {
        let context = &resources.context;
        match built {
            BuildSide::Held(reservations) => {
                let probe = self.inputs[1].execute(partition, context.clone())?;
                self.stand_ins[1].hand(partition, probe.err_into().boxed());
                let joined = self.join.execute(partition, without_limit(context))?;
                let own = reservations.get(partition).filter(|_| self.is_partitioned());
                let own = own.map(|reservation| reservation.split(reservation.size()));
                let release = stream::iter([own]).filter_map(async |_| None);
                Ok(joined.err_into().chain(release).boxed())
            }
            BuildSide::Dealt(buckets) => {
                let own = buckets.get(if self.is_partitioned() { partition } else { 0 });
                let own = own.ok_or_else(|| Error::bug("a join lacks a partition"))?;
                self.of_buckets(partition, resources, own.clone()).await
            }
        }
    }

    async fn of_buckets(
        self,
        partition: usize,
        resources: Resources,
        left: Vec<Bucket>,
    ) -> Result<Batches> {
        use JoinType as J;
        let (input, context) = (&self.inputs[1], resources.context.clone());
        let judges_left = matches!(
            self.join.join_type,
            J::Left | J::LeftSemi | J::LeftAnti | J::LeftMark | J::Full
        );
        // A left row that all partitions share is judged by all of their rows, so the first takes those.
        let probe = match judges_left && !self.is_partitioned() {
            true if partition > 0 => return Ok(streamed(vec![])),
            true => execute_stream(input.clone(), context.clone())?,
            false => input.execute(partition, context.clone())?,
        };
        let (probe, keys) = (probe.err_into().boxed(), keys_of(&self.join).1);
        let right = Bucket::deal(&resources, probe, &keys, (left.len(), 0)).await?;
        let partitions = input.output_partitioning().partition_count();
        let rows = BucketJoin::new(self.join.clone(), resources, partitions).all(left, right, 0);

        // The optimizer has relied on the join's order and limit.
        let mut plan = StandIn::of(self.schema(), rows);
        if let Some(order) = self.properties().output_ordering() {
            plan = Arc::new(SortExec::new(order.clone(), plan).with_fetch(self.fetch()));
        } else if self.fetch().is_some() {
            plan = Arc::new(GlobalLimitExec::new(plan, 0, self.fetch()));
        }
        let output_rows = MetricBuilder::new(&self.metrics).output_rows(partition);
        let rows =
            plan.execute(0, context)?.inspect_ok(move |rows| output_rows.add(rows.num_rows()));
        Ok(rows.err_into().boxed())
    }
}

impl ExecutionPlan for SpillingHashJoinExec {
    fn name(&self) -> &str {
        "SpillingHashJoinExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.join.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.inputs.iter().collect()
    }

    fn with_new_children(self: Arc<Self>, inputs: Vec<Plan>) -> DataFusionResult<Plan> {
        Self::plan(self.join.builder(), inputs)
    }

    fn reset_state(self: Arc<Self>) -> DataFusionResult<Plan> {
        Self::plan(self.join.builder().reset_state(), self.inputs.to_vec())
    }

    fn fetch(&self) -> Option<usize> {
        self.join.fetch()
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> DataFusionResult<SendableRecordBatchStream> {
        let metrics = Metrics {
            spill_count: MetricBuilder::new(&self.metrics).spill_count(partition),
            spilled_bytes: MetricBuilder::new(&self.metrics).spilled_bytes(partition),
            ..Default::default()
        };
        let resources = Resources::new(context.clone(), Cores::new(&context), metrics);
        let built = self.build_side.get_or_init(|| {
            let input = (self.inputs[0].clone(), self.stand_ins[0].clone());
            let (keys, count) = (keys_of(&self.join).0, bucket_count(&self.join));
            BuildSide::read(resources.clone(), input, keys, count).boxed().shared()
        });
        let (own, built) = (self.clone(), built.clone());
        let rows = async move {
            let built = built.await?;
            let rows = own.rows(partition, resources, &built).await?;
            // The plan may be dropped before its stream.
            Ok::<_, Error>(rows.inspect(move |_| _ = &built))
        };
        let rows = rows.try_flatten_stream().err_into();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let mut all = self.join.metrics()?;
        self.metrics.clone_inner().iter().for_each(|metric| all.push(metric.clone()));
        Some(all)
    }
}

impl DisplayAs for SpillingHashJoinExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        if format != DisplayFormatType::TreeRender {
            f.write_str("Spilling")?;
        }
        self.join.fmt_as(format, f)
    }
}

impl fmt::Debug for SpillingHashJoinExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}
