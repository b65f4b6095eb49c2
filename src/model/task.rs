//! Work that runs on a core of its own, and the time that it computes.

use std::future::poll_fn;
use std::pin::pin;

use datafusion::common::runtime::SpawnedTask;
use datafusion::physical_plan::metrics::Time;
use tracing::Instrument;

use super::error::{Error, Result};

/// Starts `work` as a task. Dropping the result stops it.
pub(crate) fn spawn<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> + Send + 'static {
    outcome(SpawnedTask::spawn(work.in_current_span()))
}

/// Runs `work`, which waits on a disk, off the runtime's workers.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    outcome(SpawnedTask::spawn_blocking(work)).await
}

async fn outcome<T: 'static>(task: SpawnedTask<Result<T>>) -> Result<T> {
    task.await.map_err(|error| Error::bug(format!("a task ended early: {error}")))?
}

/// Adds the time that `work` computes, and none that it waits, to `time`.
pub(crate) async fn timed<T>(time: Time, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|context| {
        let _timer = time.timer();
        work.as_mut().poll(context)
    })
    .await
}
