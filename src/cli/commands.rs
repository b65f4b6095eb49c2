//! The commands and their help.

use clap::{Parser, Subcommand};

use crate::cli::args::{LogArgs, ReadArgs, SqlArgs};

const EXAMPLES: &str = "\
Examples:
  iceberg-changes log ./warehouse/shop/orders
  iceberg-changes read ./warehouse/shop/orders --from main~1 --events --key id --format diff
  iceberg-changes read prod.shop.orders --cursor orders.json --follow --exec ./apply.sh
  iceberg-changes sql \"SELECT * FROM changes('t', 'main~3')\" --table t=s3://lake/shop/orders

Exit codes: 0 done, 1 error, 2 wrong flags, 3 needs full reload, 4 the schema changed.";

const SQL_EXAMPLES: &str = "\
Examples:
  iceberg-changes sql \"SELECT * FROM changes('./orders', 'main~1')\"
  iceberg-changes sql \"SELECT * FROM snapshots('shop.orders')\" --catalog prod
  iceberg-changes sql \"SELECT * FROM change_events('t', NULL, key => 'id')\" \\
      --table t=s3://lake/shop/orders --format parquet > events.parquet";

const READ_EXAMPLES: &str = "\
Examples:
  iceberg-changes read ./orders --from main~1 --events --key id --format diff
  iceberg-changes read prod.shop.orders --from '2025-06-01 12:00' --net --format csv
  iceberg-changes read prod.shop.orders --cursor orders.json --follow --exec ./apply.sh

A bound is a snapshot id, a branch or tag, main~2, seq:41 or a time (UTC unless zoned).";

const LOG_EXAMPLES: &str = "\
Examples:
  iceberg-changes log ./orders
  iceberg-changes log shop.orders --catalog prod --format jsonl";

/// An exact change feed for Apache Iceberg tables
#[derive(Parser)]
#[command(name = "iceberg-changes", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a query with changes(), change_events(), change_plan() and snapshots()
    #[command(after_help = SQL_EXAMPLES)]
    Sql {
        #[command(flatten)]
        args: SqlArgs,
        #[cfg(feature = "ballista")]
        #[command(flatten)]
        cluster: crate::cli::cluster::ClusterArgs,
    },
    /// Write a table's changes in apply order, once or as they are committed
    #[command(after_help = READ_EXAMPLES)]
    Read(Box<ReadArgs>),
    /// List a table's snapshots, newest first
    #[command(after_help = LOG_EXAMPLES)]
    Log(LogArgs),
    /// Start the scheduler of a Ballista cluster, for `sql --ballista`
    #[cfg(feature = "ballista")]
    Scheduler(crate::cli::cluster::SchedulerArgs),
    /// Join a Ballista cluster, and run its tasks
    #[cfg(feature = "ballista")]
    Executor(crate::cli::cluster::ExecutorArgs),
}
