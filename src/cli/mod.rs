//! The `iceberg-changes` command. Data goes to stdout, everything else to stderr.

mod args;
#[cfg(feature = "ballista")]
mod cluster;
mod commands;
mod diff;
mod failure;
mod log;
mod logging;
mod memory_pool;
mod monitor;
mod progress;
mod query;
mod read;
mod session;
mod show;
mod signals;
mod stat;
mod status;
mod stdout;
mod summary;
mod sync;
mod sync_args;
mod views;

use std::ffi::OsString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

pub use args::parse_size;
pub use session::{command_session, reader_config};

use commands::{Cli, Command};
use failure::{Failure, Result};

/// Runs the `iceberg-changes` command and returns its exit code. `args` start with its name.
///
/// This is a program's whole `main`: it takes over logging, signals and panics, and may exit.
pub fn run_command(args: impl IntoIterator<Item = OsString>) -> u8 {
    run_command_with(args, || {})
}

/// As [`run_command`]. If memory is limited, it calls `when_short` before it starts a thread, so that
/// the program can tell its allocator to hoard less.
pub fn run_command_with(args: impl IntoIterator<Item = OsString>, when_short: impl FnOnce()) -> u8 {
    let cli = Cli::parse_discreetly(args.into_iter().collect());
    if session::is_memory_short(cli.command.session()) {
        when_short();
    }
    logging::log_to_stderr(cli.log_format.unwrap_or_default(), cli.logs_steps());
    // The library turns a decoder's panic on a corrupt file into an error, which is printed once.
    std::panic::set_hook(Box::new(|panic| {
        tracing::debug!(location = panic.location().map(ToString::to_string), "unwinding");
    }));
    match catch_unwind(AssertUnwindSafe(|| run(cli.command))) {
        Ok(Ok(())) => 0,
        Ok(Err(failure)) => failure.report(),
        Err(panic) => Failure::from_panic(panic).report(),
    }
}

/// Commands run on this thread, which is none of the runtime's workers, so their writes may block.
fn run(command: Command) -> Result<()> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    // Each thread that reads a local file keeps a heap of its own. Servers block theirs for longer.
    if matches!(
        command,
        Command::Sql { .. }
            | Command::Read(_)
            | Command::Sync(_)
            | Command::Show(_)
            | Command::Diff(_)
    ) {
        runtime.max_blocking_threads(2 * std::thread::available_parallelism()?.get().max(2));
    }
    let runtime = runtime.enable_all().build()?;
    let outcome = match command {
        #[cfg(feature = "ballista")]
        Command::Sql {
            args,
            cluster: cluster::ClusterArgs { ballista: Some(scheduler), partitions },
        } => runtime.block_on(cluster::sql::run(&scheduler, partitions, &args)),
        Command::Sql { args, .. } => runtime.block_on(query::run(args)),
        Command::Read(args) => runtime.block_on(read::run(*args)),
        Command::Sync(args) => runtime.block_on(sync::run(*args)),
        Command::Status(args) => runtime.block_on(status::run(args)),
        Command::Log(args) => runtime.block_on(log::run(args)),
        Command::Show(args) => runtime.block_on(show::run(args)),
        Command::Diff(args) => runtime.block_on(diff::run(args)),
        #[cfg(feature = "ballista")]
        Command::Scheduler(args) => runtime.block_on(cluster::scheduler::run(args)),
        #[cfg(feature = "ballista")]
        Command::Executor(args) => runtime.block_on(cluster::executor::run(args)),
    };
    // Dropping the tasks removes their spill files.
    runtime.shutdown_timeout(Duration::from_secs(2));
    outcome
}
