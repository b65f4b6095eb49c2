//! The `read` command: moves the cursor only after a step has reached its destination.

use std::io::IsTerminal;
use std::sync::Arc;
use std::time::Duration;

use datafusion::prelude::SessionConfig;
use datafusion_iceberg_changes::{
    Bound, CacheBudgets, Caches, ChangeFeed, Cursor, CursorFile, FeedEvent, FeedStep,
};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use tokio::sync::watch;

use crate::args::ReadArgs;
use crate::exec::{Exec, Spool};
use crate::failure::{Failure, Result};
use crate::output::{Format, Output, Target};
use crate::progress::Progress;
use crate::{session, signals};

type Events = BoxStream<'static, datafusion_iceberg_changes::Result<FeedEvent>>;

/// A reader needs only the newest commits again, so larger caches would just fill with old ones.
const CACHES: CacheBudgets = CacheBudgets {
    table_metadata: 8 << 20,
    manifest_lists: 4 << 20,
    manifests: 16 << 20,
    footers: 4 << 20,
};

pub async fn run(args: ReadArgs) -> Result<()> {
    let on_terminal = std::io::stdout().is_terminal();
    let format = Format::choose(args.format, on_terminal && args.exec.is_none(), args.feed.events)?;
    let config = SessionConfig::new().with_extension(Arc::new(Caches::new(CACHES)));
    let ctx = session::context(&args.session, config)?;
    let mut feed = feed(&args)?;
    let cursor_file = args.cursor.as_ref().map(CursorFile::open).transpose()?;
    if let Some(file) = &cursor_file {
        feed = feed.with_cursor_file(file);
    }
    let cursor_path = cursor_file.as_ref().map(|file| file.path().to_owned());
    let exec = args.exec.map(|command| Exec::new(command, format, cursor_path.as_deref()));
    let exec = exec.transpose()?;

    let mut delivery = Delivery {
        events: feed.stream(&ctx),
        stop: signals::stop_requests()?,
        follow: args.follow,
        has_from: args.from.is_some(),
        cursor_file,
        progress: Progress::new(on_terminal || exec.is_some()),
    };
    let outcome = match exec {
        Some(exec) => delivery.run_command(&exec).await,
        None => delivery.write_stdout(format).await,
    };
    outcome.map_err(|failure| match (failure, cursor_path) {
        (Failure::NeedsFullReload(message), Some(path)) => Failure::NeedsFullReload(format!(
            "{message}\nTo reload: empty the replica, remove {0} and any {0}.next, \
             and read with --net and no --from.",
            path.display()
        )),
        (Failure::ClosedPipe, Some(_)) => {
            Failure::Error("stdout was closed; the cursor stays before the current step".to_owned())
        }
        (failure, _) => failure,
    })
}

fn feed(args: &ReadArgs) -> Result<ChangeFeed> {
    let bound = |text: &Option<String>| {
        Bound::from(text.as_deref().filter(|text| !text.eq_ignore_ascii_case("null")))
    };
    let retries = args.retries.unwrap_or(if args.follow { 20 } else { 5 });
    let mut feed =
        ChangeFeed::new(session::source(&args.session, &args.table)?, args.feed.options()?)
            .with_from(bound(&args.from))
            .with_to(bound(&args.to))
            .with_retries(retries, Duration::from_millis(250));
    if args.follow {
        feed = feed.with_follow(args.poll_interval);
    }
    Ok(if args.exec.is_some() { feed.with_discards() } else { feed })
}

struct Delivery {
    events: Events,
    stop: watch::Receiver<bool>,
    follow: bool,
    has_from: bool,
    cursor_file: Option<CursorFile>,
    progress: Progress,
}

/// What has gone to stdout.
#[derive(Default)]
struct Written {
    output: Option<Output>,
    mid_step: bool,
    /// The cursor of steps that are not readable until the output is finished.
    deferred: Option<Cursor>,
}

impl Delivery {
    /// The next event; `None` at the end, which for a follower is a signal where it `may_stop`.
    async fn next(&mut self, may_stop: bool) -> Result<Option<FeedEvent>> {
        let event = tokio::select! {
            biased;
            Ok(_) = self.stop.wait_for(|stop| *stop), if may_stop => {
                let early = "stopped by a signal at a step boundary, before the end of the window";
                return if self.follow { Ok(None) } else { Err(Failure::Error(early.to_owned())) };
            }
            event = self.events.try_next() => event?,
        };
        match &event {
            // Pins a `--from` that moves, such as `main`, before there is any step.
            Some(FeedEvent::Start { cursor, .. }) if self.has_from => {
                if let Some(file) = self.cursor_file.as_mut().filter(|file| file.cursor().is_none())
                    && (cursor.snapshot_id.is_some() || file.unfinished().is_none())
                {
                    file.commit(cursor)?;
                }
            }
            Some(FeedEvent::Begin(step)) => {
                self.progress.set_status(format!("({} steps left)", step.steps_left + 1));
            }
            Some(FeedEvent::Rows(batch)) => self.progress.add_rows(batch.num_rows()),
            Some(FeedEvent::Idle) => self.progress.set_status("(waiting for a commit)".to_owned()),
            _ => {}
        }
        Ok(event)
    }

