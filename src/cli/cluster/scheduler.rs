//! The `scheduler` command: Ballista's, with our codecs and a [`Watchdog`].

use std::sync::Arc;
use std::time::Duration;

use ballista_core::error::BallistaError;
use ballista_core::serde::BallistaCodec;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::{SchedulerConfig, TaskDistributionPolicy};
use ballista_scheduler::metrics::default_metrics_collector;
use ballista_scheduler::scheduler_process::start_grpc_service;
use ballista_scheduler::scheduler_server::SchedulerServer;
use datafusion::execution::SessionStateBuilder;
use datafusion_iceberg_changes::ChangesExtension;

use super::announce::announce;
use super::args::{Address, SchedulerArgs, warn_if_exposed};
use super::settings::{MAX_MESSAGE_BYTES, logical_codec, physical_codec, server_config};
use super::watchdog::Watchdog;
use crate::cli::failure::{Failure, Result};
use crate::cli::session;

/// How long executors keep a result that its client did not release. Fetching it may take hours.
const RESULT_SECONDS: u64 = 24 * 60 * 60;

pub async fn run(args: SchedulerArgs) -> Result<()> {
    let failed = |error: BallistaError| Failure::Error(format!("the scheduler failed: {error}"));
    // Only clients that send logical plans make it read tables.
    let runtime = session::runtime(&args.session)?;
    let session = Arc::new(move |config| {
        let state = SessionStateBuilder::new_with_default_features().with_config(config);
        Ok(ChangesExtension::for_every_query()
            .install(state.with_runtime_env(runtime.clone()))
            .build())
    });
    let (socket, _) = args.bind.reserve()?;
    let config = SchedulerConfig {
        external_host: Address::from(socket).host,
        bind_port: socket.port(),
        task_distribution: TaskDistributionPolicy::RoundRobin,
        executor_timeout_seconds: args.executor_timeout.into(),
        expire_dead_executor_interval_seconds: 1,
        // The watchdog would refuse a second attempt, and hide why the first one failed.
        task_max_failures: 1,
        finished_job_data_clean_up_interval_seconds: RESULT_SECONDS,
        finished_job_state_clean_up_interval_seconds: 300,
        grpc_server_max_decoding_message_size: MAX_MESSAGE_BYTES,
        grpc_server_max_encoding_message_size: MAX_MESSAGE_BYTES,
        ..SchedulerConfig::default()
    };
    let name = config.scheduler_name();
    let cluster = BallistaCluster::new_memory(&name, session, server_config());
    let watchdog = Arc::new(Watchdog::default());
    let mut server = SchedulerServer::new_with_task_launcher(
        name,
        cluster.clone(),
        BallistaCodec::new(logical_codec(), physical_codec()),
        Arc::new(config),
        default_metrics_collector().map_err(failed)?,
        watchdog.clone(),
    );
    server.init().await.map_err(failed)?;
    let server = watchdog.attach(server);

    let watch = async {
        warn_if_exposed(socket);
        announce(format_args!("scheduler listening on {socket}"));
        watchdog.watch(server, &cluster, Duration::from_secs(args.executor_timeout.into())).await
    };
    tokio::select! {
        // The service binds before it is announced.
        biased;
        ended = start_grpc_service(socket, server.clone()) => ended.map_err(failed),
        ended = watch => ended.map_err(failed),
    }
}
