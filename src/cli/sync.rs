//! The `sync` command: one `TableSync` for each table, side by side.

use std::io::Write;

use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    ChangesOptions, Database, Ending, TableSource, TableSync, escape_controls,
};
use futures::FutureExt;
use futures::future::join_all;
use itertools::Itertools;

use crate::cli::failure::{Failure, Result};
use crate::cli::monitor::Monitor;
use crate::cli::sync_args::SyncArgs;
use crate::cli::{read, session, signals};

pub async fn run(args: SyncArgs) -> Result<()> {
    let Some((destination, tables @ [_, ..])) = args.operands.split_last() else {
        return Err(Failure::WrongFlags("sync takes a table, and then a destination".to_owned()));
    };
    let database = Database::new(destination).map_err(wrong_flags)?;
    let ctx = session::context(&args.session, read::config())?;
    let sources: Vec<_> =
        tables.iter().map(|table| session::source(&args.session, table)).try_collect()?;
    check_targets_differ(&args, &sources, &database)?;

    let monitor = Monitor::start(args.metrics.as_deref()).await?;
    // A comparison changes nothing, so a signal may just end it.
    let stop = (!args.verify).then(|| signals::stop_at_boundary(&ctx)).transpose()?;
    let stop = stop.map(FutureExt::shared);
    let is_alone = sources.len() == 1;
    let mut tasks = Vec::new();
    for source in sources {
        let (table, monitor, ctx) = (source.name().to_owned(), monitor.clone(), ctx.clone());
        let sync = table_sync(&args, source, &database)?
            .with_reports(monitor.commits_of(&table))
            .with_idle_reports(monitor.idle_polls_of(&table));
        let work = match &stop {
            Some(stop) => deliver(sync.with_stop(stop.clone()), ctx, args.follow).boxed(),
            None => verify(sync, ctx).boxed(),
        };
        tasks.push(async move {
            let outcome = tokio::spawn(work).await.unwrap_or_else(|error| {
                Err(Failure::from_panic(error.try_into_panic().unwrap_or_else(|_| Box::new(()))))
            });
            let Err(failure) = outcome else { return Ok(()) };
            monitor.note_failure(&table);
            if is_alone {
                return Err(failure);
            }
            // The others may go on for good.
            failure.report();
            Err(Failure::Error(table))
        });
    }

    let count = tasks.len();
    let mut failures = join_all(tasks).await.into_iter().filter_map(Result::err).collect_vec();
    match failures.len() {
        0 => Ok(()),
        _ if is_alone => Err(failures.remove(0)),
        failed => Err(Failure::Error(format!("{failed} of {count} tables failed"))),
    }
}

fn wrong_flags(error: datafusion_iceberg_changes::Error) -> Failure {
    Failure::WrongFlags(error.to_string())
}

fn check_targets_differ(
    args: &SyncArgs,
    sources: &[TableSource],
    database: &Database,
) -> Result<()> {
    for (one, other) in sources.iter().tuple_combinations() {
        let (name, other_name) = (one.short_name()?, other.short_name()?);
        if args.into.is_some() || database.is_same_name(&name, &other_name) {
            return Err(Failure::WrongFlags(format!(
                "{} and {} would both be synced into `{}`; sync each by itself, with its own --into",
                one.name(),
                other.name(),
                args.into.as_ref().unwrap_or(&name)
            )));
        }
    }
    Ok(())
}

fn table_sync(args: &SyncArgs, source: TableSource, database: &Database) -> Result<TableSync> {
    let mut sync = TableSync::new(source, database)
        .with_to(read::bound(args.to.as_deref()))
        .with_compactions(args.compactions);
    if let Some(into) = &args.into {
        sync = sync.with_into(into);
    }
    if let Some(key) = &args.key {
        sync = sync.with_key(ChangesOptions::split_names(key).map_err(wrong_flags)?);
    }
    if let Some(columns) = &args.columns {
        sync = sync.with_columns(ChangesOptions::split_names(columns).map_err(wrong_flags)?);
    }
    if let Some(filter) = &args.filter {
        sync = sync.with_filter(filter);
    }
    if let Some(retries) = args.retries {
        sync = sync.with_retries(retries);
    }
    if args.no_key {
        sync = sync.without_key();
    }
    if args.follow {
        sync = sync.with_follow(args.poll_interval);
    }
    if args.adopt {
        sync = sync.with_adopt();
    }
    Ok(if args.reload { sync.with_reload() } else { sync })
}

async fn deliver(sync: TableSync, ctx: SessionContext, follows: bool) -> Result<()> {
    let report = sync.run(&ctx).await?;
    if report.ending == Ending::Stopped && !follows {
        let target = report.target;
        return Err(Failure::Error(format!("stopped by a signal; `{target}` is as it was before")));
    }
    Ok(())
}

async fn verify(sync: TableSync, ctx: SessionContext) -> Result<()> {
    let found = sync.verify(&ctx).await?;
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
