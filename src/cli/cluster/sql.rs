//! `sql --ballista`.

use std::sync::Arc;

use ballista_core::extension::SessionConfigExt;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_iceberg_changes::{ChangesExtension, Distributed};

use super::args::Address;
use super::client::Client;
use super::offload::Offload;
use crate::cli::args::SqlArgs;
use crate::cli::failure::Result;
use crate::cli::{query, session};

/// Runs the `sql` command, with its feeds on the cluster at `scheduler`.
pub async fn run(scheduler: &Address, partitions: u16, args: &SqlArgs) -> Result<()> {
    let client = Arc::new(Client::connect(scheduler).await?);
    let config = SessionConfig::from_env()?
        .with_target_partitions(partitions.into())
        .with_extension(Arc::new(Distributed))
        // Ballista would undo these two, and change the partitioning of joins with the third.
        .with_round_robin_repartition(false)
        .set_bool("datafusion.optimizer.enable_dynamic_filter_pushdown", false)
        // A join that collects a small side would have to stay in the client.
        .set_usize("datafusion.optimizer.hash_join_single_partition_threshold", 0)
        .set_usize("datafusion.optimizer.hash_join_single_partition_threshold_rows", 0)
        .with_ballista_broadcast_join_threshold_bytes(0);
    let state = SessionStateBuilder::new_with_default_features()
        .with_config(config)
        .with_runtime_env(session::runtime(&args.session)?);
    let functions = SessionContext::new().task_ctx();
    let offload = Offload { client: client.clone(), functions };
    let ctx = state.with_physical_optimizer_rule(Arc::new(offload)).build().into();
    ChangesExtension::for_every_query().with_paths(true).register(&ctx)?;

    let outcome = query::run_in(&ctx, args).await;
    client.release_jobs().await;
    outcome
}
