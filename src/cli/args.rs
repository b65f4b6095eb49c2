//! The command's flags.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use datafusion_iceberg_changes::{
    AcceptSchema, ChangesOptions, Compactions, Deletes, Dialect, OutputFormat, Shape, Steps,
};

use crate::cli::failure::{Failure, Result};

#[derive(Args)]
pub struct SqlArgs {
    /// SQL statements, with `;` between them [default: a shell on a terminal, else stdin]
    #[arg(allow_hyphen_values = true)]
    pub query: Option<String>,
    /// Read the statements from this file
    #[arg(long, value_name = "FILE", conflicts_with = "query")]
    pub file: Option<PathBuf>,
    /// [default: table on a terminal, else jsonl]
    #[arg(long, ignore_case = true, value_parser = format())]
    pub format: Option<OutputFormat>,
    #[command(flatten)]
    pub session: SessionArgs,
}

#[derive(Args)]
pub struct LogArgs {
    /// A table's folder, metadata file or URL, or [CATALOG.]NAMESPACE.TABLE
    pub table: String,
    /// A row for each of the table's `commits`, or for each of their `snapshots` [default: commits on a terminal, else snapshots]
    #[arg(long, value_name = "commits|snapshots")]
    pub steps: Option<Steps>,
    /// [default: table on a terminal, else jsonl]
    #[arg(long, ignore_case = true, value_parser = format())]
    pub format: Option<OutputFormat>,
    #[command(flatten)]
    pub session: SessionArgs,
}

#[derive(Args)]
pub struct ShowArgs {
    /// A table's folder, metadata file or URL, or [CATALOG.]NAMESPACE.TABLE
    pub table: String,
    /// The commit [default: main]
    #[arg(allow_negative_numbers = true)]
    pub bound: Option<String>,
    /// Show at most this many changed rows
    #[arg(long, short = 'n', value_name = "N", default_value = "10")]
    pub limit: usize,
    /// Show one of the table's `commits`, or only one of their `snapshots`
    #[arg(long, value_name = "commits|snapshots", default_value = "commits")]
    pub steps: Steps,
    #[command(flatten)]
    pub rows: RowArgs,
    #[command(flatten)]
    pub session: SessionArgs,
}

#[derive(Args)]
pub struct DiffArgs {
    /// The old side: a table's folder, metadata file or URL, [CATALOG.]NAMESPACE.TABLE, or a query
    pub a: String,
    /// The new side
    pub b: String,
    /// Read A at this bound [default: main]
    #[arg(long, value_name = "BOUND", allow_negative_numbers = true)]
    pub from: Option<String>,
    /// Read B at this bound [default: main]
    #[arg(long, value_name = "BOUND", allow_negative_numbers = true)]
    pub to: Option<String>,
    /// One row per event, with `before` and `after`
    #[arg(long)]
    pub events: bool,
    /// Print the counts, and how many updates touched each column, in place of the rows
    #[arg(long, conflicts_with = "format")]
    pub stat: bool,
    /// Exit with 1 if they differ, with 0 if not, and with 128 after an error
    #[arg(long)]
    pub exit_code: bool,
    /// [default: diff on a terminal, else jsonl]
    #[arg(long, ignore_case = true, value_parser = format())]
    pub format: Option<OutputFormat>,
    #[command(flatten)]
    pub rows: RowArgs,
    #[command(flatten)]
    pub session: SessionArgs,
}

