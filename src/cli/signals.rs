//! SIGINT and SIGTERM: the first asks the command to stop, and the second stops the process.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use datafusion::execution::DiskManager;
use datafusion::prelude::SessionContext;
use futures::FutureExt;
use tokio::sync::oneshot;

use crate::cli::failure::{Failure, Result};

/// How long a query may take to stop. It cannot while a full pipe blocks its output.
const QUERY_PATIENCE: Duration = Duration::from_secs(3);

/// Is ready at the first signal, for a reader that may first finish its step.
pub fn stop_at_boundary(ctx: &SessionContext) -> io::Result<impl Future<Output = ()> + use<>> {
    stop_request(ctx, async {
        tracing::warn!("stopping at the next step boundary; a second signal stops at once");
        std::future::pending().await
    })
}

/// Is ready at the first signal, for a writer that then rolls back, unless it is committing.
pub fn stop_at_once(ctx: &SessionContext) -> io::Result<impl Future<Output = ()> + use<>> {
    stop_request(ctx, async {
        tracing::warn!("stopping; what is not committed is rolled back");
        std::future::pending().await
    })
}

/// Is ready at the first signal, for a query, which is then dropped.
pub fn stop_query(ctx: &SessionContext) -> io::Result<impl Future<Output = ()> + use<>> {
    stop_request(ctx, async { tokio::time::sleep(QUERY_PATIENCE).await })
}

/// Runs `work`, which the first signal ends as a failure.
pub async fn unless_stopped<T>(
    ctx: &SessionContext,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        () = stop_query(ctx)? => {
            remove_spill_files(&ctx.runtime_env().disk_manager);
            Err(Failure::Error("stopped by a signal".to_owned()))
        }
        outcome = work => outcome,
    }
}

/// From the first signal on, the process has until `patience` is ready or a second one comes.
fn stop_request<F: Future<Output = ()> + Send + 'static>(
    ctx: &SessionContext,
    patience: F,
) -> io::Result<impl Future<Output = ()> + use<F>> {
    let (sender, receiver) = oneshot::channel();
    let (mut signals, disk) = (Signals::new()?, Arc::downgrade(&ctx.runtime_env().disk_manager));
    tokio::spawn(async move {
        signals.next().await;
        sender.send(()).ok();
        tokio::select! {
            () = patience => {}
            () = signals.next() => {}
        }
        if let Some(disk) = disk.upgrade() {
            remove_spill_files(&disk);
        }
        std::process::exit(1);
    });
    Ok(receiver.map(drop))
}

/// For work that will not get to drop its files.
pub fn remove_spill_files(disk: &DiskManager) {
    for folder in disk.temp_dir_paths() {
        // A task may add a file while the folder is emptied.
        let _ = (0..3).any(|_| std::fs::remove_dir_all(&folder).is_ok());
    }
}

/// Is ready from the first signal on, for a server that stops by itself.
#[cfg(feature = "ballista")]
pub fn received() -> io::Result<impl Future<Output = ()>> {
    let mut signals = Signals::new()?;
    Ok(async move { signals.next().await })
}

#[cfg(unix)]
struct Signals {
    interrupt: tokio::signal::unix::Signal,
    terminate: tokio::signal::unix::Signal,
}

#[cfg(unix)]
impl Signals {
    fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Signals {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}

#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    fn new() -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Signals)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
