//! The `sync` command: a `DatabaseSync` of the tables and patterns that it names.

use std::io::Write;
use std::sync::Arc;

use datafusion_iceberg_changes::{
    Bound, ChangesOptions, Compactions, Database, DatabaseSync, Ending, Error, SyncReport,
    TableOutcome, TablePattern, TableSource, TableSync, Verification, escape_controls,
};
use itertools::Itertools;

use crate::cli::failure::{Failure, Result};
use crate::cli::monitor::Monitor;
use crate::cli::sync_args::SyncArgs;
use crate::cli::views::views_in;
use crate::cli::{read, session, signals};

/// The flags that apply to each table, also to those that a pattern finds later.
#[derive(Clone)]
struct TableFlags {
    database: Database,
    monitor: Monitor,
    into: Option<String>,
    schema: Option<String>,
    key: Option<Vec<String>>,
    no_key: bool,
    columns: Option<Vec<String>>,
    filter: Option<String>,
    compactions: Compactions,
    to: Bound,
    adopt: bool,
    reload: bool,
}

pub async fn run(args: SyncArgs) -> Result<()> {
    let has_views = args.query.is_some() || args.file.is_some();
    let Some((destination, tables)) =
        args.operands.split_last().filter(|(_, tables)| has_views || !tables.is_empty())
    else {
        return Err(Failure::WrongFlags("sync takes a table, and then a destination".to_owned()));
    };
    if args.query.is_some() && !tables.is_empty() {
        return Err(Failure::WrongFlags("with --query, sync takes only a destination".to_owned()));
    }
    let mut database = Database::new(destination).map_err(wrong_flags)?;
    if let Some(count) = args.connections {
        database = database.with_connections(count.get());
    }
    let ctx = session::context(&args.session, session::reader_config())?;
    let resolver = Arc::new(session::resolver(&args.session)?);
    let mut sources: Vec<_> = tables.iter().map(|table| resolver.source(table)).try_collect()?;
    if let Some((query, name)) = args.query.as_ref().zip(args.into.as_ref()) {
        sources.push(resolver.view(query, vec![], vec![]).with_name(name));
    }
    if let Some(file) = &args.file {
        sources.extend(views_in(file, &resolver, &ctx.state())?);
    }
    check_targets_differ(&args, &sources, &database)?;
    let is_alone = matches!(&sources[..], [only] if TablePattern::of(only).is_none());

    let monitor = Monitor::start(args.metrics.as_deref()).await?;
    let flags = TableFlags::new(&args, &database, &monitor)?;
    let mut sync = DatabaseSync::new(&database);
    if let Some(retries) = args.retries {
        sync = sync.with_retries(retries);
    }
    for source in sources {
        let flags = flags.clone();
        sync = match TablePattern::of(&source) {
            Some(pattern) => sync.with_pattern(pattern, move |table| flags.sync_of(table)),
            None => sync.with_table(flags.sync_of(source)),
        };
    }
    // A comparison changes nothing, so a signal may just end it.
    if args.verify {
        let outcomes = sync.verify(&ctx).await?.into_iter();
        return conclude(outcomes.map(|outcome| print_verification(&outcome.result?)), is_alone);
    }

    if args.follow {
        sync = sync.with_follow(args.poll_interval);
    }
    if args.atomic {
        sync = sync.with_atomic();
    }
    let sync =
        sync.with_stop(signals::stop_at_once(&ctx)?).with_failure_reports(move |tables, error| {
            tables.iter().for_each(|table| monitor.note_failure(table));
            let failure = Failure::from(error.clone());
            match error {
                // Only DataFusion's errors name no table.
                Error::Engine(_) => {
                    Failure::Error(format!("{}: {}", tables.join(", "), failure.message()))
                }
                _ => failure,
            }
            .report();
        });
    let outcomes = sync.run(&ctx).await?;
    if is_alone {
        return conclude(
            outcomes.into_iter().map(|it| check_complete(it.result?, args.follow)),
            true,
        );
    }
    // Each error has been printed when it came.
    let failed = |outcome: &&TableOutcome| match &outcome.result {
        Ok(report) => check_complete(report.clone(), args.follow).map_err(Failure::report).is_err(),
        Err(_) => true,
    };
    count_failures(outcomes.iter().filter(failed).count(), outcomes.len())
}

