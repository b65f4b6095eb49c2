//! The `log` command: a table's snapshots, from its metadata alone.

use arrow::array::UInt64Array;
use arrow::compute::take_record_batch;
use datafusion::prelude::SessionConfig;
use datafusion_iceberg_changes::{BatchWriter, list_snapshots};

use crate::cli::args::LogArgs;
use crate::cli::failure::Result;
use crate::cli::{session, stdout};

pub async fn run(args: LogArgs) -> Result<()> {
    let style = stdout::style();
    let format = stdout::choose_format(args.format, style.on_terminal, false)?;
    let ctx = session::context(&args.session, SessionConfig::new())?;
    let table = session::source(&args.session, &args.table)?.load(&ctx.state()).await?;
    let mut snapshots = list_snapshots(&table)?;
    // `refs` already shows where `main` is, and the other columns what `summary` holds.
    for name in ["is_current", "summary"] {
        snapshots.remove_column(snapshots.schema().index_of(name)?);
    }
    let newest_first = UInt64Array::from_iter_values((0..snapshots.num_rows() as u64).rev());
    let mut writer = BatchWriter::new(std::io::stdout(), format, style, snapshots.schema())?;
    writer.write(&take_record_batch(&snapshots, &newest_first)?)?;
    Ok(writer.finish()?)
}
