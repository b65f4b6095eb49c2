//! Runs one statement, and writes its result.

use std::fs::File;
use std::sync::Arc;

use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    BatchWriter, OutputFormat, OutputStyle, TableResolver, is_live, schema_with_field_ids, sql,
    unbuffered_stdout,
};
use futures::{StreamExt, TryStreamExt};

use crate::cli::args::SqlArgs;
use crate::cli::failure::{Failure, Result};
use crate::cli::progress::Progress;
use crate::cli::{session, stdout};

pub struct Runner {
    pub ctx: SessionContext,
    pub resolver: Arc<TableResolver>,
    format: OutputFormat,
    style: OutputStyle,
    has_written: bool,
}

/// How far a statement has come.
#[derive(Default)]
struct Run {
    plan: Option<Arc<dyn ExecutionPlan>>,
    writer: Option<BatchWriter<File>>,
    rows: usize,
}

impl Runner {
    pub fn new(ctx: &SessionContext, args: &SqlArgs) -> Result<Self> {
        let style = stdout::style();
        let format = stdout::choose_format(args.format, style.on_terminal, false)?;
        let resolver = Arc::new(session::resolver(&args.session)?);
        Ok(Self { ctx: ctx.clone(), resolver, format, style, has_written: false })
    }

    /// The number of rows; `None` if `stop` was ready first.
    pub async fn run(
        &mut self,
        statement: &str,
        stop: impl Future<Output = ()>,
    ) -> Result<Option<usize>> {
        let mut run = Run::default();
        let outcome = tokio::select! {
            biased;
            () = stop => Ok(false),
            outcome = self.write_result(statement, &mut run) => outcome.map(|()| true),
        };
        match run.writer {
            Some(writer) if matches!(outcome, Ok(true)) => writer.finish()?,
            Some(writer) => writer.abandon(),
            None => {}
        }
        let is_complete = outcome?;
        let unjudged = run.plan.map_or(0, |plan| unjudged_deletes(plan.as_ref()));
        if unjudged > 0 {
            let deletes = if unjudged == 1 { "delete" } else { "deletes" };
            tracing::warn!(
                "kept {unjudged} {deletes} for which the filter is unknown, as it is on a NULL; \
                 to leave such deletes out, write WHERE (…) IS TRUE"
            );
        }
        Ok(is_complete.then_some(run.rows))
    }

    /// The caller ends the run's writer, even if this is cancelled.
    async fn write_result(&mut self, statement: &str, run: &mut Run) -> Result<()> {
        let progress = Progress::new(self.style.on_terminal);
        self.resolver.register_for(&self.ctx, statement).await?;
        let frame = sql(&self.ctx, statement).await?;
        let (task, (state, query)) = (Arc::new(frame.task_ctx()), frame.into_parts());
        let plan = run.plan.insert(state.create_physical_plan(&query).await?).clone();
        let mut batches = read_ahead(execute_stream(plan.clone(), task)?);
        // As of `CREATE VIEW` and `SET`.
        if plan.schema().fields().is_empty() {
            while batches.try_next().await?.is_some() {}
            return Ok(());
        }
        let (format, is_live) = (self.format, is_live(&plan));
        if std::mem::replace(&mut self.has_written, true) && format.is_binary() {
            return Err(Failure::Error(format!(
                "--format {format} holds one result, and this is the second"
            )));
        }

        let schema = schema_with_field_ids(&query, &batches.schema());
        let writer =
            run.writer.insert(BatchWriter::new(unbuffered_stdout()?, format, self.style, schema)?);
        while let Some(batch) = batches.try_next().await? {
            run.rows += batch.num_rows();
            progress.add_rows(batch.num_rows());
            let _hidden = progress.hide_for_output();
            writer.write(&batch)?;
            if is_live {
                writer.flush()?;
            }
            // Lets a signal in, even if the query keeps ahead of the output.
            tokio::task::yield_now().await;
        }
        Ok(())
    }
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