#[derive(Args)]
pub struct ReadArgs {
    /// A table's folder, metadata file or URL, or [CATALOG.]NAMESPACE.TABLE
    #[arg(required_unless_present = "query")]
    pub table: Option<String>,
    /// Read the changes of this query's result, in place of a table's
    #[arg(long, value_name = "SQL", conflicts_with = "table", allow_hyphen_values = true)]
    pub query: Option<String>,
    /// Start after this bound [default: the empty table]
    #[arg(long, value_name = "BOUND", allow_negative_numbers = true)]
    pub from: Option<String>,
    /// End at this bound, or follow this branch [default: main]
    #[arg(long, value_name = "BOUND", allow_negative_numbers = true)]
    pub to: Option<String>,
    /// Resume from this file, which overrides --from, and replace it after each step
    #[arg(long, value_name = "FILE")]
    pub cursor: Option<PathBuf>,
    /// Wait for new commits until SIGINT or SIGTERM
    #[arg(long, short)]
    pub follow: bool,
    /// How often to look for new commits, as in 500ms, 5s or 1m
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = duration, requires = "follow")]
    pub poll_interval: Duration,
    /// Temporary disk space for the rows that upserts may replace, or 0 for none
    #[arg(long, value_name = "SIZE", default_value = "2G", value_parser = size_or_zero, requires = "follow")]
    pub disk_cache: usize,
    /// Run this shell command on each step's rows; the cursor moves only if it exits with 0
    #[arg(long, value_name = "COMMAND")]
    pub exec: Option<String>,
    /// Print each commit's inserts, updates and deletes with a bar, in place of its rows
    #[arg(long, conflicts_with_all = ["cursor", "exec", "format", "metrics"])]
    pub stat: bool,
    /// Start with the current rows, and do so again once the cursor has expired; Debezium's formats first send a truncate event
    #[arg(long, conflicts_with = "stat")]
    pub reload: bool,
    /// Go on through renames and new defaults: those that lead to this schema, or any
    #[arg(long, value_name = "ID|any")]
    pub accept_schema: Option<AcceptSchema>,
    /// Retries in a row after a store or catalog failure [default: 5, or 20 with --follow]
    #[arg(long, value_name = "N")]
    pub retries: Option<usize>,
    /// Retry a failing --exec command too
    #[arg(long, requires = "exec")]
    pub retry_exec: bool,
    /// Serve metrics for Prometheus, as at 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS")]
    pub metrics: Option<String>,
    /// [default: table on a terminal, else jsonl]
    #[arg(long, ignore_case = true, value_parser = format())]
    pub format: Option<OutputFormat>,
    #[command(flatten)]
    pub feed: FeedArgs,
    #[command(flatten)]
    pub session: SessionArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Feed options")]
pub struct FeedArgs {
    /// One row per event, with `before` and `after`
    #[arg(long)]
    pub events: bool,
    #[command(flatten)]
    rows: RowArgs,
    /// One step for the whole window
    #[arg(long)]
    net: bool,
    /// Equality deletes as whole `rows`, or as their `keys` alone
    #[arg(long, value_name = "rows|keys", default_value = "rows")]
    deletes: Deletes,
    /// The names of the change columns and labels
    #[arg(long, value_name = "iceberg|spark", default_value = "iceberg")]
    dialect: Dialect,
    /// One step for each of the table's `commits`, or for each of their `snapshots`
    #[arg(long, value_name = "commits|snapshots", default_value = "commits")]
    steps: Steps,
    /// Whether to `read` commits that are labelled as compactions, or `trust` the label
    #[arg(long, value_name = "read|trust", default_value = "read")]
    compactions: Compactions,
}

impl FeedArgs {
    pub fn options(&self) -> Result<ChangesOptions> {
        let options = self.rows.options(self.events)?.with_net(self.net).with_deletes(self.deletes);
        Ok(options
            .with_dialect(self.dialect)
            .with_steps(self.steps)
            .with_compactions(self.compactions))
    }
}

/// Which rows and columns are compared, and how they pair.
#[derive(Args)]
#[command(next_help_heading = "Feed options")]
pub struct RowArgs {
    /// Pair a delete and an insert with equal values in these columns into an update
    #[arg(long, value_name = "A,B")]
    key: Option<String>,
    /// Pair updates by --key, else the table's identifier fields, else v3 row ids
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    updates: Option<bool>,
    /// Watch and output only these columns
    #[arg(long, value_name = "A,B")]
    columns: Option<String>,
    /// Watch only the rows where this SQL predicate is true
    #[arg(long, value_name = "SQL", allow_hyphen_values = true)]
    filter: Option<String>,
}

impl RowArgs {
    pub fn options(&self, events: bool) -> Result<ChangesOptions> {
        let names = |list: &Option<String>| {
            let names = list.as_deref().map(ChangesOptions::split_names).transpose();
            names.map_err(|error| Failure::WrongFlags(error.to_string()))
        };
        let shape = if events { Shape::Events } else { Shape::Rows };
        let mut options = ChangesOptions::new().with_shape(shape);
        options.key = names(&self.key)?;
        options.columns = names(&self.columns)?;
        options.updates = self.updates;
        options.filter = self.filter.clone();
        Ok(options)
    }
}

