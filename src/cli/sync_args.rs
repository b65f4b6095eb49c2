//! The flags of `sync` and `status`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use datafusion_iceberg_changes::{Compactions, OutputFormat};

use crate::cli::args::{SessionArgs, duration, format};

#[derive(Args)]
#[command(override_usage = "iceberg-changes sync [OPTIONS] <TABLE>... <DESTINATION>
       iceberg-changes sync [OPTIONS] --query <SQL> --into <NAME> <DESTINATION>
       iceberg-changes sync [OPTIONS] --file <FILE> <DESTINATION>")]
pub struct SyncArgs {
    // One list, since clap would refuse a flag between two, and quote the URL with its password.
    /// Each table's folder, metadata file, URL or [CATALOG.]NAMESPACE.TABLE, where * in TABLE stands
    /// for any text, and then postgresql://USER@HOST/DATABASE or sqlite:///FILE
    #[arg(value_name = "TABLE|DESTINATION", required = true)]
    pub operands: Vec<String>,
    /// Keep this query's result, in place of a table
    #[arg(long, value_name = "SQL", requires = "into", allow_hyphen_values = true)]
    pub query: Option<String>,
    /// Keep a replica of each CREATE VIEW in this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["query", "into"])]
    pub file: Option<PathBuf>,
    /// The replica's name [default: the table's]
    #[arg(long, value_name = "[SCHEMA.]NAME")]
    pub into: Option<String>,
    /// The schema of the replicas, in PostgreSQL [default: the first of the search path]
    #[arg(long, value_name = "NAME")]
    pub schema: Option<String>,
    /// Write all the replicas in one transaction, at versions that their tables had at one moment
    #[arg(long)]
    pub atomic: bool,
    /// How many connections the tables share [default: 8]
    #[arg(long, value_name = "N")]
    pub connections: Option<NonZeroUsize>,
    /// The replica's primary key [default: the table's identifier fields, else none]
    #[arg(long, value_name = "A,B")]
    pub key: Option<String>,
    /// Ignore the identifier fields, and allow equal rows
    #[arg(long, conflicts_with = "key")]
    pub no_key: bool,
    /// Copy only these columns
    #[arg(long, value_name = "A,B")]
    pub columns: Option<String>,
    /// Copy only the rows where this SQL predicate is true
    #[arg(long, value_name = "SQL", allow_hyphen_values = true)]
    pub filter: Option<String>,
    /// Whether to `read` commits that are labelled as compactions, or `trust` the label
    #[arg(long, value_name = "read|trust", default_value = "read")]
    pub compactions: Compactions,
    /// End at this bound, or follow this branch [default: main]
    #[arg(long, value_name = "BOUND", allow_negative_numbers = true)]
    pub to: Option<String>,
    /// Wait for new commits until SIGINT or SIGTERM
    #[arg(long, short)]
    pub follow: bool,
    /// How often to look for new commits, as in 500ms, 5s or 1m
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = duration, requires = "follow")]
    pub poll_interval: Duration,
    /// Retries in a row after a store, catalog or database failure [default: 5, or 20 with --follow]
    #[arg(long, value_name = "N")]
    pub retries: Option<usize>,
    /// Take over a replica whose table had another name or place
    #[arg(long)]
    pub adopt: bool,
    /// Load every row again, which also allows another --query, --key, --columns or --filter
    #[arg(long)]
    pub reload: bool,
    /// Change nothing, but compare the replica with the table at its position; exit 1 if they differ
    #[arg(long, conflicts_with_all = ["follow", "reload", "adopt"])]
    pub verify: bool,
    /// Serve metrics for Prometheus, as at 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS")]
    pub metrics: Option<String>,
    #[command(flatten)]
    pub session: SessionArgs,
}

#[derive(Args)]
pub struct StatusArgs {
    /// The database of `sync`; with --cursor, a table in place of the one that the file names
    #[arg(value_name = "DESTINATION|TABLE", required_unless_present = "cursor")]
    pub subject: Option<String>,
    /// The cursor file of `read`
    #[arg(long, value_name = "FILE")]
    pub cursor: Option<PathBuf>,
    /// Exit 1 if a commit has waited for longer than this, as in 90s, 10m or 2h
    #[arg(long, value_name = "TIME", value_parser = duration_or_zero)]
    pub max_lag: Option<Duration>,
    /// [default: table on a terminal, else jsonl]
    #[arg(long, ignore_case = true, value_parser = format())]
    pub format: Option<OutputFormat>,
    #[command(flatten)]
    pub session: SessionArgs,
}

fn duration_or_zero(text: &str) -> Result<Duration, &'static str> {
    if text.trim_end_matches(char::is_alphabetic) == "0" {
        Ok(Duration::ZERO)
    } else {
        duration(text)
    }
}
