//! Adds the feed to a Ballista cluster of one's own. The scheduler, the executor and the client
//! would be three programs; here they share a process.
//!
//! `cargo run --features ballista --example ballista`

use std::error::Error;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use ballista::prelude::{SessionConfigExt, SessionContextExt};
use ballista_core::serde::{BallistaLogicalExtensionCodec, BallistaPhysicalExtensionCodec};
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::start_server;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_iceberg_changes::{
    ChangesLogicalCodec, ChangesPhysicalCodec, TableSource, register, register_table,
};
use tokio::net::TcpStream;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn logical_codec() -> Arc<ChangesLogicalCodec> {
    Arc::new(ChangesLogicalCodec::new(Arc::new(BallistaLogicalExtensionCodec::default())))
}

fn physical_codec() -> Arc<ChangesPhysicalCodec> {
    Arc::new(ChangesPhysicalCodec::new(Arc::new(BallistaPhysicalExtensionCodec::default())))
}

/// It reads manifests. For a table in a bucket, give it a store with `override_session_builder`.
async fn scheduler(address: SocketAddr) -> Result<()> {
    let config = SchedulerConfig {
        external_host: address.ip().to_string(),
        bind_port: address.port(),
        override_logical_codec: Some(logical_codec()),
        override_physical_codec: Some(physical_codec()),
        // Ballista 54 can repeat rows when it runs a stage again; see docs/ballista.md.
        stage_max_failures: 1,
        ..SchedulerConfig::default()
    };
    let cluster = BallistaCluster::new_from_config(&config).await?;
    Ok(start_server(cluster, address, Arc::new(config)).await?)
}

/// It reads data files. For a table in a bucket, give it a store with `override_runtime_producer`.
async fn executor(scheduler: SocketAddr) -> Result<()> {
    until_it_listens(scheduler).await;
    let ([data, control], work_dir) = (free_addresses()?, tempfile::tempdir()?);
    let config = ExecutorProcessConfig {
        scheduler_host: scheduler.ip().to_string(),
        scheduler_port: scheduler.port(),
        port: data.port(),
        grpc_port: control.port(),
        work_dir: work_dir.path().to_str().map(str::to_owned),
        override_physical_codec: Some(physical_codec()),
        ..ExecutorProcessConfig::default()
    };
    Ok(start_executor_process(Arc::new(config)).await?)
}

async fn client(scheduler: SocketAddr) -> Result<()> {
    until_it_listens(scheduler).await;
    let config =
        SessionConfig::new_with_ballista().with_ballista_logical_extension_codec(logical_codec());
    let state = SessionContext::new_with_config(config).state();
    let ctx = SessionContext::remote_with_state(&format!("df://{scheduler}"), state).await?;
    register(&ctx)?;
    let table = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tables/copy_on_write/table");
    register_table(&ctx, "people", TableSource::path(table)).await?;

    let query = "SELECT * FROM changes('people', 'main~1', key => 'id') ORDER BY id, _change_type";
    Ok(ctx.sql(query).await?.show().await?)
}

fn free_addresses() -> Result<[SocketAddr; 2]> {
    let (first, second) = (TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?);
    Ok([first.local_addr()?, second.local_addr()?])
}

async fn until_it_listens(address: SocketAddr) {
    while TcpStream::connect(address).await.is_err() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let [address, _] = free_addresses()?;
    tokio::select! {
        ended = scheduler(address) => ended,
        ended = executor(address) => ended,
        ended = client(address) => ended,
    }
}
