//! Shares out a query's cores and memory.

use std::collections::VecDeque;
use std::sync::Arc;

use async_stream::try_stream;
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use futures::TryStreamExt;
use futures::stream::{BoxStream, FuturesUnordered};
use tokio::sync::{Semaphore, mpsc};
use tracing::Instrument;

use crate::model::{Error, Metrics, Result};

/// Work is weighed in units of input. Small pieces wait on the store more than they compute,
/// so many run at once; a piece of `CORE` units or more keeps a core busy.
const UNIT_BYTES: u64 = 256 << 10;
const CORE: u32 = 32;
/// A partition needs about this much of a limited pool to read wide pages and still spill.
const MIN_PARTITION_BYTES: usize = 64 << 20;

fn limit(pool: &dyn MemoryPool) -> Option<usize> {
    match pool.memory_limit() {
        MemoryLimit::Finite(bytes) => Some(bytes),
        MemoryLimit::Infinite | MemoryLimit::Unknown => None,
    }
}

/// How many partitions, and how many cores, a query may use.
pub(super) fn parallelism(context: &TaskContext) -> usize {
    let affordable = limit(context.memory_pool().as_ref())
        .map_or(usize::MAX, |bytes| bytes / MIN_PARTITION_BYTES);
    context.session_config().target_partitions().min(affordable).max(1)
}

/// The cores that the partitions of one plan share within a process.
#[derive(Debug)]
pub(super) struct Cores {
    count: usize,
    free: Semaphore,
}

impl Cores {
    pub fn new(count: usize) -> Self {
        Self { count, free: Semaphore::new(count * CORE as usize) }
    }
}

#[derive(Clone)]
pub(super) struct Resources {
    pub context: Arc<TaskContext>,
    pub metrics: Metrics,
    pub batch_size: usize,
    /// What one buffer takes of a limited pool before it spills, so that readers and the rest
    /// of the query keep room. A partition has a few such buffers at a time.
    pub share: usize,
    cores: Arc<Cores>,
}

impl Resources {
    pub fn new(context: Arc<TaskContext>, cores: Arc<Cores>, metrics: Metrics) -> Self {
        let share = limit(context.memory_pool().as_ref())
            .map_or(usize::MAX / 8, |bytes| bytes / (10 * cores.count));
        Self {
            batch_size: context.session_config().batch_size().max(1),
            share,
            context,
            metrics,
            cores,
        }
    }

    pub fn cores(&self) -> usize {
        self.cores.count
    }

    pub fn reservation(&self, purpose: &str, can_spill: bool) -> MemoryReservation {
        let consumer =
            MemoryConsumer::new(format!("ChangesExec[{purpose}]")).with_can_spill(can_spill);
        consumer.register(self.context.memory_pool())
    }

    fn weight(&self, bytes: u64) -> u32 {
        let unit = UNIT_BYTES.min(self.share as u64 / u64::from(CORE)).max(1);
        bytes.div_ceil(unit).clamp(1, CORE.into()) as u32
    }

    /// Runs pieces of work, each given with its bytes of input, on the free cores.
    /// A piece must not wait for the feed's consumer, nor call this itself.
    pub async fn run_all<F>(&self, pieces: Vec<(u64, F)>) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let mut running = FuturesUnordered::new();
        for (bytes, piece) in pieces {
            if running.len() == self.cores.count * CORE as usize {
                running.try_next().await?;
            }
            let (cores, weight) = (self.cores.clone(), self.weight(bytes));
            running.push(finish(spawn(async move {
                let _permit = cores.free.acquire_many(weight).await;
                piece.await
            })));
        }
        running.try_collect().await
    }

    /// Chains streams, each given with its bytes of input, while the next ones run ahead.
    /// The lookahead starts at none and grows, so that a `LIMIT` reads little.
    pub fn chain<T: Send + 'static>(
        &self,
        streams: impl Iterator<Item = (u64, BoxStream<'static, Result<T>>)> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let resources = self.clone();
        let mut streams =
            streams.map(move |(bytes, stream)| (resources.weight(bytes), stream)).peekable();
        Box::pin(try_stream! {
            let (mut running, mut load, mut width) = (VecDeque::new(), 0, 1);
            loop {
                while let Some((weight, stream)) =
                    streams.next_if(|(weight, _)| running.len() < width && load + weight <= 2 * CORE)
                {
                    load += weight;
                    running.push_back((weight, ahead(stream)));
                }
                let Some((weight, mut stream)) = running.pop_front() else { break };
                while let Some(item) = stream.try_next().await? {
                    yield item;
                }
                load -= weight;
                width = (2 * width).min(CORE as usize);
            }
        })
    }
}

fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> SpawnedTask<T> {
    SpawnedTask::spawn(work.in_current_span())
}

async fn finish<T: 'static>(task: SpawnedTask<Result<T>>) -> Result<T> {
    task.await.map_err(|error| Error::bug(format!("a task ended early: {error}")))?
}

/// Runs `stream` as a task of its own, a few items ahead, until the result is dropped.
pub(super) fn ahead<T: Send + 'static>(
    mut stream: BoxStream<'static, Result<T>>,
) -> BoxStream<'static, Result<T>> {
    let (sender, mut receiver) = mpsc::channel(3);
    let task = spawn(async move {
        while let Some(item) = stream.try_next().await? {
            if sender.send(item).await.is_err() {
                break;
            }
        }
        Ok(())
    });
    Box::pin(try_stream! {
        while let Some(item) = receiver.recv().await {
            yield item;
        }
        // A closed channel alone does not show that the stream was read to its end.
        finish(task).await?;
    })
}