/// Where tables are found, and what reading them may use.
#[derive(Args)]
#[command(next_help_heading = "Tables and resources")]
pub struct SessionArgs {
    /// Name a table's folder, metadata file or URL (repeatable)
    #[arg(long = "table", value_name = "NAME=PATH_OR_URL")]
    tables: Vec<String>,
    /// The catalog for NAMESPACE.TABLE, from .pyiceberg.yaml or PYICEBERG_CATALOG__NAME__…
    #[arg(long, value_name = "NAME")]
    pub catalog: Option<String>,
    /// A catalog or store property, such as uri=… or s3.endpoint=… (repeatable)
    #[arg(long = "property", value_name = "KEY=VALUE")]
    properties: Vec<String>,
    /// Read a folder of a catalog's table at its highest version, which may never have been committed
    #[arg(long)]
    pub guess_version: bool,
    /// Spill to disk beyond this much memory, as in 512M or 2G [default: half of the machine's or the cgroup's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory_limit: Option<usize>,
}

impl SessionArgs {
    pub fn tables(&self) -> Result<Vec<(&str, &str)>> {
        pairs(&self.tables, "--table takes NAME=PATH_OR_URL")
    }

    pub fn properties(&self) -> Result<Vec<(&str, &str)>> {
        pairs(&self.properties, "--property takes KEY=VALUE")
    }
}

/// Parsed here and not by clap, whose errors would quote a mistyped secret.
fn pairs<'a>(arguments: &'a [String], usage: &str) -> Result<Vec<(&'a str, &'a str)>> {
    let pair = |argument: &'a String| argument.split_once('=').filter(|(key, _)| !key.is_empty());
    let pairs: Option<_> = arguments.iter().map(pair).collect();
    pairs.ok_or_else(|| Failure::WrongFlags(usage.to_owned()))
}

pub(super) fn format() -> impl TypedValueParser<Value = OutputFormat> {
    let described = |format: &OutputFormat| {
        let value = PossibleValue::new(format.name());
        match format {
            OutputFormat::Table => value.help("Aligned columns"),
            OutputFormat::Jsonl => {
                value.help("One JSON object per line").aliases(["json", "ndjson"])
            }
            OutputFormat::Csv => value.help("With a header; nested values as JSON"),
            OutputFormat::Arrow => value.help("An Arrow IPC stream"),
            OutputFormat::Parquet => value.help("One Parquet file"),
            OutputFormat::Xlsx => value.help("A spreadsheet, for people"),
            OutputFormat::Diff => {
                value.help("Events in red and green, for `diff` and `read --events`")
            }
            OutputFormat::Debezium => {
                value.help("Events in Debezium's JSON envelope, for `read` and `diff`")
            }
            OutputFormat::DebeziumKeyed => value.help("The same after a key and a tab, for kcat"),
        }
    };
    PossibleValuesParser::new(OutputFormat::ALL.iter().map(described))
        .try_map(|name| name.parse::<OutputFormat>())
}

/// A positive number, and the unit after it in lower case.
fn quantity(text: &str) -> Option<(f64, String)> {
    let number = text.trim().trim_end_matches(char::is_alphabetic);
    let unit = text.trim()[number.len()..].to_lowercase();
    let number: f64 = number.trim().parse().ok()?;
    (number > 0.0).then_some((number, unit))
}

/// Reads a number of bytes as the command does: `512M`, `2GiB`.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let bytes = quantity(text).and_then(|(number, unit)| {
        let prefix = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(&unit);
        let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix)?;
        Some((number * 1024_f64.powi(power as i32)) as usize)
    });
    bytes.ok_or("expected a size such as 512M or 2G")
}

fn size_or_zero(text: &str) -> Result<usize, &'static str> {
    if text == "0" { Ok(0) } else { parse_size(text) }
}

pub(super) fn duration(text: &str) -> Result<Duration, &'static str> {
    let duration = crate::model::parse_duration(text).filter(|duration| !duration.is_zero());
    duration.ok_or("expected a time such as 500ms, 5s or 1m")
}
