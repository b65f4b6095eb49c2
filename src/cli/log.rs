//! The `log` command: a table's snapshots, from its metadata alone.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Int64Array, ListBuilder, RecordBatch, StringArray, StringBuilder,
    TimestampMillisecondArray,
};
use datafusion::prelude::SessionConfig;
use datafusion_iceberg_changes::{LoadedTable, Snapshot};
use itertools::Itertools;

use crate::args::LogArgs;
use crate::failure::Result;
use crate::output::{Format, Output, Target};
use crate::session;

pub async fn run(args: LogArgs) -> Result<()> {
    let target = Target::stdout()?;
    let format = Format::choose(args.format, target.is_terminal, false)?;
    let ctx = session::context(&args.session, SessionConfig::new())?;
    let table = session::source(&args.session, &args.table)?.load(&ctx.state()).await?;
    let batch = history(&table)?;
    let mut output = Output::new(format, target, batch.schema())?;
    output.write(&batch)?;
    output.finish()
}

fn history(table: &LoadedTable) -> Result<RecordBatch> {
    let snapshots = || table.snapshots().iter().rev();
    let numbers = |value: &dyn Fn(&Snapshot) -> Option<i64>| -> ArrayRef {
        Arc::new(snapshots().map(value).collect::<Int64Array>())
    };
    // These are the writer's counts of rows in files, not of changed rows.
    let count = |keys: &[&str]| {
        numbers(&|snapshot| {
            let counts = keys.iter().filter_map(|key| snapshot.summary(key)?.parse().ok());
            counts.reduce(i64::saturating_add)
        })
    };
    let times = snapshots().map(|snapshot| snapshot.timestamp_ms);
    let times = TimestampMillisecondArray::from_iter_values(times).with_timezone("UTC");
    let operations: StringArray = snapshots().map(Snapshot::operation).collect();
    let names =
        table.refs().map(|(name, reference)| (reference.snapshot_id, name)).into_group_map();
    let mut refs = ListBuilder::new(StringBuilder::new());
    for snapshot in snapshots() {
        refs.append_value(
            names.get(&snapshot.snapshot_id).into_iter().flatten().sorted().map(Some),
        );
    }
    Ok(RecordBatch::try_from_iter([
        ("snapshot_id", numbers(&|snapshot| Some(snapshot.snapshot_id))),
        ("parent_id", numbers(&|snapshot| snapshot.parent_snapshot_id)),
        ("sequence_number", numbers(&|snapshot| Some(snapshot.sequence_number))),
        ("committed_at", Arc::new(times)),
        ("operation", Arc::new(operations)),
        ("refs", Arc::new(refs.finish())),
        ("added_rows", count(&["added-records"])),
        ("removed_rows", count(&["deleted-records"])),
        ("added_deletes", count(&["added-position-deletes", "added-equality-deletes"])),
        ("total_rows", count(&["total-records"])),
    ])?)
}
