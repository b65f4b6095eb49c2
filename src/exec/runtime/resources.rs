//! Shares out a query's cores and memory.

use std::collections::VecDeque;
use std::sync::Arc;

use async_stream::try_stream;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use futures::TryStreamExt;
use futures::stream::{BoxStream, FuturesUnordered};
use tokio::sync::{Semaphore, mpsc};

use crate::model::{Metrics, Result, spawn, timed};

/// Work is weighed in units of input. Small pieces wait on the store more than they compute,
/// so many run at once; a piece of `CORE` units or more keeps a core busy.
const UNIT_BYTES: u64 = 64 << 10;
const CORE: u32 = 128;
/// A partition needs about this much of a limited pool to read wide pages and still spill.
const MIN_PARTITION_BYTES: usize = 64 << 20;
/// A buffer spills past this size, however large the pool is.
const MAX_SHARE_BYTES: usize = 256 << 20;

pub(crate) fn memory_limit(context: &TaskContext) -> usize {
    match context.memory_pool().memory_limit() {
        MemoryLimit::Finite(bytes) => bytes,
        MemoryLimit::Infinite | MemoryLimit::Unknown => usize::MAX,
    }
}

/// How many partitions, and how many cores, a query may use.
pub(crate) fn parallelism(context: &TaskContext) -> usize {
    let affordable = memory_limit(context) / MIN_PARTITION_BYTES;
    context.session_config().target_partitions().min(affordable).max(1)
}

/// The cores that the partitions of one plan share within a process.
#[derive(Debug)]
pub(crate) struct Cores {
    count: usize,
    free: Semaphore,
}

impl Cores {
    pub fn new(context: &TaskContext) -> Arc<Self> {
        let count = parallelism(context);
        Arc::new(Self { count, free: Semaphore::new(count * CORE as usize) })
    }
}

#[derive(Clone)]
pub(crate) struct Resources {
    pub context: Arc<TaskContext>,
    pub metrics: Arc<Metrics>,
    pub batch_size: usize,
    /// What one buffer takes of the pool before it spills, so that readers and the rest of the
    /// query keep room. A partition has a few such buffers at a time.
    pub share: usize,
    /// Whether the consumer may want just the first rows, so that little is read ahead at first.
    pub may_stop_early: bool,
    /// `None` within a piece of [`Self::run_all`], which has its core already.
    cores: Option<Arc<Cores>>,
}

impl Resources {
    pub fn new(context: Arc<TaskContext>, cores: Arc<Cores>, metrics: Metrics) -> Self {
        Self {
            batch_size: context.session_config().batch_size().max(1),
            share: MAX_SHARE_BYTES.min(memory_limit(&context) / (10 * cores.count)),
            may_stop_early: false,
            context,
            metrics: Arc::new(metrics),
            cores: Some(cores),
        }
    }

    pub fn cores(&self) -> usize {
        self.cores.as_ref().map_or(1, |cores| cores.count)
    }

    /// These resources for a piece of [`Self::run_all`] that has pieces of its own.
    pub fn on_one_core(&self) -> Self {
        Self { cores: None, ..self.clone() }
    }

    pub fn reservation(&self, purpose: &str, can_spill: bool) -> MemoryReservation {
        // A fair pool gives each consumer that can spill an equal part, however little it holds.
        let can_spill = can_spill && self.context.runtime_env().disk_manager.tmp_files_enabled();
        let consumer =
            MemoryConsumer::new(format!("ChangesExec[{purpose}]")).with_can_spill(can_spill);
        consumer.register(self.context.memory_pool())
    }

    fn weight(&self, bytes: u64) -> u32 {
        let unit = UNIT_BYTES.min(self.share as u64 / u64::from(CORE)).max(1);
        bytes.div_ceil(unit).clamp(1, CORE.into()) as u32
    }

    /// Runs pieces of work, each given with its bytes of input, on the free cores.
    /// A piece must not wait for the feed's consumer.
    pub async fn run_all<F>(&self, pieces: Vec<(u64, F)>) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        self.run_each(pieces, |piece| piece).await
    }

    /// As [`Self::run_all`], with a piece made of each of `items` only when it is about to run.
    pub async fn run_each<T, F>(
        &self,
        items: Vec<T>,
        piece_of: impl Fn(T) -> (u64, F),
    ) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let mut running = FuturesUnordered::new();
        for item in items {
            let (bytes, piece) = piece_of(item);
            let Some(cores) = self.cores.clone() else {
                piece.await?;
                continue;
            };
            if running.len() == cores.count * CORE as usize {
                running.try_next().await?;
            }
            let weight = self.weight(bytes);
            running.push(spawn(timed(self.metrics.elapsed_compute.clone(), async move {
                let _permit = cores.free.acquire_many(weight).await;
                piece.await
            })));
        }
        running.try_collect().await
    }

    /// Chains streams, each given with its bytes of input, while the next ones run ahead.
    pub fn chain<T: Send + 'static>(
        &self,
        streams: impl Iterator<Item = (u64, BoxStream<'static, Result<T>>)> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let (resources, scale) = (self.clone(), self.clone());
        let mut streams = streams.map(move |(bytes, next)| (scale.weight(bytes), next)).peekable();
        Box::pin(try_stream! {
            let (mut running, mut load) = (VecDeque::new(), 0);
            let mut width = if resources.may_stop_early { 1 } else { CORE as usize };
            loop {
                while let Some((weight, stream)) =
                    streams.next_if(|(weight, _)| running.len() < width && load + weight <= 2 * CORE)
                {
                    let is_alone = running.is_empty() && streams.peek().is_none();
                    load += weight;
                    running.push_back((weight, if is_alone { stream } else { resources.ahead(stream) }));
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

    /// Runs `stream` as a task of its own, a few items ahead, until the result is dropped.
    pub fn ahead<T: Send + 'static>(
        &self,
        mut stream: BoxStream<'static, Result<T>>,
    ) -> BoxStream<'static, Result<T>> {
        let (sender, mut receiver) = mpsc::channel(3);
        let task = spawn(timed(self.metrics.elapsed_compute.clone(), async move {
            while let Some(item) = stream.try_next().await? {
                if sender.send(item).await.is_err() {
                    break;
                }
            }
            Ok(())
        }));
        Box::pin(try_stream! {
            while let Some(item) = receiver.recv().await {
                yield item;
            }
            // A closed channel alone does not show that the stream was read to its end.
            task.await?;
        })
    }
}

#[cfg(test)]
impl Resources {
    pub fn for_tests() -> Self {
        let context = Arc::new(TaskContext::default());
        Self::new(context.clone(), Cores::new(&context), Metrics::default())
    }
}
