//! The rows of `snapshots()` and `change_plan()`.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, Int64Array, ListBuilder, RecordBatch, StringArray, StringBuilder,
    TimestampMicrosecondArray,
};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::catalog::TableProvider;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::datasource::ViewTable;
use datafusion::logical_expr::{
    EmptyRelation, LogicalPlan, LogicalPlanBuilder, Values, ident, lit,
};
use itertools::Itertools;

use crate::model::Result;
use crate::plan::DeltaPlan;
use crate::table::{Content, LoadedTable, Snapshot};

/// A row for each retained snapshot of `table`, oldest first, from its metadata alone.
///
/// The columns are those of `snapshots()`, then the writer's counts of rows in files, which are not
/// counts of changed rows: `added_rows`, `removed_rows`, `added_deletes` and `total_rows`.
pub fn list_snapshots(table: &LoadedTable) -> Result<RecordBatch> {
    let snapshots = || table.snapshots().iter();
    let numbers = |value: &dyn Fn(&Snapshot) -> Option<i64>| -> ArrayRef {
        Arc::new(snapshots().map(value).collect::<Int64Array>())
    };
    let count = |keys: &[&str]| {
        numbers(&|snapshot| {
            let counts = keys.iter().filter_map(|key| snapshot.summary(key)?.parse().ok());
            counts.reduce(i64::saturating_add)
        })
    };
    let times: TimestampMicrosecondArray =
        snapshots().map(|snapshot| snapshot.timestamp_ms.checked_mul(1000)).collect();
    let operations: StringArray = snapshots().map(Snapshot::operation).collect();
    let names =
        table.refs().map(|(name, reference)| (reference.snapshot_id, name)).into_group_map();
    let mut refs = ListBuilder::new(StringBuilder::new());
    for snapshot in snapshots() {
        refs.append_value(names.get(&snapshot.snapshot_id).into_iter().flatten().map(Some));
    }
    let current = table.metadata.current_snapshot_id;
    let is_current: BooleanArray =
        snapshots().map(|snapshot| Some(current == Some(snapshot.snapshot_id))).collect();
    let columns: [(&str, ArrayRef); 11] = [
        ("snapshot_id", numbers(&|snapshot| Some(snapshot.snapshot_id))),
        ("parent_id", numbers(&|snapshot| snapshot.parent_snapshot_id)),
        ("sequence_number", numbers(&|snapshot| Some(snapshot.sequence_number))),
        ("committed_at", Arc::new(times.with_timezone("UTC"))),
        ("operation", Arc::new(operations)),
        ("refs", Arc::new(refs.finish())),
        ("is_current", Arc::new(is_current)),
        ("added_rows", count(&["added-records"])),
        ("removed_rows", count(&["deleted-records"])),
        ("added_deletes", count(&["added-position-deletes", "added-equality-deletes"])),
        ("total_rows", count(&["total-records"])),
    ];
    let nullable = columns.map(|(name, column)| (name, column, true));
    Ok(RecordBatch::try_from_iter_with_nullable(nullable)?)
}

pub(super) fn snapshots(table: &LoadedTable) -> Result<Arc<dyn TableProvider>> {
    const COLUMNS: usize = 7;
    let all = list_snapshots(table)?;
    let fields = all.schema_ref().fields()[..COLUMNS].iter().map(|field| Field::clone(field));
    let row = |at: usize| {
        let columns = all.columns()[..COLUMNS].iter();
        columns.map(|column| ScalarValue::try_from_array(column, at)).try_collect()
    };
    listing(fields.collect(), (0..all.num_rows()).map(row).try_collect()?)
}

pub(super) fn steps(plan: &DeltaPlan) -> Result<Arc<dyn TableProvider>> {
    let columns = [
        ("ordinal", DataType::Int32),
        ("base_snapshot_id", DataType::Int64),
        ("snapshot_id", DataType::Int64),
        ("operation", DataType::Utf8),
        ("strategy", DataType::Utf8),
        ("data_files", DataType::Int64),
        ("delete_files", DataType::Int64),
        ("bytes", DataType::Int64),
        ("fell_back", DataType::Utf8),
    ];
    let rows = plan.steps.iter().enumerate().map(|(ordinal, step)| {
        let (data, deletes): (Vec<_>, Vec<_>) =
            plan.files(ordinal).partition(|file| file.content == Content::Data);
        let bytes = data
            .iter()
            .chain(&deletes)
            .fold(0i64, |sum, file| sum.saturating_add_unsigned(file.bytes()));
        let fell_back = plan.fell_back.iter().chain(&step.fell_back).join("; ");
        vec![
            step.ordinal.into(),
            step.base.into(),
            step.head.into(),
            step.operation.as_deref().into(),
            step.strategy.to_string().into(),
            (data.len() as i64).into(),
            (deletes.len() as i64).into(),
            bytes.into(),
            ScalarValue::Utf8(Some(fell_back).filter(|reasons| !reasons.is_empty())),
        ]
    });
    listing(
        columns.map(|(name, data_type)| Field::new(name, data_type, true)).into(),
        rows.collect(),
    )
}

/// Rows as literals. Unlike scans of memory tables, such plans differ when their rows do, and
/// can be sent to a cluster.
fn listing(fields: Vec<Field>, rows: Vec<Vec<ScalarValue>>) -> Result<Arc<dyn TableProvider>> {
    let schema = |fields: Vec<Field>| DFSchema::try_from(Schema::new(fields)).map(Arc::new);
    let values = rows.into_iter().map(|row| row.into_iter().map(lit).collect()).collect_vec();
    let plan = match values.is_empty() {
        true => LogicalPlan::EmptyRelation(EmptyRelation {
            produce_one_row: false,
            schema: schema(fields)?,
        }),
        // `datafusion-proto` gives the columns of VALUES these names, whatever they had.
        false => {
            let numbered = fields
                .iter()
                .zip(1..)
                .map(|(field, n)| field.clone().with_name(format!("column{n}")));
            let numbered = numbered.collect_vec();
            let names =
                numbered.iter().zip(&fields).map(|(from, to)| ident(from.name()).alias(to.name()));
            let names = names.collect_vec();
            let values = LogicalPlan::Values(Values { schema: schema(numbered)?, values });
            LogicalPlanBuilder::from(values).project(names)?.build()?
        }
    };
    Ok(Arc::new(ViewTable::new(plan, None)))
}
