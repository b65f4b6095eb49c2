//! Rows on their way through a shuffle: the compared columns, then their step and side, then a
//! hash that is equal for rows which may cancel or pair.

use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch, UInt32Array};
use async_stream::try_stream;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::exec_spec::{ExecSpec, Role, tagged_schema};
use crate::exec::compare::ComparedColumns;
use crate::exec::emit::{StepItem, StepStream};
use crate::exec::source::{Candidates, StepSource};
use crate::format::Batches;
use crate::model::{Result, Side, batch_of};

/// A step's ordinal and a side, as one number.
pub(super) fn tag(ordinal: i32, side: Side) -> i64 {
    2 * i64::from(ordinal) + i64::from(side == Side::Insert)
}

/// `rows` of the step at `ordinal`, for the next round.
pub(super) fn tagged(
    spec: &ExecSpec,
    ordinal: i32,
    side: Side,
    rows: Batches,
) -> Result<StepStream> {
    let layout = ComparedColumns::of(&spec.query.output)?;
    let by_values = layout.has_row_id && spec.role == Role::Read;
    let key = layout.key.clone().filter(|_| !by_values).unwrap_or_else(|| layout.values());
    let schema = tagged_schema(&spec.query);
    let add_tags = move |batch: Result<RecordBatch>| {
        let batch = batch?;
        // Every machine must come to the same hash, whatever its processor.
        let hashes =
            key.encode(&batch)?.iter().map(|key| crc32fast::hash(key.data())).collect_vec();
        let (_, mut columns, count) = batch.into_parts();
        columns.push(Arc::new(Int64Array::from_value(tag(ordinal, side), count)));
        columns.push(Arc::new(UInt32Array::from(hashes)));
        batch_of(&schema, columns, count).map(StepItem::Rows)
    };
    Ok(rows.map(add_tags).boxed())
}

/// The first round: the rows of a partition's shares that do not cancel within their share.
pub(super) fn read_shares(spec: Arc<ExecSpec>, steps: Vec<StepSource>) -> StepStream {
    let shares: BoxStream<Result<StepStream>> = Box::pin(try_stream! {
        for step in steps {
            let ordinal = step.work.commit.ordinal;
            for share in &step.work.compared {
                let Candidates { buckets, certain } = step.read_group(share, &mut None).await?;
                for (side, files) in certain {
                    yield tagged(&spec, ordinal, side, step.rows.stream_whole(files))?;
                }
                for (side, rows) in buckets.into_iter().flatten() {
                    yield tagged(&spec, ordinal, side, rows.drain().await)?;
                }
            }
        }
    });
    shares.try_flatten().boxed()
}
