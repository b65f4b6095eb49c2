//! The `log` command: a table's commits or snapshots, from its metadata alone.

use std::collections::{HashMap, HashSet};

use arrow::array::UInt64Array;
use arrow::compute::take_record_batch;
use console::{Alignment, Term, measure_text_width, pad_str, truncate_str};
use datafusion::prelude::SessionConfig;
use datafusion_iceberg_changes::{
    BatchWriter, LoadedTable, LogEntry, OutputFormat, Steps, commit_log, escape_controls,
    list_snapshots,
};
use itertools::Itertools;

use crate::cli::args::LogArgs;
use crate::cli::failure::Result;
use crate::cli::{session, stdout};

const GAP: &str = "  ";
/// Text is cut to fit, but to no less than this.
const LEAST_TEXT_WIDTH: usize = 10;

pub async fn run(args: LogArgs) -> Result<()> {
    let style = stdout::style();
    let format = stdout::choose_format(args.format, style.on_terminal, false)?;
    let ctx = session::context(&args.session, SessionConfig::new())?;
    let table = session::source(&args.session, &args.table)?.load(&ctx.state()).await?;
    let commits = commit_log(&table).await?;
    if format == OutputFormat::Table && style.on_terminal {
        let width = Term::stdout().size_checked().map_or(80, |(_, columns)| columns.into());
        let columns = columns(&table, &commits, args.steps.unwrap_or_default());
        return lines(columns, width).iter().try_for_each(|line| stdout::print(line));
    }

    let mut snapshots = list_snapshots(&table, &commits)?;
    // `refs` already shows where `main` is, and the other columns what `summary` holds.
    for name in ["is_current", "summary"] {
        snapshots.remove_column(snapshots.schema().index_of(name)?);
    }
    let heads = heads(&commits);
    let shown = table.snapshots().iter().positions(|snapshot| {
        args.steps != Some(Steps::Commits) || heads.contains(&snapshot.snapshot_id)
    });
    let newest_first = UInt64Array::from_iter_values(shown.rev().map(|at| at as u64));
    let mut writer = BatchWriter::new(std::io::stdout(), format, style, snapshots.schema())?;
    writer.write(&take_record_batch(&snapshots, &newest_first)?)?;
    Ok(writer.finish()?)
}

fn heads(commits: &[LogEntry]) -> HashSet<i64> {
    commits.iter().map(|commit| commit.head.snapshot_id).collect()
}

/// An entry for each snapshot of `commits`.
pub fn each_snapshot<'a>(commits: &[LogEntry<'a>]) -> Vec<LogEntry<'a>> {
    let snapshots = commits.iter().flat_map(|commit| commit.inside.iter().chain([&commit.head]));
    snapshots
        .map(|&head| LogEntry { head, inside: vec![], previous_id: head.parent_snapshot_id })
        .collect()
}

pub fn refs_by_snapshot(table: &LoadedTable) -> HashMap<i64, Vec<&str>> {
    table.refs().map(|(name, reference)| (reference.snapshot_id, name)).into_group_map()
}

/// A column of the log on a terminal.
struct Column {
    /// The first is its heading.
    cells: Vec<String>,
    kind: Kind,
    /// Those of a lower rank get their room first.
    rank: u8,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// It is shown whole or not at all, as a number is.
    Word,
    Number,
    Text,
}

fn columns(table: &LoadedTable, commits: &[LogEntry], steps: Steps) -> Vec<Column> {
    let (refs, heads) = (refs_by_snapshot(table), heads(commits));
    let (noun, entries) = match steps {
        Steps::Commits => ("commit", commits.to_vec()),
        Steps::Snapshots => ("snapshot", each_snapshot(commits)),
    };
    let column = |heading: &str, kind, rank, cell: &dyn Fn(&LogEntry) -> String| {
        let cells = entries.iter().rev().map(|entry| escape_controls(&cell(entry), &[]).into());
        Column { cells: [heading.to_owned()].into_iter().chain(cells).collect(), kind, rank }
    };
    let count = |heading, rank, keys: &[&str]| {
        column(heading, Kind::Number, rank, &|entry| entry.count(keys).iter().join(""))
    };
    let names = |entry: &LogEntry| {
        let id = entry.head.snapshot_id;
        let inside = (!heads.contains(&id)).then_some("(inside)");
        refs.get(&id).into_iter().flatten().copied().chain(inside).join(",")
    };
    // That is Iceberg's word for a snapshot that both adds and removes rows.
    let operation = |entry: &LogEntry| match entry.operations()[..] {
        [] => String::new(),
        [only] => only.to_owned(),
        _ => "overwrite".to_owned(),
    };
    let properties = |entry: &LogEntry| {
        entry.properties().iter().map(|(key, value)| format!("{key}={value}")).join(" ")
    };
    vec![
        column(noun, Kind::Number, 0, &|entry| entry.head.snapshot_id.to_string()),
        column("committed_at", Kind::Word, 1, &|entry| stdout::time(entry.head.timestamp_ms)),
        column("operation", Kind::Word, 2, &operation),
        count("added", 4, &["added-records"]),
        count(
            "removed",
            5,
            &["deleted-records", "added-position-deletes", "added-equality-deletes"],
        ),
        column("refs", Kind::Text, 3, &names),
        column("engine", Kind::Text, 6, &|entry| entry.engine().unwrap_or_default()),
        column("properties", Kind::Text, 7, &properties),
    ]
}

/// The columns that have a value and fit in `width`. The first is always among them.
fn lines(columns: Vec<Column>, width: usize) -> Vec<String> {
    let (mut widths, mut room) = (vec![0; columns.len()], width + GAP.len());
    for (at, column) in columns.iter().enumerate().sorted_by_key(|(_, column)| column.rank) {
        let whole = column.cells.iter().map(|cell| measure_text_width(cell)).max().unwrap_or(0);
        let least = if column.kind == Kind::Text { whole.min(LEAST_TEXT_WIDTH) } else { whole };
        let has_value = column.cells.iter().skip(1).any(|cell| !cell.is_empty());
        if at == 0 || (has_value && least + GAP.len() <= room) {
            widths[at] = whole.min(room.saturating_sub(GAP.len())).max(least);
            room = room.saturating_sub(widths[at] + GAP.len());
        }
    }
    let line = |row: usize| {
        let shown = columns.iter().zip(&widths).filter(|(_, width)| **width > 0);
        let mut cells = shown.map(|(column, width)| {
            let side = if column.kind == Kind::Number { Alignment::Right } else { Alignment::Left };
            pad_str(&truncate_str(&column.cells[row], *width, "…"), *width, side, None).into_owned()
        });
        cells.join(GAP)
    };
    (0..columns.first().map_or(0, |column| column.cells.len())).map(line).collect()
}