fn conclude(mut results: impl ExactSizeIterator<Item = Result<()>>, is_alone: bool) -> Result<()> {
    if is_alone {
        return results.next().unwrap_or(Ok(()));
    }
    let count = results.len();
    count_failures(
        results.filter_map(|result| result.map_err(Failure::report).err()).count(),
        count,
    )
}

fn count_failures(failed: usize, count: usize) -> Result<()> {
    if failed == 0 {
        Ok(())
    } else {
        Err(Failure::Error(format!("{failed} of {count} tables failed")))
    }
}

fn wrong_flags(error: Error) -> Failure {
    Failure::WrongFlags(error.to_string())
}

fn check_targets_differ(
    args: &SyncArgs,
    sources: &[TableSource],
    database: &Database,
) -> Result<()> {
    let (patterns, tables): (Vec<_>, Vec<_>) =
        sources.iter().partition(|source| TablePattern::of(source).is_some());
    if args.into.is_some() && !patterns.is_empty() {
        return Err(Failure::WrongFlags(
            "--into names one replica; with a pattern, use --schema".to_owned(),
        ));
    }
    let named: Vec<_> =
        tables.iter().map(|table| table.short_name().map(|name| (table, name))).try_collect()?;
    for ((one, name), (other, other_name)) in named.iter().tuple_combinations() {
        if args.into.is_some() || database.is_same_name(name, other_name) {
            return Err(Failure::WrongFlags(format!(
                "{} and {} would both be synced into `{}`; sync each by itself, with its own --into",
                one.name(),
                other.name(),
                args.into.as_ref().unwrap_or(name)
            )));
        }
    }
    Ok(())
}

impl TableFlags {
    fn new(args: &SyncArgs, database: &Database, monitor: &Monitor) -> Result<Self> {
        let names = |list: &Option<String>| {
            list.as_deref().map(ChangesOptions::split_names).transpose().map_err(wrong_flags)
        };
        Ok(TableFlags {
            database: database.clone(),
            monitor: monitor.clone(),
            into: args.into.clone(),
            schema: args.schema.clone(),
            key: names(&args.key)?,
            no_key: args.no_key,
            columns: names(&args.columns)?,
            filter: args.filter.clone(),
            compactions: args.compactions,
            to: read::bound(args.to.as_deref()),
            adopt: args.adopt,
            reload: args.reload,
        })
    }

    fn sync_of(&self, source: TableSource) -> TableSync {
        let table = source.name().to_owned();
        let mut sync = TableSync::new(source, &self.database)
            .with_to(self.to.clone())
            .with_compactions(self.compactions)
            .with_reports(self.monitor.commits_of(&table))
            .with_idle_reports(self.monitor.idle_polls_of(&table));
        if let Some(into) = &self.into {
            sync = sync.with_into(into);
        }
        if let Some(schema) = &self.schema {
            sync = sync.with_schema(schema);
        }
        if let Some(key) = &self.key {
            sync = sync.with_key(key);
        }
        if let Some(columns) = &self.columns {
            sync = sync.with_columns(columns);
        }
        if let Some(filter) = &self.filter {
            sync = sync.with_filter(filter);
        }
        if self.no_key {
            sync = sync.without_key();
        }
        if self.adopt {
            sync = sync.with_adopt();
        }
        if self.reload { sync.with_reload() } else { sync }
    }
}

fn check_complete(report: SyncReport, follows: bool) -> Result<()> {
    if report.ending == Ending::Stopped && !follows {
        let target = report.target;
        return Err(Failure::Error(format!("stopped by a signal; `{target}` is as it was before")));
    }
    Ok(())
}

fn print_verification(found: &Verification) -> Result<()> {
    let state =
        found.snapshot_id.map_or("the empty table".to_owned(), |id| format!("snapshot {id}"));
    let (target, mut stdout) = (&found.target, std::io::stdout().lock());
    let mut print = |line: String| writeln!(stdout, "{}", escape_controls(&line, &[]));
    if found.is_equal() {
        return Ok(print(format!("{target}: equals {state}"))?);
    }
    for example in &found.examples {
        print(format!("{target}: {example}"))?;
    }
    Err(Failure::Error(format!(
        "`{target}` differs from {state} in {} missing and {} extra rows; --reload repairs it",
        found.missing_rows, found.extra_rows
    )))
}
