//! Gives DataFusion's whole-partition window operator a few partitions at a time.
//!
//! It would hold all of its input, and tell the memory pool nothing of that.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::partition;
use async_stream::try_stream;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{Stream, StreamExt, stream};
use itertools::Itertools;

use super::runtime::StandIn;
use crate::model::Error;

type Plan = Arc<dyn ExecutionPlan>;

const BATCHES_PER_CHUNK: usize = 4;

/// `plan`, in which no window holds much more than one of its partitions. No codec can send the result.
pub(super) fn with_chunked_windows(plan: Plan) -> Result<Plan> {
    let wrapped = plan.transform_up(|node| {
        let Some(window) = node.downcast_ref::<WindowAggExec>() else {
            return Ok(Transformed::no(node));
        };
        match window.window_expr().first().map(|call| call.partition_by()) {
            Some(keys @ [_, ..]) => {
                let (keys, input) = (keys.to_vec(), window.input().clone());
                ChunkedWindowExec::plan(node, keys, input).map(Transformed::yes)
            }
            _ => Ok(Transformed::no(node)),
        }
    });
    Ok(wrapped?.data)
}

#[derive(Clone, Debug)]
struct ChunkedWindowExec {
    /// It reads the `stand_in`.
    window: Plan,
    /// Those of `PARTITION BY`, by which the input is sorted.
    keys: Vec<PhysicalExprRef>,
    input: Plan,
    stand_in: Arc<StandIn>,
}

impl ChunkedWindowExec {
    fn plan(window: Plan, keys: Vec<PhysicalExprRef>, input: Plan) -> Result<Plan> {
        let stand_in = StandIn::like(&input);
        let window = window.with_new_children(vec![stand_in.clone()])?;
        Ok(Arc::new(Self { window, keys, input, stand_in }))
    }
}

/// The `rows`, in chunks that each end where their `keys` change.
fn chunks(
    rows: SendableRecordBatchStream,
    keys: Vec<PhysicalExprRef>,
) -> impl Stream<Item = Result<Vec<RecordBatch>>> {
    try_stream! {
        let mut chunk = Vec::new();
        for await batch in rows {
            let mut batch: RecordBatch = batch?;
            if chunk.len() >= BATCHES_PER_CHUNK {
                let start = start_of_last_partition(&batch, &keys)?;
                if start > 0 {
                    chunk.push(batch.slice(0, start));
                    batch = batch.slice(start, batch.num_rows() - start);
                    yield std::mem::take(&mut chunk);
                }
            }
            chunk.push(batch);
        }
        yield chunk;
    }
}

fn start_of_last_partition(batch: &RecordBatch, keys: &[PhysicalExprRef]) -> Result<usize> {
    let values = keys.iter().map(|key| key.evaluate(batch)?.into_array(batch.num_rows()));
    let values: Vec<_> = values.try_collect()?;
    Ok(partition(&values)?.ranges().last().map_or(0, |last| last.start))
}

impl ExecutionPlan for ChunkedWindowExec {
    fn name(&self) -> &str {
        "ChunkedWindowExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.window.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut inputs: Vec<Plan>) -> Result<Plan> {
        let input = inputs.pop().ok_or_else(|| Error::bug("a window has no input"))?;
        Self::plan(self.window.clone(), self.keys.clone(), input)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (own, input) = (self.clone(), self.input.execute(partition, context.clone())?);
        let rows = try_stream! {
            for await chunk in chunks(input, own.keys.clone()) {
                own.stand_in.hand(partition, stream::iter(chunk?).map(Ok).boxed());
                for await batch in own.window.execute(partition, context.clone())? {
                    yield batch?;
                }
            }
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.window.metrics()
    }
}

impl DisplayAs for ChunkedWindowExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        if format != DisplayFormatType::TreeRender {
            f.write_str("Chunked")?;
        }
        self.window.fmt_as(format, f)
    }
}
