//! The `sql` command.

use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::prelude::{SessionConfig, SessionContext};
use futures::{StreamExt, TryStreamExt};

use crate::args::SqlArgs;
use crate::failure::Result;
use crate::output::{Format, Output, Target};
use crate::progress::Progress;
use crate::session;

pub async fn run(args: SqlArgs) -> Result<()> {
    #[cfg(feature = "ballista")]
    if let Some(scheduler) = &args.cluster.ballista {
        return crate::cluster::sql(scheduler, &args).await;
    }
    run_in(&session::context(&args.session, SessionConfig::new())?, &args).await
}

pub async fn run_in(ctx: &SessionContext, args: &SqlArgs) -> Result<()> {
    let target = Target::stdout()?;
    let format = Format::choose(args.format, target.is_terminal, false)?;
    let progress = Progress::new(target.is_terminal);
    session::register_sources(ctx, &args.session, &args.query).await?;
    let frame = datafusion_iceberg_changes::sql(ctx, &args.query).await?;
    let mut batches = read_ahead(frame.execute_stream().await?);

    let mut output = Output::new(format, target, batches.schema())?;
    let written = async {
        while let Some(batch) = batches.try_next().await? {
            progress.around_output(|| output.write(&batch))?;
            progress.add_rows(batch.num_rows());
        }
        Ok(())
    };
    let outcome = written.await;
    drop(progress);
    match outcome {
        Ok(()) => output.finish(),
        Err(failure) => Err(output.abandon(failure)),
    }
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
