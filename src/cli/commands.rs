//! The commands and their help.

use std::ffi::OsString;

use clap::{Parser, Subcommand};

use crate::cli::args::{DiffArgs, LogArgs, ReadArgs, SessionArgs, ShowArgs, SqlArgs};
use crate::cli::logging::LogFormat;
use crate::cli::sync_args::{StatusArgs, SyncArgs};

const EXAMPLES: &str = "\
Examples:
  iceberg-changes log ./warehouse/shop/orders
  iceberg-changes show ./warehouse/shop/orders main~1 --key id
  iceberg-changes diff prod.shop.orders staging.shop.orders --key id --stat
  iceberg-changes read prod.shop.orders --cursor orders.json --follow --exec ./apply.sh
  iceberg-changes sync prod.shop.orders postgresql://app@db/shop --follow
  iceberg-changes sql \"SELECT * FROM changes('t', 'main~3')\" --table t=s3://lake/shop/orders

Exit codes: 0 done, 1 error, 2 wrong flags, 3 needs full reload, 4 the schema changed.";

const SQL_EXAMPLES: &str = "\
Examples:
  iceberg-changes sql --catalog prod
  iceberg-changes sql \"SELECT * FROM changes('./orders', 'main~1')\"
  iceberg-changes sql \"SELECT * FROM snapshots('shop.orders')\" --catalog prod
  iceberg-changes sql \"SELECT * FROM change_events('t', NULL, key => 'id')\" \\
      --table t=s3://lake/shop/orders --format parquet > events.parquet";

const READ_EXAMPLES: &str = "\
Examples:
  iceberg-changes read ./orders --from main~1 --events --key id --format diff
  iceberg-changes read ./orders --from yesterday --stat
  iceberg-changes read prod.shop.orders --from '2025-06-01 12:00' --net --format csv
  iceberg-changes read prod.shop.orders --cursor orders.json --follow --exec ./apply.sh

A bound is a snapshot id, a branch or tag, main...audit, seq:41, a time (UTC unless zoned),
'2 hours ago' or yesterday. ~2 after any of them means two commits earlier.";

const SYNC_EXAMPLES: &str = "\
Examples:
  iceberg-changes sync prod.shop.orders prod.shop.customers postgresql://app@db/shop --follow
  iceberg-changes sync ./orders sqlite:///replica.db --key id --filter \"country = 'SE'\"
  iceberg-changes sync ./orders sqlite:///replica.db --verify

At every moment, a reader of the database sees exactly some committed state of each table.
Other users can see arguments, so keep a password in PGPASSWORD or ~/.pgpass.";

const STATUS_EXAMPLES: &str = "\
Examples:
  iceberg-changes status postgresql://app@db/shop --max-lag 10m
  iceberg-changes status --cursor orders.json";

const LOG_EXAMPLES: &str = "\
Examples:
  iceberg-changes log ./orders
  iceberg-changes log shop.orders --catalog prod --format jsonl";

const SHOW_EXAMPLES: &str = "\
Examples:
  iceberg-changes show ./orders --key id
  iceberg-changes show prod.shop.orders 4120983 --key id -n 50";

const DIFF_EXAMPLES: &str = "\
Examples:
  iceberg-changes diff prod.shop.orders staging.shop.orders --key id --stat
  iceberg-changes diff ./orders ./orders --from yesterday --to audit --exit-code
  iceberg-changes diff prod.shop.totals \"SELECT country, sum(amount) AS total FROM prod.shop.orders GROUP BY 1\"";

/// An exact change feed for Apache Iceberg tables
#[derive(Parser)]
#[command(name = "iceberg-changes", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// The format of stderr; `read` then logs each step, as `sync` and --follow always do
    #[arg(long, global = true, value_name = "text|json", hide_possible_values = true)]
    pub log_format: Option<LogFormat>,
}

impl Cli {
    /// As `parse_from`, but an error that quotes a misplaced URL leaves out its login and query.
    pub fn parse_discreetly(args: Vec<OsString>) -> Self {
        let masked = |arg: &OsString| match arg.to_str().and_then(|arg| arg.split_once("://")) {
            Some((scheme, rest)) if rest.contains(['@', '?']) => format!("{scheme}://***").into(),
            _ => arg.clone(),
        };
        Self::try_parse_from(&args).unwrap_or_else(|error| {
            Self::try_parse_from(args.iter().map(masked)).err().unwrap_or(error).exit()
        })
    }

    pub fn logs_steps(&self) -> bool {
        match &self.command {
            Command::Sync(_) => true,
            Command::Read(args) => args.follow || self.log_format.is_some(),
            _ => false,
        }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Run SQL with changes(), change_events(), history(), table_at() and diff(), or open a shell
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
    /// Keep tables of PostgreSQL or SQLite equal to Iceberg tables, exactly once
    #[command(after_help = SYNC_EXAMPLES)]
    Sync(Box<SyncArgs>),
    /// Show how far a database's replicas, or a cursor file, are behind
    #[command(after_help = STATUS_EXAMPLES)]
    Status(StatusArgs),
    /// List a table's commits, newest first
    #[command(after_help = LOG_EXAMPLES)]
    Log(LogArgs),
    /// Show one commit: who and when, what it changed in each column, and its first rows
    #[command(after_help = SHOW_EXAMPLES)]
    Show(ShowArgs),
    /// Write the changes that turn one table or view into another
    #[command(after_help = DIFF_EXAMPLES)]
    Diff(DiffArgs),
    /// Start the scheduler of a Ballista cluster, for `sql --ballista`
    #[cfg(feature = "ballista")]
    Scheduler(crate::cli::cluster::SchedulerArgs),
    /// Join a Ballista cluster, and run its tasks
    #[cfg(feature = "ballista")]
    Executor(crate::cli::cluster::ExecutorArgs),
}

impl Command {
    pub fn session(&self) -> &SessionArgs {
        match self {
            Command::Sql { args, .. } => &args.session,
            Command::Read(args) => &args.session,
            Command::Sync(args) => &args.session,
            Command::Status(args) => &args.session,
            Command::Log(args) => &args.session,
            Command::Show(args) => &args.session,
            Command::Diff(args) => &args.session,
            #[cfg(feature = "ballista")]
            Command::Scheduler(args) => &args.session,
            #[cfg(feature = "ballista")]
            Command::Executor(args) => &args.session,
        }
    }
}
