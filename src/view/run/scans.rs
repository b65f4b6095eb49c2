//! Plans the reads of a view's tables: a scan's change, and its rows at either end of a step.

use std::sync::Arc;

use arrow::datatypes::Field;
use datafusion::logical_expr::{Expr, LogicalPlan, cast, ident};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::ProjectionExec;
use itertools::Itertools;

use super::lookup::Lookup;
use super::stages::plan_of;
use crate::exec::PlannedFeed;
use crate::model::{Error, MapOrder, Result};
use crate::plan::DeltaPlan;
use crate::request::{Bounds, column_names};
use crate::view::compiled::View;
use crate::view::node::{Scan, project};

/// The name of the label that follows a scan's columns in its change.
const LABEL: &str = "label";

#[derive(Clone)]
pub(super) struct PlannedScan {
    pub plan: DeltaPlan,
    operator: Arc<dyn ExecutionPlan>,
    pub rows: LogicalPlan,
}

impl PlannedScan {
    /// What `scan` lost and gained between two snapshots, with a label as the last column.
    pub async fn change(
        view: &View,
        scan: &Scan,
        from: Option<i64>,
        to: Option<i64>,
    ) -> Result<Self> {
        Self::new(view, scan, (from, to), &[], true).await
    }

    /// The rows of `scan` at a snapshot that pass `lookups`.
    pub async fn rows(view: &View, scan: &Scan, at: i64, lookups: &[Lookup]) -> Result<Self> {
        if view.table_of(scan).loaded.snapshot(at).is_none() {
            return Err(expired(view, scan, at));
        }
        Self::new(view, scan, (None, Some(at)), lookups, false).await
    }

    async fn new(
        view: &View,
        scan: &Scan,
        (from, to): (Option<i64>, Option<i64>),
        lookups: &[Lookup],
        is_labelled: bool,
    ) -> Result<Self> {
        let kept = scan.columns.iter().map(|(_, field)| field.name().as_str());
        let read = kept.chain(scan.filters.iter().flat_map(column_names)).unique().collect_vec();
        let bounds = Bounds { from: from.into(), to: to.into(), may_rewind: true };
        let feed = view.feeds[scan.at].net_of(bounds, &read, view.options.compactions)?;
        let width = scan.columns.len();
        let mut query = feed.query(&view.state, None, &[], None)?;
        query.output.columns.truncate(width);
        query.output.map_order = MapOrder::Counts;
        query.projection = (0..width + usize::from(is_labelled)).collect();
        // A lookup is cheap, cannot fail, and mostly leaves few rows.
        for lookup in lookups {
            let field = scan.columns.iter().find(|(name, _)| *name == lookup.column);
            let (_, field) = field.ok_or_else(|| Error::bug("a lookup is of no column"))?;
            query
                .filters
                .filter_option
                .push(lookup.predicate(ident(field.name()), view.is_distributed)?);
        }
        query.filters.filter_option.extend(scan.filters.iter().cloned());

        let window = feed.window(&view.table_of(scan).loaded).await?;
        let context = view.state.task_ctx();
        let planned = PlannedFeed::new(query, &window, &context, view.is_distributed).await?;
        let (plan, operator) = (planned.plan.clone(), planned.into_operator()?);

        // A table's column may have the label's name, so columns go by their places.
        let names = scan.columns.iter().map(|(name, _)| name.as_str()).chain([LABEL]);
        let given = operator.schema();
        let columns = given.fields().iter().zip(names).enumerate();
        let columns = columns.map(|(at, (field, name))| {
            (Arc::new(Column::new(field.name(), at)) as _, name.to_owned())
        });
        let named = ProjectionExec::try_new(columns.collect_vec(), operator.clone())?;
        let mut rows = plan_of(Arc::new(named))?;

        // Another crate's provider may give nested fields other names and metadata.
        let as_planned = |(at, (name, field)): (usize, &(String, Field))| -> (String, Expr) {
            let is_same = given.field(at).data_type() == field.data_type();
            (
                name.clone(),
                if is_same { ident(name) } else { cast(ident(name), field.data_type().clone()) },
            )
        };
        let columns = scan.columns.iter().enumerate().map(as_planned).collect_vec();
        if columns.iter().any(|(_, expr)| expr.try_as_col().is_none()) {
            let label = is_labelled.then(|| (LABEL.to_owned(), ident(LABEL)));
            rows = project(rows, columns.into_iter().chain(label))?;
        }
        Ok(Self { plan, operator, rows })
    }

    /// A guess, from the manifests.
    pub fn expected_rows(&self) -> Result<usize> {
        Ok(self.operator.partition_statistics(None)?.num_rows.get_value().copied().unwrap_or(0))
    }
}

pub(super) fn expired(view: &View, scan: &Scan, snapshot_id: i64) -> Error {
    let error = Error::needs_full_reload(format_args!("snapshot {snapshot_id} has expired"));
    error.in_table(view.table_of(scan).loaded.name())
}
