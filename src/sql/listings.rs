//! The rows of `snapshots()` and `change_plan()`.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use datafusion::catalog::TableProvider;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::datasource::ViewTable;
use datafusion::logical_expr::{
    EmptyRelation, LogicalPlan, LogicalPlanBuilder, Values, ident, lit,
};
use itertools::Itertools;

use crate::model::Result;
use crate::plan::DeltaPlan;
use crate::table::{Content, LoadedTable};

pub(super) fn snapshots(table: &LoadedTable) -> Result<Arc<dyn TableProvider>> {
    let columns = [
        ("snapshot_id", DataType::Int64),
        ("parent_id", DataType::Int64),
        ("sequence_number", DataType::Int64),
        ("committed_at", DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))),
        ("operation", DataType::Utf8),
        ("refs", DataType::new_list(DataType::Utf8, true)),
        ("is_current", DataType::Boolean),
    ];
    let refs = table
        .refs()
        .map(|(name, reference)| (reference.snapshot_id, ScalarValue::from(name)))
        .into_group_map();
    let rows = table.snapshots().iter().map(|snapshot| {
        let refs = refs.get(&snapshot.snapshot_id).map_or(&[][..], Vec::as_slice);
        [
            snapshot.snapshot_id.into(),
            snapshot.parent_snapshot_id.into(),
            snapshot.sequence_number.into(),
            ScalarValue::TimestampMicrosecond(
                snapshot.timestamp_ms.checked_mul(1000),
                Some("UTC".into()),
            ),
            snapshot.operation().into(),
            ScalarValue::List(ScalarValue::new_list_nullable(refs, &DataType::Utf8)),
            (table.metadata.current_snapshot_id == Some(snapshot.snapshot_id)).into(),
        ]
    });
    listing(columns, rows)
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
        [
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
    listing(columns, rows)
}

/// Rows as literals. Unlike scans of memory tables, such plans differ when their rows do, and
/// can be sent to a cluster.
fn listing<const N: usize>(
    columns: [(&str, DataType); N],
    rows: impl Iterator<Item = [ScalarValue; N]>,
) -> Result<Arc<dyn TableProvider>> {
    let fields = columns.map(|(name, data_type)| Field::new(name, data_type, true));
    let schema = |fields: Vec<Field>| DFSchema::try_from(Schema::new(fields)).map(Arc::new);
    let values = rows.map(|row| row.map(lit).to_vec()).collect_vec();
    let plan = match values.is_empty() {
        true => LogicalPlan::EmptyRelation(EmptyRelation {
            produce_one_row: false,
            schema: schema(fields.to_vec())?,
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
