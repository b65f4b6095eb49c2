//! The process's one Tokio runtime, and waiting for it from Python.
//!
//! The runtime's threads never take the GIL, so no caller can deadlock with them.
//!
//! A fork copies the runtime's locks and not its threads. So a child that was forked after the
//! runtime started refuses all work, and drops nothing that it inherited.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use datafusion::error::DataFusionError;
use datafusion_iceberg_changes::{Error, Result};
use futures::FutureExt;
use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use tokio::runtime::Runtime;

use crate::errors::{invalid, to_python};
use crate::logs::{collect_logs, forward_logs};

/// How long Ctrl-C and warnings may wait.
pub const TICK: Duration = Duration::from_millis(50);
/// How long an exit waits for a daemon thread, which may be in a call to a PyIceberg catalog.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

static WAITERS: AtomicUsize = AtomicUsize::new(0);
static EXITING_THREAD: OnceLock<ThreadId> = OnceLock::new();
static STARTED_BY: OnceLock<u32> = OnceLock::new();
static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();

fn runtime() -> Result<&'static Runtime> {
    if *STARTED_BY.get_or_init(std::process::id) != std::process::id() {
        return Err(invalid(
            "this process was forked after iceberg_changes had started its threads, which a fork \
             does not copy; use multiprocessing's `spawn` or `forkserver`, or fork before the first call",
        ));
    }
    let start = || {
        collect_logs();
        tokio::runtime::Builder::new_multi_thread()
            .thread_name("iceberg-changes")
            .enable_all()
            .build()
    };
    let started = RUNTIME.get_or_init(start).as_ref();
    started.map_err(|error| invalid(format!("cannot start threads: {error}")))
}

/// Runs `work` without the GIL, until it ends or a signal's handler raises.
pub fn wait<T: Send>(py: Python<'_>, work: impl Future<Output = Result<T>> + Send) -> PyResult<T> {
    let runtime = runtime().map_err(|error| to_python(py, error))?;
    let _waiter = Waiter::new();
    // Work that is given up is dropped within the runtime.
    let _entered = runtime.enter();
    let mut work = pin!(without_panic(work));
    loop {
        py.check_signals()?;
        if EXITING_THREAD.get().is_some_and(|exiting| *exiting != thread::current().id()) {
            return Err(PySystemExit::new_err(()));
        }
        let outcome = py.detach(|| runtime.block_on(tokio::time::timeout(TICK, &mut work)));
        forward_logs(py)?;
        if let Ok(outcome) = outcome {
            return outcome.map_err(|error| to_python(py, error));
        }
    }
}

/// Counts a thread that is within [`wait`].
struct Waiter;

impl Waiter {
    fn new() -> Self {
        WAITERS.fetch_add(1, Ordering::SeqCst);
        Waiter
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        WAITERS.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Ends the calls of daemon threads. Python would end those threads by unwinding them when they
/// next take the GIL, which aborts the process if Rust code is on their stack.
#[pyfunction]
pub fn at_exit(py: Python<'_>) -> PyResult<()> {
    if STARTED_BY.get().is_some_and(|id| *id != std::process::id()) {
        return Ok(());
    }
    EXITING_THREAD.get_or_init(|| thread::current().id());
    let deadline = Instant::now() + EXIT_PATIENCE;
    while WAITERS.load(Ordering::SeqCst) > 0 && Instant::now() < deadline {
        py.detach(|| thread::sleep(TICK / 10));
    }
    // A read that another library's thread drove may have left warnings behind.
    forward_logs(py)
}

/// Runs `work` for a thread that must not take the GIL.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    runtime()?.block_on(without_panic(work))
}

async fn without_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::from(DataFusionError::Internal(format!("{text} (in iceberg_changes)"))))
    })
}

/// The engine's state in a Python object. It is dropped within the runtime, and never in a forked
/// child, which could hang on it or remove its parent's spill files.
pub struct Held<T>(Option<T>);

impl<T> Held<T> {
    pub fn new(value: T) -> Self {
        Held(Some(value))
    }

    pub fn get(&self) -> Result<&T> {
        runtime()?;
        self.0.as_ref().ok_or_else(|| invalid("it has been dropped"))
    }

    pub fn get_mut(&mut self) -> Result<&mut T> {
        runtime()?;
        self.0.as_mut().ok_or_else(|| invalid("it has been dropped"))
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        match runtime() {
            Ok(runtime) => {
                let _entered = runtime.enter();
                self.0 = None;
            }
            Err(_) => std::mem::forget(self.0.take()),
        }
    }
}
