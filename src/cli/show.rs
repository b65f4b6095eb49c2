//! The `show` command: one commit, with its writer, its counts and its first rows.

use arrow::array::RecordBatch;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_iceberg_changes::{
    BatchWriter, ChangeFeed, FeedEvent, LoadedTable, LogEntry, OutputFormat, Steps, commit_log,
    escape_controls, snapshot_at,
};
use futures::TryStreamExt;
use itertools::Itertools;

use crate::cli::args::ShowArgs;
use crate::cli::failure::{Failure, Result};
use crate::cli::log::{each_snapshot, refs_by_snapshot};
use crate::cli::progress::Progress;
use crate::cli::read::bound;
use crate::cli::stdout::{self, print};
use crate::cli::summary::{Summary, of_kind};
use crate::cli::{session, signals};

pub async fn run(args: ShowArgs) -> Result<()> {
    let ctx = session::context(&args.session, SessionConfig::new())?;
    signals::unless_stopped(&ctx, show(&args, &ctx)).await
}

async fn show(args: &ShowArgs, ctx: &SessionContext) -> Result<()> {
    let options = args.rows.options(true)?.with_net(true).with_steps(args.steps);
    let table = session::source(&args.session, &args.table)?.load(&ctx.state()).await?;
    let entry = find(&table, args).await?;
    let id = entry.head.snapshot_id;
    print_heading(&table, &entry, args.steps)?;

    let feed = ChangeFeed::new(table.clone(), options).with_from(&*format!("{id}~1")).with_to(id);
    let (mut events, progress) = (feed.with_discards().stream(ctx), Progress::new(true));
    let (mut summary, mut sample, mut has_key) = (Summary::default(), Sample::default(), false);
    while let Some(event) = events.try_next().await? {
        match event {
            FeedEvent::Begin(step) => {
                (summary, sample) = Default::default();
                has_key = !step.key_field_ids.is_empty();
            }
            FeedEvent::Rows(events) => {
                progress.add_rows(events.num_rows());
                summary.add(&events, ctx)?;
                sample.add(&events, args.limit)?;
            }
            _ => {}
        }
    }
    drop(progress);
    summary.print()?;
    sample.print(args.limit, summary.counts.total())?;
    summary.note_lack_of_key(has_key);
    Ok(())
}

/// The commit that added the snapshot at the bound, or with `--steps snapshots` that alone.
async fn find<'a>(table: &'a LoadedTable, args: &ShowArgs) -> Result<LogEntry<'a>> {
    let at = bound(args.bound.as_deref());
    let id = snapshot_at(table, ("BOUND", &at), args.steps).await?;
    let mut entries = commit_log(table).await?;
    if args.steps == Steps::Snapshots {
        entries = each_snapshot(&entries);
    }
    let holds_it = |entry: &LogEntry| entry.snapshots().any(|own| Some(own.snapshot_id) == id);
    let entry = entries.into_iter().find(holds_it).ok_or_else(|| {
        let when = args.bound.as_ref().map_or("yet".to_owned(), |_| format!("at {at}"));
        Failure::Error(format!("{}: the table has no commit {when}", table.name()))
    })?;
    if let Some(id) = id.filter(|id| *id != entry.head.snapshot_id) {
        tracing::warn!("snapshot {id} lies inside a transaction, so its whole commit is shown");
    }
    Ok(entry)
}

fn print_heading(table: &LoadedTable, entry: &LogEntry, steps: Steps) -> Result<()> {
    let id = entry.head.snapshot_id;
    let refs = refs_by_snapshot(table).remove(&id).map(|names| format!(" ({})", names.join(", ")));
    let noun = if steps == Steps::Snapshots { "snapshot" } else { "commit" };
    let mut lines = vec![format!("{noun} {id}{}", refs.unwrap_or_default())];
    let snapshots = entry.snapshots().map(|snapshot| snapshot.snapshot_id).join(", ");
    let fields = [
        ("Follows:", entry.previous_id.map(|id| id.to_string())),
        ("Snapshots:", (!entry.inside.is_empty()).then_some(snapshots)),
        ("Date:", Some(stdout::time(entry.head.timestamp_ms))),
        ("Operation:", Some(entry.operations().join(", ")).filter(|names| !names.is_empty())),
        ("Engine:", entry.engine()),
    ];
    lines.extend(
        fields.into_iter().filter_map(|(name, value)| Some(format!("{name:<11}{}", value?))),
    );
    lines.extend(entry.properties().iter().map(|(key, value)| format!("    {key}={value}")));
    lines.iter().try_for_each(|line| print(&escape_controls(line, &[])))?;
    print("")
}

/// The first events of each kind. In apply order alone, deletes would hide the others.
#[derive(Default)]
struct Sample([Vec<RecordBatch>; 3]);

impl Sample {
    const KINDS: [&str; 3] = ["delete", "update", "insert"];

    fn add(&mut self, events: &RecordBatch, limit: usize) -> Result<()> {
        for (kept, kind) in self.0.iter_mut().zip(Self::KINDS) {
            if rows_in(kept) < limit {
                kept.extend(Some(of_kind(events, kind)?).filter(|own| own.num_rows() > 0));
            }
        }
        Ok(())
    }

    /// Up to `limit` of the `total` events, shared evenly among the kinds.
    fn print(&self, limit: usize, total: u64) -> Result<()> {
        let (mut shares, mut room) = ([0; 3], limit);
        let fewest_first = (0..3).sorted_by_key(|kind| rows_in(&self.0[*kind]));
        for (kind, kinds_left) in fewest_first.zip([3, 2, 1]) {
            shares[kind] = rows_in(&self.0[kind]).min(room / kinds_left);
            room -= shares[kind];
        }
        let Some(first) = self.0.iter().flatten().next() else { return Ok(()) };
        print("")?;
        let mut writer = BatchWriter::new(
            std::io::stdout(),
            OutputFormat::Diff,
            stdout::style(),
            first.schema(),
        )?;
        for (kept, mut share) in self.0.iter().zip(shares) {
            for events in kept {
                let shown = events.slice(0, share.min(events.num_rows()));
                share -= shown.num_rows();
                writer.write(&shown)?;
            }
        }
        writer.finish()?;
        match total - (limit - room) as u64 {
            0 => Ok(()),
            more => print(&format!("… and {more} more; --limit shows more")),
        }
    }
}

fn rows_in(batches: &[RecordBatch]) -> usize {
    batches.iter().map(RecordBatch::num_rows).sum()
}
