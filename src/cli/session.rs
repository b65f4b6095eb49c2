//! Builds the session, and finds the tables that the arguments name.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use datafusion::execution::TaskContext;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_iceberg_changes::{
    CacheBudgets, Caches, ChangesExtension, Error, TableResolver, TableSource,
};
use itertools::Itertools;
use sysinfo::{MemoryRefreshKind, System};

use crate::cli::args::SessionArgs;
use crate::cli::failure::{Failure, Result};
use crate::cli::memory_pool::memory_pool;
use crate::exec::parallelism;

/// A reader needs only the newest commits again, so larger caches would just fill with old ones.
const CACHES: CacheBudgets = CacheBudgets {
    table_metadata: 8 << 20,
    manifest_lists: 4 << 20,
    manifests: 16 << 20,
    footers: 4 << 20,
};

static DEFAULT_MEMORY_LIMIT: LazyLock<Option<usize>> = LazyLock::new(default_memory_limit);

/// For a session that follows tables.
pub fn reader_config() -> SessionConfig {
    SessionConfig::new().with_extension(Arc::new(Caches::new(CACHES)))
}

/// The stores and memory pool that the flags ask for.
#[cfg(feature = "ballista")]
pub fn runtime(args: &SessionArgs) -> Result<Arc<RuntimeEnv>> {
    Ok(runtime_of(&resolver(args)?, args.memory_limit)?)
}

/// A session with the feed's functions and no tables.
pub fn context(args: &SessionArgs, config: SessionConfig) -> Result<SessionContext> {
    Ok(command_session(&resolver(args)?, args.memory_limit, config)?)
}

fn runtime_of(resolver: &TableResolver, limit: Option<usize>) -> Result<Arc<RuntimeEnv>, Error> {
    let mut builder =
        RuntimeEnvBuilder::new().with_object_store_registry(Arc::new(resolver.stores()?));
    if let Some(limit) = limit.or_else(|| *DEFAULT_MEMORY_LIMIT) {
        tracing::debug!(memory_limit = limit);
        builder = builder.with_memory_pool(memory_pool(limit));
    }
    Ok(builder.build_arc()?)
}

/// The session of the command and of Python. Without a `memory_limit` it has the default one.
pub fn command_session(
    resolver: &TableResolver,
    memory_limit: Option<usize>,
    config: SessionConfig,
) -> Result<SessionContext, Error> {
    let runtime = runtime_of(resolver, memory_limit)?;
    let context = TaskContext::default().with_session_config(config.clone());
    let config = config.with_target_partitions(parallelism(&context.with_runtime(runtime.clone())));
    let ctx = SessionContext::new_with_config_rt(config, runtime);
    ChangesExtension::for_every_query().with_paths(true).with_spilling().register(&ctx)?;
    Ok(ctx)
}

/// The table that a command names.
pub fn source(args: &SessionArgs, table: &str) -> Result<TableSource> {
    Ok(resolver(args)?.source(table)?)
}

pub fn resolver(args: &SessionArgs) -> Result<TableResolver> {
    let tables = args.tables()?;
    if let Some((name, _)) = tables.iter().duplicates_by(|(name, _)| *name).next() {
        return Err(Failure::WrongFlags(format!("--table names `{name}` twice")));
    }
    let mut resolver = TableResolver::new().with_guess_version(args.guess_version);
    if let Some(catalog) = &args.catalog {
        resolver = resolver.with_catalog(catalog);
    }
    for (name, location) in tables {
        resolver = resolver.with_table(name, location);
    }
    for (key, value) in args.properties()? {
        resolver = resolver.with_property(key, value)?;
    }
    Ok(resolver)
}

/// Whether the user has set a limit, or the default one is small.
pub fn is_memory_short(args: &SessionArgs) -> bool {
    args.memory_limit.is_some() || DEFAULT_MEMORY_LIMIT.is_some_and(|limit| limit < 1 << 30)
}

/// The command's default limit for its memory pool: half of what the process may have.
/// The rest is for what the pool does not count.
fn default_memory_limit() -> Option<usize> {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let machine = Some(system.total_memory()).filter(|bytes| *bytes > 0)?;
    let container = system.cgroup_limits().map(|limits| limits.total_memory);
    let least = container.into_iter().chain(nested_cgroup_limit()).fold(machine, u64::min);
    usize::try_from(least / 2).ok()
}

/// `sysinfo` reads only the root cgroup, which is a container's but not a systemd unit's.
fn nested_cgroup_limit() -> Option<u64> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let limit = |group: &Path| {
        let file = Path::new("/sys/fs/cgroup").join(group).join("memory.max");
        std::fs::read_to_string(file).ok()?.trim().parse().ok()
    };
    Path::new(own).ancestors().filter_map(limit).min()
}
