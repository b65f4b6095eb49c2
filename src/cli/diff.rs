//! The `diff` command: the changes that turn one table or view into another.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_iceberg_changes::{
    BatchWriter, ChangesTableProvider, OutputFormat, TableResolver, TableSource, unbuffered_stdout,
};
use futures::TryStreamExt;

use crate::cli::args::DiffArgs;
use crate::cli::failure::{Failure, Result};
use crate::cli::progress::Progress;
use crate::cli::read::bound;
use crate::cli::summary::Summary;
use crate::cli::{session, signals, stdout};

pub async fn run(args: DiffArgs) -> Result<()> {
    match compare(&args).await {
        outcome if !args.exit_code => outcome.map(drop),
        Ok(0) => Ok(()),
        Ok(_) => Err(Failure::Differs),
        Err(failure @ (Failure::WrongFlags(_) | Failure::ClosedPipe)) => Err(failure),
        Err(failure) => Err(Failure::Fatal(failure.message().to_owned())),
    }
}

/// The number of changes.
async fn compare(args: &DiffArgs) -> Result<usize> {
    let on_terminal = stdout::style().on_terminal;
    let format = args.format.or(on_terminal.then_some(OutputFormat::Diff));
    let format = stdout::choose_format(format, on_terminal, true)?;
    let ctx = session::context(&args.session, SessionConfig::new())?;
    let mut writer = None;
    let outcome = signals::unless_stopped(&ctx, write(args, format, &ctx, &mut writer)).await;
    match writer {
        Some(writer) if outcome.is_ok() => writer.finish()?,
        Some(writer) => writer.abandon(),
        None => {}
    }
    outcome
}

/// The caller ends the writer, even if this is cancelled.
async fn write(
    args: &DiffArgs,
    format: OutputFormat,
    ctx: &SessionContext,
    writer: &mut Option<BatchWriter<File>>,
) -> Result<usize> {
    let needs_events = args.stat || format == OutputFormat::Diff || format.is_debezium();
    let options = args.rows.options(args.events || needs_events)?;
    let (resolver, state) = (Arc::new(session::resolver(&args.session)?), ctx.state());
    let a = (source(&resolver, &args.a, "A")?, bound(args.from.as_deref()));
    let b = (source(&resolver, &args.b, "B")?, bound(args.to.as_deref()));
    let diff = ChangesTableProvider::try_diff(&state, a, b, options).await?;
    let (step, mut batches) = diff.read_diff(&state).await?;

    let (style, mut summary, mut changes) = (stdout::style(), Summary::default(), 0);
    if !args.stat {
        let new = BatchWriter::new(unbuffered_stdout()?, format, style, step.schema.clone())?;
        writer.insert(new).begin_step(&step)?;
    }
    let progress = Progress::new(style.on_terminal);
    while let Some(batch) = batches.try_next().await? {
        changes += batch.num_rows();
        progress.add_rows(batch.num_rows());
        let _hidden = progress.hide_for_output();
        match writer {
            Some(writer) => writer.write(&batch)?,
            None => summary.add(&batch, ctx)?,
        }
        // Lets a signal in, even if the rows keep ahead of the output.
        tokio::task::yield_now().await;
    }
    drop(progress);
    if args.stat {
        summary.print()?;
        summary.note_lack_of_key(!step.key_field_ids.is_empty());
    }
    Ok(changes)
}

/// The table that `text` names, or the view that it is the query of, under the name `side`.
fn source(resolver: &Arc<TableResolver>, text: &str, side: &str) -> Result<TableSource> {
    let start = text.trim_start_matches(|next: char| next.is_whitespace() || next == '(');
    let word = start.split_once(char::is_whitespace).map(|(word, _)| word.to_lowercase());
    let is_query = matches!(word.as_deref(), Some("select" | "with" | "from" | "values" | "--"));
    if is_query && !Path::new(text).exists() {
        return Ok(resolver.view(text, vec![], vec![]).with_name(side));
    }
    Ok(resolver.source(text)?)
}