    fn commit(&mut self, cursor: &Cursor) -> Result<()> {
        Ok(self.cursor_file.as_mut().map_or(Ok(()), |file| file.commit(cursor))?)
    }

    async fn run_command(&mut self, exec: &Exec) -> Result<()> {
        let mut current: Option<(FeedStep, Spool)> = None;
        // Nothing is delivered before a step's end, so any moment here is a boundary.
        while let Some(event) = self.next(true).await? {
            match (event, current.take()) {
                (FeedEvent::Begin(step), None) => {
                    current = Some((step.clone(), exec.spool(&step)?))
                }
                (FeedEvent::Rows(batch), Some(unended)) => {
                    current.insert(unended).1.output.write(&batch)?;
                }
                (FeedEvent::End(cursor), Some((step, spool))) => {
                    let begin = || begin(&mut self.cursor_file, &cursor);
                    self.progress.around_output(|| exec.run(spool, &step, begin))?;
                    self.commit(&cursor)?;
                }
                (FeedEvent::Discard, _) => {}
                (_, unended) => current = unended,
            }
        }
        Ok(())
    }

    async fn write_stdout(&mut self, format: Format) -> Result<()> {
        let mut written = Written::default();
        let outcome = self.write_steps(format, &mut written).await;
        let Some(output) = written.output else { return outcome };
        // With a cursor, whole steps are a valid result; without, nothing would show what is missing.
        if let Err(failure) = outcome.as_ref()
            && (written.mid_step
                || self.cursor_file.is_none()
                || matches!(failure, Failure::ClosedPipe))
        {
            return outcome.map_err(|failure| output.abandon(failure));
        }
        let Some(cursor) = written.deferred else {
            return outcome.and(self.progress.around_output(|| output.finish()));
        };
        begin(&mut self.cursor_file, &cursor)?;
        output.finish_durably()?;
        self.commit(&cursor).and(outcome)
    }

    async fn write_steps(&mut self, format: Format, written: &mut Written) -> Result<()> {
        let defer = self.cursor_file.is_some() && format.is_readable_only_at_end();
        while let Some(event) = self.next(!written.mid_step).await? {
            if let FeedEvent::Start { schema, .. } = &event {
                written.output = Some(Output::new(format, Target::stdout()?, schema.clone())?);
            }
            let Some(output) = &mut written.output else { continue };
            match event {
                FeedEvent::Begin(step) => {
                    if !self.progress.around_output(|| output.adopt(&step.schema))? {
                        return self.stop_at_new_schema(format, &step);
                    }
                    if !defer {
                        begin(&mut self.cursor_file, &step.cursor)?;
                    }
                    written.mid_step = true;
                }
                FeedEvent::Rows(batch) => self.progress.around_output(|| output.write(&batch))?,
                FeedEvent::End(cursor) => {
                    if defer {
                        written.deferred = Some(cursor);
                    } else if self.cursor_file.is_some() {
                        self.progress.around_output(|| output.flush_durably())?;
                        self.commit(&cursor)?;
                    } else if self.follow {
                        self.progress.around_output(|| output.flush())?;
                    }
                    written.mid_step = false;
                }
                FeedEvent::Idle => self.progress.around_output(|| output.flush())?,
                _ => {}
            }
        }
        Ok(())
    }

    fn stop_at_new_schema(&self, format: Format, step: &FeedStep) -> Result<()> {
        let columns: Vec<_> = step.schema.fields().iter().map(|field| field.name()).collect();
        let start = match (&self.cursor_file, step.base_snapshot_id) {
            (Some(_), _) => "from the cursor".to_owned(),
            (None, Some(base)) => format!("with --from {base}"),
            (None, None) => "without --from".to_owned(),
        };
        let message = format!(
            "stopped at a step boundary: the table's schema changed, and {format} output has a \
             fixed one; run again {start} to go on with the columns {columns:?}"
        );
        if !self.follow || self.cursor_file.is_none() {
            return Err(Failure::Error(message));
        }
        tracing::warn!("{message}");
        Ok(())
    }
}

fn begin(file: &mut Option<CursorFile>, next: &Cursor) -> Result<()> {
    Ok(file.as_mut().map_or(Ok(()), |file| file.begin(next))?)
}
