//! The `sql` command.

use std::fs::File;
use std::sync::Arc;

use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_iceberg_changes::{BatchWriter, schema_with_field_ids, unbuffered_stdout};
use futures::{StreamExt, TryStreamExt};

use crate::cli::args::SqlArgs;
use crate::cli::failure::{Failure, Result};
use crate::cli::progress::Progress;
use crate::cli::{session, signals, stdout};

pub async fn run(args: SqlArgs) -> Result<()> {
    run_in(&session::context(&args.session, SessionConfig::new())?, &args).await
}

pub async fn run_in(ctx: &SessionContext, args: &SqlArgs) -> Result<()> {
    let (stop, mut writer) = (signals::stop_query(ctx)?, None);
    let outcome = tokio::select! {
        biased;
        () = stop => {
            signals::remove_spill_files(&ctx.runtime_env().disk_manager);
            Err(Failure::Error("stopped by a signal".to_owned()))
        }
        outcome = write_result(ctx, args, &mut writer) => outcome,
    };
    match writer {
        Some(writer) if outcome.is_ok() => writer.finish()?,
        Some(writer) => writer.abandon(),
        None => {}
    }
    let unjudged = unjudged_deletes(outcome?.as_ref());
    if unjudged > 0 {
        let deletes = if unjudged == 1 { "delete" } else { "deletes" };
        tracing::warn!(
            "kept {unjudged} {deletes} for which the filter is unknown, as it is on a NULL; \
             to leave such deletes out, write WHERE (…) IS TRUE"
        );
    }
    Ok(())
}

/// Returns the plan that ran. The caller ends `writer`, even if this is cancelled.
async fn write_result(
    ctx: &SessionContext,
    args: &SqlArgs,
    writer: &mut Option<BatchWriter<File>>,
) -> Result<Arc<dyn ExecutionPlan>> {
    let style = stdout::style();
    let format = stdout::choose_format(args.format, style.on_terminal, false)?;
    let progress = Progress::new(style.on_terminal);
    session::register_sources(ctx, &args.session, &args.query).await?;
    let frame = datafusion_iceberg_changes::sql(ctx, &args.query).await?;
    let (task, (state, query)) = (Arc::new(frame.task_ctx()), frame.into_parts());
    let plan = state.create_physical_plan(&query).await?;
    let mut batches = read_ahead(execute_stream(plan.clone(), task)?);

    let schema = schema_with_field_ids(&query, &batches.schema());
    let writer = writer.insert(BatchWriter::new(unbuffered_stdout()?, format, style, schema)?);
    while let Some(batch) = batches.try_next().await? {
        progress.add_rows(batch.num_rows());
        let _hidden = progress.hide_for_output();
        writer.write(&batch)?;
    }
    Ok(plan)
}

fn unjudged_deletes(plan: &dyn ExecutionPlan) -> usize {
    let own = plan.metrics().and_then(|metrics| metrics.sum_by_name("deletes_unjudged"));
    let below = plan.children().into_iter().map(|child| unjudged_deletes(child.as_ref()));
    own.map_or(0, |count| count.as_usize()) + below.sum::<usize>()
}

/// Polls `batches` on a worker, so that the query goes on while this thread writes.
fn read_ahead(mut batches: SendableRecordBatchStream) -> SendableRecordBatchStream {
    let mut builder = RecordBatchReceiverStream::builder(batches.schema(), 2);
    let sender = builder.tx();
    builder.spawn(async move {
        while let Some(batch) = batches.next().await {
            if sender.send(Ok(batch?)).await.is_err() {
                break;
            }
        }
        Ok(())
    });
    builder.build()
}
