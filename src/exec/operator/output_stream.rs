//! Hands a partition's batches to DataFusion.

use arrow::datatypes::SchemaRef;
use async_stream::try_stream;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, RecordOutput};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt};

use super::exec_spec::ExecSpec;
use crate::exec::emit::{StepItem, StepStream};
use crate::model::timed;

/// The rows of `items`, up to the query's limit.
pub(super) fn output_stream(
    spec: &ExecSpec,
    schema: SchemaRef,
    mut items: StepStream,
    metrics: &ExecutionPlanMetricsSet,
    partition: usize,
) -> SendableRecordBatchStream {
    let (table, baseline) = (spec.table.clone(), BaselineMetrics::new(metrics, partition));
    let is_restricted = spec.query.is_restricted;
    let mut left = spec.query.limit.filter(|_| spec.role.is_last()).unwrap_or(usize::MAX);
    let limited = try_stream! {
        while left > 0 {
            let item = timed(baseline.elapsed_compute().clone(), items.try_next()).await;
            match item.map_err(|error| error.concealed_if(is_restricted).in_table(&table))? {
                Some(StepItem::Rows(batch)) if batch.num_rows() > 0 => {
                    let batch = batch.slice(0, batch.num_rows().min(left));
                    left -= batch.num_rows();
                    yield batch.record_output(&baseline);
                }
                Some(_) => {}
                None => break,
            }
        }
    };
    Box::pin(RecordBatchStreamAdapter::new(schema, limited.boxed()))
}
