//! The `status` command: how far replicas or a cursor file are behind their tables.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray, TimestampMillisecondArray,
};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_iceberg_changes::{
    BatchWriter, Cursor, CursorFile, Database, Lag, TableCursor, TableResolver,
};
use itertools::Itertools;

use crate::cli::failure::{Failure, Result};
use crate::cli::sync_args::StatusArgs;
use crate::cli::{session, stdout};

/// A replica or a cursor file.
struct Reader {
    target: String,
    source: String,
    /// The catalog that its stored name starts with.
    catalog: Option<String>,
    branch: Option<String>,
    cursor: Cursor,
    /// `None` if its table cannot be loaded.
    lag: Option<Lag>,
}

pub async fn run(mut args: StatusArgs) -> Result<()> {
    let style = stdout::style();
    let format = stdout::choose_format(args.format, style.on_terminal, false)?;
    let ctx = session::context(&args.session, SessionConfig::new())?;
    let (mut readers, mut problems) = (readers(&args).await?, Vec::new());
    let given_catalog = args.session.catalog.clone();
    // The tables of a catalog share its connection and its login.
    let mut resolvers = HashMap::new();
    for reader in &mut readers {
        args.session.catalog = reader.catalog.clone().or(given_catalog.clone());
        let resolver = match resolvers.entry(args.session.catalog.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(session::resolver(&args.session)?),
        };
        match lag(&ctx, resolver, reader).await {
            Ok(lag) => reader.lag = Some(lag),
            Err(failure) => problems.push(failure.message().to_owned()),
        }
        if let Some((lag, most)) =
            reader.lag.zip(args.max_lag).filter(|(lag, most)| lag.time > *most)
        {
            let (target, seconds) = (&reader.target, lag.time.as_secs_f64());
            problems.push(format!("{target} is {seconds:.1}s behind, past --max-lag {most:?}"));
        }
    }
    let report = report(&readers)?;
    let mut writer = BatchWriter::new(std::io::stdout(), format, style, report.schema())?;
    writer.write(&report)?;
    writer.finish()?;
    if problems.is_empty() { Ok(()) } else { Err(Failure::Error(problems.join("\n"))) }
}

async fn readers(args: &StatusArgs) -> Result<Vec<Reader>> {
    if let Some(path) = &args.cursor {
        if args.subject.as_deref().is_some_and(|subject| Database::new(subject).is_ok()) {
            return Err(Failure::WrongFlags(
                "name a destination or a --cursor, not both".to_owned(),
            ));
        }
        let (stored, target) = (CursorFile::peek(path)?, path.display().to_string());
        if stored.cursor.view.is_some() {
            return Ok(tables_of_view(&target, stored.branch.as_deref(), stored.cursor));
        }
        let catalog =
            stored.source.as_deref().filter(|_| args.subject.is_none()).and_then(catalog_of);
        let Some(source) = args.subject.clone().or(stored.source) else {
            let usage = format!("{target} does not name its table; run status TABLE --cursor FILE");
            return Err(Failure::WrongFlags(usage));
        };
        let (branch, cursor) = (stored.branch, stored.cursor);
        return Ok(vec![Reader { target, source, catalog, branch, cursor, lag: None }]);
    }
    let database = Database::new(args.subject.as_deref().unwrap_or_default());
    let database = database.map_err(|error| Failure::WrongFlags(error.to_string()))?;
    let readers = database.replicas().await?.into_iter().flat_map(|replica| {
        if replica.cursor.view.is_some() {
            return tables_of_view(&replica.target, replica.branch.as_deref(), replica.cursor);
        }
        vec![Reader {
            catalog: catalog_of(&replica.source),
            target: replica.target,
            source: replica.source,
            branch: replica.branch,
            cursor: replica.cursor,
            lag: None,
        }]
    });
    let readers = readers.collect_vec();
    if readers.is_empty() {
        return Err(Failure::Error("the database holds no replica; sync makes one".to_owned()));
    }
    Ok(readers)
}

/// One for each table of a view, whose `to` is a branch or a list of `name=branch`.
fn tables_of_view(target: &str, to: Option<&str>, cursor: Cursor) -> Vec<Reader> {
    let tables = cursor.view.and_then(|view| view.tables).unwrap_or_default().into_iter();
    let readers = tables.map(|TableCursor { name, source, cursor, .. }| {
        let mut listed = to.unwrap_or_default().split(',').filter_map(|item| item.split_once('='));
        let own = listed.find(|(table, _)| table.trim().ends_with(&name)).map(|(_, to)| to.trim());
        let (branch, source) = (own.or(to).map(str::to_owned), source.unwrap_or(name));
        Reader {
            target: target.to_owned(),
            catalog: catalog_of(&source),
            source,
            branch,
            cursor,
            lag: None,
        }
    });
    readers.collect()
}

/// A full name is an absolute path, a URL, or else starts with its catalog.
fn catalog_of(full_name: &str) -> Option<String> {
    let is_path = full_name.contains(['/', std::path::MAIN_SEPARATOR]);
    let (catalog, _) = match full_name.strip_prefix('"') {
        Some(quoted) => quoted.split_once('"'),
        None => full_name.split_once('.'),
    }?;
    (!is_path).then(|| catalog.to_owned())
}

async fn lag(ctx: &SessionContext, resolver: &TableResolver, reader: &Reader) -> Result<Lag> {
    let table = resolver.source(&reader.source)?.load(&ctx.state()).await?;
    Ok(Lag::of(&reader.cursor, &table, reader.branch.as_deref()).await?)
}

fn report(readers: &[Reader]) -> Result<RecordBatch> {
    let each = || readers.iter();
    let committed_at = each().map(|r| r.cursor.snapshot_id.map(|_| r.cursor.timestamp_ms));
    let commits = each().map(|r| r.lag.map(|lag| lag.commits as i64));
    let seconds = each().map(|r| r.lag.map(|lag| lag.time.as_millis() as f64 / 1000.0));
    let columns: [(&str, ArrayRef); 6] = [
        ("target", Arc::new(StringArray::from_iter_values(each().map(|r| &r.target)))),
        ("source", Arc::new(StringArray::from_iter_values(each().map(|r| &r.source)))),
        ("snapshot_id", Arc::new(Int64Array::from_iter(each().map(|r| r.cursor.snapshot_id)))),
        (
            "committed_at",
            Arc::new(TimestampMillisecondArray::from_iter(committed_at).with_timezone("UTC")),
        ),
        ("commits_behind", Arc::new(Int64Array::from_iter(commits))),
        ("seconds_behind", Arc::new(Float64Array::from_iter(seconds))),
    ];
    Ok(RecordBatch::try_from_iter(columns)?)
}
