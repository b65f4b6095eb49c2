//! `scheduler`, `executor` and `sql --ballista`.
//!
//! The client plans the query, so it alone needs the catalog, and every task reads one window.

mod args;
mod client;
pub mod executor;
mod job_error;
mod offload;
pub mod scheduler;
mod watchdog;

use std::fmt::Display;
use std::io::Write;
use std::sync::Arc;

use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::{BallistaLogicalExtensionCodec, BallistaPhysicalExtensionCodec};
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_iceberg_changes::{
    Caches, ChangesLogicalCodec, ChangesPhysicalCodec, Distributed, register,
};

pub use args::{Address, ClusterArgs, ExecutorArgs, SchedulerArgs};

use crate::args::SqlArgs;
use crate::failure::Result;
use crate::{query, session};
use client::Client;
use offload::Offload;

/// Above Ballista's 16 MiB, since a stage's plan lists each pair of partitions that it shuffles.
const MAX_MESSAGE_BYTES: u32 = 256 << 20;

/// Runs the `sql` command, with its feeds on the cluster at `scheduler`.
pub async fn sql(scheduler: &Address, args: &SqlArgs) -> Result<()> {
    let client = Arc::new(Client::connect(scheduler).await?);
    let config = SessionConfig::from_env()?
        .with_target_partitions(args.cluster.partitions.into())
        .with_extension(Arc::new(Distributed))
        // Ballista would undo these two, and change the partitioning of joins with the third.
        .with_round_robin_repartition(false)
        .set_bool("datafusion.optimizer.enable_dynamic_filter_pushdown", false)
        .with_ballista_broadcast_join_threshold_bytes(0);
    let state = SessionStateBuilder::new_with_default_features()
        .with_config(config)
        .with_runtime_env(session::runtime(&args.session)?);
    let functions = SessionContext::new().task_ctx();
    let offload = Offload { client: client.clone(), functions };
    let ctx = state.with_physical_optimizer_rule(Arc::new(offload)).build().into();
    register(&ctx)?;

    let interrupted = client.clone();
    tokio::spawn(async move {
        if tokio::signal::ctrl_c().await.is_ok() {
            interrupted.release_jobs().await;
            std::process::exit(1);
        }
    });
    let outcome = query::run_in(&ctx, args).await;
    client.release_jobs().await;
    outcome
}

fn logical_codec() -> Arc<ChangesLogicalCodec> {
    Arc::new(ChangesLogicalCodec::new(Arc::new(BallistaLogicalExtensionCodec::default())))
}

fn physical_codec() -> Arc<ChangesPhysicalCodec> {
    Arc::new(ChangesPhysicalCodec::new(Arc::new(BallistaPhysicalExtensionCodec::default())))
}

/// The settings that a server starts each query from. Its queries share one set of caches.
fn server_config() -> ballista_core::ConfigProducer {
    let config = SessionConfig::new_with_ballista().with_extension(Arc::new(Caches::default()));
    Arc::new(move || config.clone())
}

/// Tells the operator of a server what it is doing.
fn announce(news: impl Display) {
    let line = crate::output::escape_controls(&news.to_string(), &[]).to_string();
    writeln!(std::io::stderr(), "{line}").ok();
}
