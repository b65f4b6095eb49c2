//! The `executor` command: Ballista's, with our codecs and stores.

use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use ballista_core::registry::BallistaFunctionRegistry;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use datafusion::prelude::SessionContext;
use futures::FutureExt;
use tempfile::TempDir;

use super::announce::announce;
use super::args::{Address, ExecutorArgs, warn_if_exposed};
use super::client::{Client, endpoint};
use super::settings::{MAX_MESSAGE_BYTES, logical_codec, physical_codec, server_config};
use crate::cli::failure::{Failure, Result};
use crate::cli::session;

/// A scheduler that was started at the same moment gets this long to listen.
const SCHEDULER_START: Duration = Duration::from_secs(5);

pub async fn run(args: ExecutorArgs) -> Result<()> {
    let runtime = session::runtime(&args.session)?;
    let parent = args.work_dir.unwrap_or_else(std::env::temp_dir);
    let work_dir = std::fs::create_dir_all(&parent)
        .and_then(|()| TempDir::with_prefix_in("iceberg-changes-", &parent))
        .map_err(|error| {
            Failure::Error(format!("cannot write in {}: {error}", parent.display()))
        })?;

    let start = std::time::Instant::now();
    let pause = ConstantBuilder::new().with_delay(Duration::from_millis(100)).without_max_times();
    let connect = || Client::connect(&args.scheduler);
    connect.retry(pause).when(|_| start.elapsed() < SCHEDULER_START).await?;
    let scheduler = endpoint(&args.scheduler)?;

    let (data, control) = {
        let (data, _held) = args.bind.reserve()?;
        (data, Address { port: 0, ..data.into() }.reserve()?.0)
    };
    let host = Address::from(data).host;
    let config = ExecutorProcessConfig {
        // Without one, the scheduler takes the address that it is called from.
        external_host: (!data.ip().is_unspecified()).then(|| host.clone()),
        bind_host: host,
        port: data.port(),
        grpc_port: control.port(),
        scheduler_host: args.scheduler.host.clone(),
        scheduler_port: args.scheduler.port,
        // Reports would go to the scheduler's name for itself, which may be 0.0.0.0.
        override_create_grpc_client_endpoint: Some(Arc::new(move |_| Ok(scheduler.clone()))),
        concurrent_tasks: args.tasks.map_or(0, usize::from),
        work_dir: Some(work_dir.path().to_string_lossy().into_owned()),
        executor_heartbeat_interval_seconds: 1,
        grpc_max_decoding_message_size: MAX_MESSAGE_BYTES,
        grpc_max_encoding_message_size: MAX_MESSAGE_BYTES,
        override_config_producer: Some(server_config()),
        override_runtime_producer: Some(Arc::new(move |_| Ok(runtime.clone()))),
        // Ballista's default lacks the functions on lists and maps.
        override_function_registry: Some(Arc::new(BallistaFunctionRegistry::from(
            &SessionContext::new().state(),
        ))),
        override_logical_codec: Some(logical_codec()),
        override_physical_codec: Some(physical_codec()),
        ..ExecutorProcessConfig::default()
    };
    warn_if_exposed(data);
    announce(format_args!("executor starting on {data}, in {}", work_dir.path().display()));
    let signal = crate::cli::signals::received()?;
    start_executor_process(Arc::new(config)).await.map_err(|error| {
        Failure::Error(format!(
            "cannot join the scheduler at {}; it must be able to reach --bind ({}): {error}",
            args.scheduler,
            data.ip()
        ))
    })?;
    if signal.now_or_never().is_none() {
        let problem = "the scheduler took this executor for lost; start it again";
        return Err(Failure::Error(problem.to_owned()));
    }
    announce("executor stopped");
    Ok(())
}
