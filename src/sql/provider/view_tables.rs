//! A plan as a view, and the tables behind its scans.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::source_as_provider;
use datafusion::execution::SessionState;
use datafusion::functions_table::generate_series::GenerateSeriesTable;
use datafusion::logical_expr::{LogicalPlan, TableScan, UNNAMED_TABLE};
use datafusion::prelude::DataFrame;

use super::origin::Origin;
use super::run::Run;
use super::table_rows::TableRowsProvider;
use super::view_scan::OuterPlan;
use crate::catalog::TableSource;
use crate::model::{Bound, Result};
use crate::sql::access::resolved;
use crate::view::{Definition, ScannedTable, refused, source_of};

/// The view whose rows are those of the plan. Its tables' columns are those that it was built with.
impl From<LogicalPlan> for TableSource {
    fn from(plan: LogicalPlan) -> Self {
        source_of(PlannedView(plan))
    }
}

/// The view whose rows are those of the frame.
///
/// ```
/// use datafusion::functions_aggregate::count::count_all;
/// use datafusion::prelude::SessionContext;
/// use datafusion_iceberg_changes::{ChangeFeed, ChangesOptions, TableSource, register, register_table};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let ctx = SessionContext::new();
/// register(&ctx)?;
/// register_table(&ctx, "people", TableSource::path("tests/fixtures/tables/copy_on_write/table")).await?;
/// let counted = ctx.table("people").await?.aggregate(vec![], vec![count_all()])?;
/// let events = ChangeFeed::new(counted, ChangesOptions::new()).stream(&ctx);
/// # Ok(())
/// # }
/// ```
impl From<DataFrame> for TableSource {
    fn from(frame: DataFrame) -> Self {
        frame.into_unoptimized_plan().into()
    }
}

struct PlannedView(LogicalPlan);

#[async_trait]
impl Definition for PlannedView {
    fn text(&self) -> String {
        // An expression prints without its parentheses, and a long list of values only in part.
        let mut parts = vec![self.0.display_indent().to_string()];
        _ = self.0.apply_with_subqueries(|node| {
            node.apply_expressions(|expr| {
                expr.apply(|part| {
                    parts.push(part.variant_name().to_owned());
                    parts.extend(part.as_literal().map(|value| format!("{value:?}")));
                    Ok(TreeNodeRecursion::Continue)
                })
            })
        });
        parts.join(" ")
    }

    async fn plan(&self, state: &SessionState) -> Result<(LogicalPlan, SessionState)> {
        Ok((self.0.clone(), state.clone()))
    }

    async fn open(
        &self,
        scans: &[TableScan],
        state: &SessionState,
    ) -> Result<Vec<Option<ScannedTable>>> {
        open_scans(scans, state).await
    }
}

/// As [`Definition::open`]. The access hook is asked about each.
pub(crate) async fn open_scans(
    scans: &[TableScan],
    state: &SessionState,
) -> Result<Vec<Option<ScannedTable>>> {
    let plan = state.config().get_extension::<OuterPlan>().map(|outer| outer.0.clone());
    let plan = plan.unwrap_or_else(|| Some(Arc::default()));
    let (_run, mut tables) = (Run::of(state, plan.as_ref()), Vec::new());
    for scan in scans {
        let provider = source_as_provider(&scan.source)?;
        let Some(rows) = table_rows(scan, &provider, state).await? else {
            tables.push(None);
            continue;
        };
        let origin = Origin { plan: plan.clone(), ..rows.origin.clone() };
        let (opened, feed, _) = origin.open_feed(&rows.feed, &[], state).await?;
        let name = match scan.table_name.table() {
            UNNAMED_TABLE => vec![rows.source().name().to_owned()],
            _ => {
                let name = resolved(scan.table_name.clone(), state);
                [name.catalog, name.schema, name.table].map(|part| part.to_string()).into()
            }
        };
        tables.push(Some(ScannedTable { name, feed, loaded: opened.table }));
    }
    Ok(tables)
}

/// The current rows that `provider` gives, or `None` if its rows are constant.
#[cfg_attr(not(feature = "iceberg-datafusion"), allow(unused_variables))]
async fn table_rows(
    scan: &TableScan,
    provider: &Arc<dyn TableProvider>,
    state: &SessionState,
) -> Result<Option<TableRowsProvider>> {
    let name = &scan.table_name;
    if let Some(rows) = provider.downcast_ref::<TableRowsProvider>() {
        return match &rows.feed.bounds.to {
            Bound::Open if rows.origin.parameters.is_none() => Ok(Some(rows.clone())),
            Bound::Snapshot(_) => Ok(None),
            _ => Err(refused(format_args!(
                "read `{}` at a bound that is no snapshot id",
                rows.source().name()
            ))),
        };
    }
    if provider.is::<GenerateSeriesTable>() || provider.is::<CteWorkTable>() {
        return Ok(None);
    }
    #[cfg(feature = "iceberg-datafusion")]
    if let Some(source) = TableSource::provider(&name.to_string(), provider.clone()) {
        return TableRowsProvider::try_new(state, source).await.map(Some);
    }
    Err(refused(format_args!("read `{name}`, which is not an Iceberg table")))
}
