//! `SpillingJoinExec`, which takes a join's place once the optimizer has finished.

use std::fmt;
use std::sync::{Arc, OnceLock};

use datafusion::common::JoinType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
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
use super::hashed::{Plan, as_hash_join};
use super::rows::{Bucket, streamed};
use crate::exec::runtime::{Cores, Resources, StandIn};
use crate::format::Batches;
use crate::model::{Error, Metrics, Result};

/// `plan`, in which each join of bounded inputs can spill. No codec can send the result.
pub(crate) fn with_spilling_joins(plan: Plan) -> DataFusionResult<Plan> {
    let wrapped = plan.transform_up(|node| {
        if node.boundedness().is_unbounded() || as_hash_join(&node).is_none() {
            return Ok(Transformed::no(node));
        }
        let inputs = node.children().into_iter().cloned().collect();
        SpillingJoinExec::plan(node, inputs).map(Transformed::yes)
    });
    Ok(wrapped?.data)
}

#[derive(Clone)]
struct SpillingJoinExec {
    /// It reads the `stand_ins`.
    join: Plan,
    /// The same join, for buckets.
    hashed: Arc<HashJoinExec>,
    inputs: [Plan; 2],
    stand_ins: [Arc<StandIn>; 2],
    build_side: OnceLock<Shared<BoxFuture<'static, Result<Arc<BuildSide>>>>>,
    /// Of its work on buckets.
    metrics: ExecutionPlanMetricsSet,
}

impl SpillingJoinExec {
    fn plan(join: Plan, inputs: Vec<Plan>) -> DataFusionResult<Plan> {
        let inputs: [Plan; 2] = inputs.try_into().or(Err(Error::bug("a join has two inputs")))?;
        let stand_ins = inputs.each_ref().map(StandIn::like);
        let join = join.with_new_children(stand_ins.clone().map(|input| input as _).into())?;
        let hashed = as_hash_join(&join).ok_or_else(|| Error::bug("a join changed its kind"))?;
        let (hashed, metrics) = (Arc::new(hashed.build()?), ExecutionPlanMetricsSet::new());
        Ok(Arc::new(Self { join, hashed, inputs, stand_ins, build_side: OnceLock::new(), metrics }))
    }

    /// Whether each partition has a build side of its own.
    fn is_partitioned(&self) -> bool {
        self.hashed.mode == PartitionMode::Partitioned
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
            self.hashed.join_type,
            J::Left | J::LeftSemi | J::LeftAnti | J::LeftMark | J::Full
        );
        // A left row that all partitions share is judged by all of their rows, so the first takes those.
        let probe = match judges_left && !self.is_partitioned() {
            true if partition > 0 => return Ok(streamed(vec![])),
            true => execute_stream(input.clone(), context.clone())?,
            false => input.execute(partition, context.clone())?,
        };
        let (probe, keys) = (probe.err_into().boxed(), keys_of(&self.hashed).1);
        let right = Bucket::deal(&resources, probe, &keys, (left.len(), 0)).await?;
        let partitions = input.output_partitioning().partition_count();
        let rows = BucketJoin::new(self.hashed.clone(), resources, partitions).all(left, right, 0);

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

/// A partition that DataFusion's join has not heard of. Its other partitions would wait for that one's
/// part of their dynamic filter, so the join is told if it is dropped.
struct Unbegun {
    join: Option<SpillingJoinExec>,
    partition: usize,
    context: Arc<TaskContext>,
}

impl Drop for Unbegun {
    fn drop(&mut self) {
        if let Some(own) = self.join.take().filter(SpillingJoinExec::is_partitioned) {
            own.stand_ins.iter().for_each(|input| input.hand(self.partition, streamed(vec![])));
            drop(own.join.execute(self.partition, self.context.clone()));
        }
    }
}

impl ExecutionPlan for SpillingJoinExec {
    fn name(&self) -> &str {
        "SpillingJoinExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.join.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.inputs.iter().collect()
    }

    fn with_new_children(self: Arc<Self>, inputs: Vec<Plan>) -> DataFusionResult<Plan> {
        Self::plan(self.join.clone(), inputs)
    }

    fn reset_state(self: Arc<Self>) -> DataFusionResult<Plan> {
        Self::plan(self.join.clone().reset_state()?, self.inputs.to_vec())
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
            let (keys, count) = (keys_of(&self.hashed).0, bucket_count(&self.hashed));
            BuildSide::read(resources.clone(), input, keys, count).boxed().shared()
        });
        let (own, built) = (self.clone(), built.clone());
        let unbegun = Unbegun { join: Some(self.clone()), partition, context };
        let rows = async move {
            let mut unbegun = unbegun;
            let built = built.await?;
            unbegun.join = None;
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

impl DisplayAs for SpillingJoinExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        if format != DisplayFormatType::TreeRender {
            f.write_str("Spilling")?;
        }
        self.join.fmt_as(format, f)
    }
}

impl fmt::Debug for SpillingJoinExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}
