//! Waits for a table where DataFusion cannot: in a table function, a codec or a list of names.

use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor, worker_index};

use crate::model::{Error, Result};

/// A client whose connections belong to a blocked runtime would wait for ever.
const PATIENCE: Duration = Duration::from_secs(60);
/// A blocked runtime holds back the wake-ups of `yield_now`.
const POLL_AGAIN_AFTER: Duration = Duration::from_millis(50);

/// Long-lived, because clients keep connections that die with the runtime that opened them.
static BACKGROUND: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("iceberg-changes")
        .enable_all()
        .build()
});

/// Polls `work` on this thread, so that it sees the caller's task-locals. Its timers, sockets and
/// file reads go to a runtime of our own, so it needs no thread of the caller's, which may all be
/// waiting here.
pub(crate) fn wait_for<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let background = BACKGROUND
        .as_ref()
        .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
    let wait = || {
        let _context = background.enter();
        poll_until_ready(tokio::task::coop::unconstrained(work))
    };
    // Within another wait, as when an access hook runs a query, the current runtime is ours.
    let has_workers = Handle::try_current().is_ok_and(|handle| {
        handle.runtime_flavor() == RuntimeFlavor::MultiThread
            && handle.id() != background.handle().id()
    });
    // Only a worker has tasks to hand over. In a `LocalSet`, which runs on none, this would panic.
    if has_workers && worker_index().is_some() { tokio::task::block_in_place(wait) } else { wait() }
}

fn poll_until_ready<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let (mut work, started) = (pin!(work), Instant::now());
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    while started.elapsed() < PATIENCE {
        match work.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => thread::park_timeout(POLL_AGAIN_AFTER),
        }
    }
    Err(Error::unavailable(
        "loading the table took over a minute while it blocked the planner; plan the query with \
         this crate's `sql` or `load_tables`, which block no thread",
    ))
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
