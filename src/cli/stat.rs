//! `read --stat`: a line of counts for each commit.

use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{ChangeFeed, Cursor, FeedEvent};
use futures::TryStreamExt;

use crate::cli::failure::{Failure, Result};
use crate::cli::stdout::print;
use crate::cli::summary::Counts;
use crate::cli::{signals, stdout};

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
            let time = stdout::time(cursor.timestamp_ms);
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
    let Report { commits, all, .. } = report;
    let unit = if commits == 1 { "commit" } else { "commits" };
    print(&format!("{commits} {unit}: {all}"))
}
