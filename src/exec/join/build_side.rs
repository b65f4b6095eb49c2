//! Reads a join's build side: into memory if it fits, and else into buckets.
//!
//! All partitions decide together, since DataFusion's wait for each other to make their dynamic filter.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::RecordBatch;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};

use super::rows::{Bucket, LEAST_ROOM, streamed, weight_of};
use crate::exec::runtime::{Resources, StandIn, compacted, memory_limit};
use crate::format::Batches;
use crate::model::{Result, spawn};

/// One entry for each partition.
pub(super) enum BuildSide {
    /// Its stand-in has the rows. These cover them and their table.
    Held(Vec<MemoryReservation>),
    Dealt(Vec<Vec<Bucket>>),
}

/// A partition, of which the first rows have been read.
struct Begun {
    first: Vec<RecordBatch>,
    rest: Batches,
    reservation: MemoryReservation,
}

impl BuildSide {
    /// If it does not fit, each partition of `input` goes into `bucket_count` buckets.
    pub async fn read(
        resources: Resources,
        (input, stand_in): (Arc<dyn ExecutionPlan>, Arc<StandIn>),
        keys: Vec<PhysicalExprRef>,
        bucket_count: usize,
    ) -> Result<Arc<Self>> {
        let (is_too_large, mut reading) = (Arc::new(AtomicBool::new(false)), Vec::new());
        for partition in 0..input.output_partitioning().partition_count() {
            let rows = input.execute(partition, resources.context.clone())?.err_into().fuse();
            reading.push(spawn(begin(resources.clone(), rows.boxed(), is_too_large.clone())));
        }
        let partitions = try_join_all(reading).await?.into_iter();
        if !is_too_large.load(Ordering::Relaxed) {
            let hand = |(partition, begun): (usize, Begun)| {
                stand_in.hand(partition, streamed(begun.first));
                begun.reservation
            };
            return Ok(Arc::new(Self::Held(partitions.enumerate().map(hand).collect())));
        }
        let deal = |Begun { first, rest, reservation }| {
            let (resources, keys) = (resources.clone(), keys.clone());
            let first = streamed(first).inspect_ok(move |batch| {
                reservation.shrink(weight_of(batch).min(reservation.size()));
            });
            let rows = first.chain(rest).boxed();
            spawn(async move { Bucket::deal(&resources, rows, &keys, (bucket_count, 0)).await })
        };
        Ok(Arc::new(Self::Dealt(try_join_all(partitions.map(deal)).await?)))
    }
}

/// Reads until the rows end, or those of some partition are too many.
async fn begin(
    resources: Resources,
    mut rest: Batches,
    is_too_large: Arc<AtomicBool>,
) -> Result<Begun> {
    let (context, mut first, mut held) = (&resources.context, Vec::new(), 0);
    let reservation = resources.reservation("join", false);
    // A table cannot give memory back, so it leaves some to the rest of the query.
    let most = match context.runtime_env().disk_manager.tmp_files_enabled() {
        true => memory_limit(context) / 3 * 2,
        false => usize::MAX,
    };
    while !is_too_large.load(Ordering::Relaxed)
        && let Some(batch) = rest.try_next().await?
    {
        let batch = compacted(&batch)?;
        let weight = weight_of(&batch);
        first.push(batch);
        held += weight;
        let fits = context.memory_pool().reserved() + weight <= most
            && reservation.try_resize(held).is_ok();
        if !fits && held > LEAST_ROOM {
            is_too_large.store(true, Ordering::Relaxed);
        }
    }
    Ok(Begun { first, rest, reservation })
}
