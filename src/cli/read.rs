//! The `read` command: delivers a feed to stdout or to a command.

use std::path::Path;
use std::sync::Arc;

use datafusion_iceberg_changes::{
    Bound, ChangeFeed, CommandSink, CursorFile, Delivery, Ending, Error, FIRST_RETRY_DELAY,
    OutputFormat, SchemaChange, Sink, StdoutSink, TableSource, default_retries,
};

use crate::cli::args::ReadArgs;
use crate::cli::failure::{Failure, Result};
use crate::cli::monitor::Monitor;
use crate::cli::progress::{Progress, WithProgress};
use crate::cli::{session, signals, stat, stdout};

pub async fn run(mut args: ReadArgs) -> Result<()> {
    args.feed.events |= args.stat || args.format.is_some_and(OutputFormat::is_debezium);
    if args.exec.as_ref().is_some_and(|command| command.trim().is_empty()) {
        return Err(Failure::WrongFlags("--exec has no command".to_owned()));
    }
    if args.reload && args.exec.is_none() && !args.format.is_some_and(OutputFormat::is_debezium) {
        let problem = "--reload needs --format debezium or debezium-keyed, or --exec, \
                       since other output cannot say that the earlier rows are gone";
        return Err(Failure::WrongFlags(problem.to_owned()));
    }
    let style = stdout::style();
    let is_for_terminal = style.on_terminal && args.exec.is_none();
    let format = stdout::choose_format(args.format, is_for_terminal, args.feed.events)?;
    let ctx = session::context(&args.session, session::reader_config())?;
    let source = match &args.query {
        Some(query) => Arc::new(session::resolver(&args.session)?).view(query, vec![], vec![]),
        None => session::source(&args.session, args.table.as_deref().unwrap_or_default())?,
    };
    let feed = feed(&args, source.clone())?;
    if args.stat {
        return stat::run(feed, &ctx, args.follow).await;
    }
    let monitor = Monitor::start(args.metrics.as_deref()).await?;

    let cursor = args.cursor.as_ref().map(CursorFile::open).transpose()?;
    let cursor = cursor.map(|file| file.with_source(&source, &bound(args.to.as_deref())));
    let cursor_path = cursor.as_ref().map(|file| file.path().to_owned());
    let sink: Box<dyn Sink> = match &args.exec {
        Some(command) if args.retry_exec => {
            Box::new(CommandSink::new(command, format, cursor)?.with_retryable_failures())
        }
        Some(command) => Box::new(CommandSink::new(command, format, cursor)?),
        None if args.follow => {
            Box::new(StdoutSink::new(format, style, cursor)?.with_flush_after_each_step())
        }
        None => Box::new(StdoutSink::new(format, style, cursor)?),
    };
    let progress = Progress::new(style.on_terminal || args.exec.is_some());
    let delivery = Delivery::new(feed)
        .with_stop(signals::stop_at_boundary(&ctx)?)
        .with_sink_retries(retries(&args))
        .with_reports(monitor.commits_of(source.name()))
        .with_idle_reports(monitor.idle_polls_of(source.name()));
    let mut sink = WithProgress { sink, progress };
    match delivery.run(&ctx, &mut sink).await {
        Ok(Ending::Stopped) if !args.follow => Err(Failure::Error(
            "stopped by a signal at a step boundary, before the end of the window".to_owned(),
        )),
        Ok(_) => Ok(()),
        Err(error) => {
            let reached = sink.cursor().await?.committed.and_then(|cursor| cursor.snapshot_id);
            Err(with_remedy(error, cursor_path.as_deref(), reached))
        }
    }
}

pub fn bound(text: Option<&str>) -> Bound {
    Bound::from(text.filter(|text| !text.eq_ignore_ascii_case("null")))
}

fn retries(args: &ReadArgs) -> usize {
    args.retries.unwrap_or(default_retries(args.follow))
}

fn feed(args: &ReadArgs, source: TableSource) -> Result<ChangeFeed> {
    let feed = ChangeFeed::new(source, args.feed.options()?)
        .with_from(bound(args.from.as_deref()))
        .with_to(bound(args.to.as_deref()))
        .with_accepted_schema(args.accept_schema.unwrap_or_default())
        .with_disk_cache(args.disk_cache as u64)
        .with_retries(retries(args), FIRST_RETRY_DELAY);
    let feed = if args.reload { feed.with_reloads() } else { feed };
    Ok(if args.follow { feed.with_follow(args.poll_interval) } else { feed })
}

/// Adds the flags and files that the library's message cannot name.
fn with_remedy(error: Error, cursor: Option<&Path>, reached: Option<i64>) -> Failure {
    if let Error::SchemaChanged { detail, schema_id, changes, .. } = &error
        && changes.iter().any(SchemaChange::needs_acceptance)
    {
        let remedy = match (cursor, reached) {
            (Some(_), _) => format!("run again with --accept-schema {schema_id}"),
            (None, Some(snapshot_id)) => format!("run again with --from {snapshot_id}"),
            (None, None) => "run again without --from".to_owned(),
        };
        return Failure::SchemaChanged(format!("{detail}\nTo go on: {remedy}."));
    }
    match (Failure::from(error), cursor) {
        (Failure::NeedsFullReload(message), Some(path)) => Failure::NeedsFullReload(format!(
            "{message}\nTo reload: empty the replica, remove {0} and any {0}.next, \
             and read with --net and no --from. With --exec or a debezium format, --reload does that.",
            path.display()
        )),
        (Failure::ClosedPipe, Some(_)) => {
            Failure::Error("stdout was closed; the cursor stays before the current step".to_owned())
        }
        (failure, _) => failure,
    }
}
