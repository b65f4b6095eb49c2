//! Bridges DataFusion's synchronous table functions and the asynchronous loading of a table.

use std::sync::LazyLock;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use datafusion::common::runtime::SpawnedTask;
use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};
use tracing::{Instrument, instrument::WithSubscriber};

use crate::model::{Error, Result};

/// A client whose connections belong to the blocked runtime would wait for ever.
const PATIENCE: Duration = Duration::from_secs(60);

/// Long-lived, because clients keep connections that die with the runtime that opened them.
static BACKGROUND: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("iceberg-changes")
        .enable_all()
        .build()
});

thread_local! {
    /// Set while this thread plans for a runtime that goes on running without it.
    static RUNNING: std::cell::RefCell<Option<Handle>> = const { std::cell::RefCell::new(None) };
}

/// Waits for `work` on whatever thread the planner runs.
pub(crate) fn wait_for<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let current = Handle::try_current()
        .ok()
        .filter(|handle| handle.runtime_flavor() == RuntimeFlavor::MultiThread);
    let running = RUNNING.with_borrow(Clone::clone);
    let must_leave_worker =
        running.is_none() && current.is_some() && tokio::task::try_id().is_some();
    let (runtime, patience) = match running.or(current) {
        Some(runtime) => (runtime, Duration::MAX),
        None => {
            let background = BACKGROUND
                .as_ref()
                .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
            (background.handle().clone(), PATIENCE)
        }
    };
    let (sender, receiver) = sync_channel(1);
    let task = runtime.spawn(
        async move { sender.send(work.await).is_ok() }.in_current_span().with_current_subscriber(),
    );
    let receive = || receiver.recv_timeout(patience);
    match if must_leave_worker { tokio::task::block_in_place(receive) } else { receive() } {
        Ok(result) => result,
        Err(RecvTimeoutError::Disconnected) => Err(Error::bug("loading a table ended early")),
        Err(RecvTimeoutError::Timeout) => {
            task.abort();
            Err(Error::unavailable(
                "loading the table took over a minute; on a current-thread runtime, run the query \
                 with this crate's `sql` function, which does not block the runtime",
            ))
        }
    }
}

/// Runs `planning` on a thread of its own, where [`wait_for`] blocks nothing else.
pub(crate) async fn off_runtime<T: Send + 'static>(
    planning: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    let (runtime, planning) =
        (Handle::current(), planning.in_current_span().with_current_subscriber());
    let task = SpawnedTask::spawn_blocking(move || {
        RUNNING.set(Some(runtime.clone()));
        let planned = runtime.block_on(planning);
        RUNNING.set(None);
        planned
    });
    task.join_unwind().await.map_err(|error| Error::bug(error.to_string()))
}
