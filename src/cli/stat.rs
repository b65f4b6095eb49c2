//! `read --stat`: a line of counts for each commit.

use std::io::Write;

use arrow::array::{AsArray, RecordBatch};
use chrono::DateTime;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{ChangeFeed, Cursor, FeedEvent};
use futures::TryStreamExt;

use crate::cli::failure::{Failure, Result};
use crate::cli::{signals, stdout};

/// The length of the bar of the commit with the most changes, if it has at least so many.
const BAR: u64 = 40;

#[derive(Clone, Copy, Default)]
struct Counts {
    inserts: u64,
    updates: u64,
    deletes: u64,
}

impl Counts {
    fn add_events(&mut self, events: &RecordBatch) -> Result<()> {
        let ops = events.column_by_name("op").and_then(|ops| ops.as_string_opt::<i32>());
        for op in ops.ok_or_else(|| Failure::Error("events lack their `op`".to_owned()))? {
            match op {
                Some("insert") => self.inserts += 1,
                Some("update") => self.updates += 1,
                Some("delete") => self.deletes += 1,
                _ => return Err(Failure::Error(format!("an event has the unknown `op` {op:?}"))),
            }
        }
        Ok(())
    }

    fn total(&self) -> u64 {
        self.inserts + self.updates + self.deletes
    }

    /// A kind of change that occurs at all has at least one mark.
    fn bar(&self, most: u64, is_coloured: bool) -> String {
        let parts = [(self.inserts, "+", 32), (self.updates, "~", 33), (self.deletes, "-", 31)];
        let part = |(count, mark, colour): (u64, &str, u8)| {
            let marks = mark.repeat(count.saturating_mul(BAR).div_ceil(most.max(BAR)) as usize);
            if is_coloured && count > 0 { format!("\x1b[{colour}m{marks}\x1b[0m") } else { marks }
        };
        parts.map(part).concat()
    }
}

/// Holds commits back until the bars can be scaled to the largest of them.
#[derive(Default)]
struct Report {
    waiting: Vec<(Cursor, Counts)>,
    commits: u64,
    all: Counts,
}

impl Report {
    async fn read(&mut self, feed: ChangeFeed, ctx: &SessionContext) -> Result<()> {
        let (mut events, mut counts) = (feed.with_discards().stream(ctx), Counts::default());
        while let Some(event) = events.try_next().await? {
            match event {
                FeedEvent::Begin(_) => counts = Counts::default(),
                FeedEvent::Rows(events) => counts.add_events(&events)?,
                FeedEvent::End(cursor) => self.waiting.push((cursor, counts)),
                FeedEvent::Idle => self.print_waiting()?,
                _ => {}
            }
        }
        Ok(())
    }

    fn print_waiting(&mut self) -> Result<()> {
        let most = self.waiting.iter().map(|(_, counts)| counts.total()).max().unwrap_or(0);
        let (width, is_coloured) = (most.to_string().len(), stdout::style().coloured);
        for (cursor, counts) in std::mem::take(&mut self.waiting) {
            let Counts { inserts, updates, deletes } = counts;
            let id = cursor.snapshot_id.map_or_else(String::new, |id| id.to_string());
            let time = DateTime::from_timestamp_millis(cursor.timestamp_ms);
            let time = time.map_or_else(String::new, |time| time.format("%FT%TZ").to_string());
            let bar = counts.bar(most, is_coloured);
            print(&format!(
                "{id:>19}  {time} | {inserts:>width$} inserted, {updates:>width$} updated, {deletes:>width$} deleted  {bar}"
            ))?;
            self.commits += 1;
            self.all.inserts += inserts;
            self.all.updates += updates;
            self.all.deletes += deletes;
        }
        Ok(())
    }
}

/// `feed` gives events.
pub async fn run(feed: ChangeFeed, ctx: &SessionContext, follows: bool) -> Result<()> {
    let (stop, mut report) = (signals::stop_query(ctx)?, Report::default());
    let outcome = tokio::select! {
        biased;
        () = stop => if follows { Ok(()) } else { Err(Failure::Error("stopped by a signal".to_owned())) },
        outcome = report.read(feed, ctx) => outcome,
    };
    report.print_waiting()?;
    outcome?;
    let Report { commits, all: Counts { inserts, updates, deletes }, .. } = report;
    let unit = if commits == 1 { "commit" } else { "commits" };
    print(&format!(
        "{commits} {unit}: {inserts} inserted (+), {updates} updated (~), {deletes} deleted (-)"
    ))
}

fn print(line: &str) -> Result<()> {
    writeln!(std::io::stdout(), "{}", line.trim_end()).map_err(|error| match error.kind() {
        std::io::ErrorKind::BrokenPipe => Failure::ClosedPipe,
        _ => error.into(),
    })
}
