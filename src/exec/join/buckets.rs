//! Joins a pair of buckets within a fixed room, whatever their sizes and keys.

use std::sync::Arc;

use async_stream::try_stream;
use datafusion::common::JoinType;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder, PartitionMode};
use futures::{StreamExt, TryStreamExt, stream};

use super::rows::{Bucket, LEAST_ROOM, streamed};
use crate::exec::runtime::{Resources, StandIn, memory_limit};
use crate::format::Batches;
use crate::model::{Result, batch_of};

const MOST_BUCKETS: usize = 32;
/// A bucket that is still too large at this depth has few keys.
const MOST_DEPTH: u64 = 4;

/// Into how many buckets a side goes at first. For `NOT IN`, a NULL key concerns all rows.
pub(super) fn bucket_count(join: &HashJoinExec) -> usize {
    let has_one_key = join.on().iter().all(|(key, _)| key.is::<Literal>());
    if join.null_aware || has_one_key { 1 } else { MOST_BUCKETS }
}

/// Those of the left side, and those of the right.
pub(super) fn keys_of(join: &HashJoinExec) -> (Vec<PhysicalExprRef>, Vec<PhysicalExprRef>) {
    join.on().iter().cloned().unzip()
}

/// For DataFusion's join, whose memory is reserved already. It could not spill if it were refused.
pub(super) fn without_limit(context: &TaskContext) -> Arc<TaskContext> {
    Arc::new(TaskContext::default().with_session_config(context.session_config().clone()))
}

#[derive(Clone, Copy)]
enum BuildOn {
    Left,
    Right,
}

pub(super) struct BucketJoin {
    join: Arc<HashJoinExec>,
    resources: Resources,
    /// For one table at a time.
    room: MemoryReservation,
}

impl BucketJoin {
    /// For one of so many `partitions`.
    pub fn new(join: Arc<HashJoinExec>, resources: Resources, partitions: usize) -> Arc<Self> {
        let room = resources.reservation("join", false);
        let mut wanted = memory_limit(&resources.context) / 4 / partitions;
        while room.try_grow(wanted).is_err() && wanted > LEAST_ROOM {
            wanted /= 2;
        }
        Arc::new(Self { join, resources, room })
    }

    fn room(&self) -> usize {
        self.room.size().max(LEAST_ROOM)
    }

    /// Of buckets that were dealt at `depth`.
    pub fn all(self: Arc<Self>, left: Vec<Bucket>, right: Vec<Bucket>, depth: u64) -> Batches {
        let pair = move |(left, right)| {
            let own = self.clone();
            async move { own.pair(left, right, depth).await }
        };
        stream::iter(left.into_iter().zip(right)).then(pair).try_flatten().boxed()
    }

    async fn pair(self: Arc<Self>, left: Bucket, right: Bucket, depth: u64) -> Result<Batches> {
        let (room, rows) = (self.room(), [left.rows.read().await, right.rows.read().await]);
        let (weight, side) = match right.weight < left.weight && !self.join.null_aware {
            true => (right.weight, BuildOn::Right),
            false => (left.weight, BuildOn::Left),
        };
        if weight <= room {
            return self.run(self.join.builder(), rows, side);
        }
        if depth == MOST_DEPTH || bucket_count(&self.join) == 1 {
            return Ok(self.in_parts(left, right));
        }
        let how = ((2 * weight).div_ceil(room).min(MOST_BUCKETS), depth + 1);
        let ([left_rows, right_rows], keys) = (rows, keys_of(&self.join));
        let lefts = Bucket::deal(&self.resources, left_rows, &keys.0, how).await?;
        let rights = Bucket::deal(&self.resources, right_rows, &keys.1, how).await?;
        let has_one_key = lefts.iter().any(|bucket| bucket.rows.rows() == left.rows.rows());
        Ok(self.all(lefts, rights, if has_one_key { MOST_DEPTH } else { depth + 1 }))
    }

    /// Joins each part of one side with all of the other. It takes the side whose rows are judged alone.
    fn in_parts(self: Arc<Self>, left: Bucket, right: Bucket) -> Batches {
        use JoinType as J;
        Box::pin(try_stream! {
            let (kind, room, join) = (self.join.join_type, self.room(), || self.join.builder());
            let keeps_right = matches!(kind, J::Right | J::RightSemi | J::RightAnti | J::RightMark);
            if !keeps_right {
                for await part in left.parts(room).await {
                    let join = join().with_type(if kind == J::Full { J::Left } else { kind });
                    for await batch in self.run(join, [part?, right.rows.read().await], BuildOn::Left)? {
                        yield batch?;
                    }
                }
            }
            if keeps_right || kind == J::Full {
                for await part in right.parts(room).await {
                    let rows = [left.rows.read().await, part?];
                    let joined = match kind {
                        J::Full => self.unmatched_right(rows)?,
                        _ => self.run(join(), rows, BuildOn::Right)?,
                    };
                    for await batch in joined {
                        yield batch?;
                    }
                }
            }
        })
    }

    /// The rows of a full join that have no left side.
    fn unmatched_right(&self, rows: [Batches; 2]) -> Result<Batches> {
        let anti = self.join.builder().with_type(JoinType::RightAnti).with_projection(None);
        let unmatched = self.execute(anti, rows, BuildOn::Right)?;
        self.run(self.join.builder(), [streamed(vec![]), unmatched], BuildOn::Left)
    }

    /// As [`Self::execute`], in the whole join's schema.
    fn run(&self, join: HashJoinExecBuilder, rows: [Batches; 2], side: BuildOn) -> Result<Batches> {
        let schema = self.join.schema();
        let batches = self.execute(join, rows, side)?.map(move |batch| {
            batch.and_then(|batch| batch_of(&schema, batch.columns().to_vec(), batch.num_rows()))
        });
        Ok(batches.boxed())
    }

    fn execute(
        &self,
        join: HashJoinExecBuilder,
        [left, right]: [Batches; 2],
        side: BuildOn,
    ) -> Result<Batches> {
        let inputs = vec![
            StandIn::of(self.join.left().schema(), left),
            StandIn::of(self.join.right().schema(), right),
        ];
        let join = join.reset_state().with_fetch(None).with_new_children(inputs)?;
        let join = join.with_partition_mode(PartitionMode::CollectLeft).build()?;
        let join: Arc<dyn ExecutionPlan> = match side {
            BuildOn::Left => Arc::new(join),
            BuildOn::Right => join.swap_inputs(PartitionMode::CollectLeft)?,
        };
        Ok(join.execute(0, without_limit(&self.resources.context))?.err_into().boxed())
    }
}
