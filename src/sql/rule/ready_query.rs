//! Readies each run of a query that scans an Iceberg table.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::Transformed;
use datafusion::config::ConfigOptions;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{LogicalPlan, TableScan};
use datafusion::optimizer::AnalyzerRule;

use crate::request::{in_microseconds, shallow};
use crate::sql::provider::ChangesTableProvider;
use crate::sql::provider::CurrentRows;
use crate::sql::provider::History;
use crate::sql::provider::Listing;
use crate::sql::provider::QueryTables;

/// Makes the scans share their versions of the tables, and the expressions safe to optimize.
#[derive(Debug)]
pub(crate) struct ReadyQuery;

impl AnalyzerRule for ReadyQuery {
    fn name(&self) -> &str {
        "iceberg_changes_ready_query"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let tables = Arc::default();
        let shared = plan.transform_up_with_subqueries(|plan| {
            Ok(match plan {
                LogicalPlan::TableScan(scan) if let Some(provider) = sharing(&scan, &tables) => {
                    let source = provider_as_source(provider);
                    Transformed::yes(LogicalPlan::TableScan(TableScan { source, ..scan }))
                }
                other => Transformed::no(other),
            })
        })?;
        if !shared.transformed {
            return Ok(shared.data);
        }
        Ok(shared.data.transform_up_with_subqueries(with_safe_expressions)?.data)
    }
}

/// The provider of `scan` with `tables`, if it is one of ours.
fn sharing(scan: &TableScan, tables: &Arc<QueryTables>) -> Option<Arc<dyn TableProvider>> {
    let (provider, tables) = (source_as_provider(&scan.source).ok()?, Some(tables.clone()));
    if let Some(feed) = provider.downcast_ref::<ChangesTableProvider>() {
        return Some(Arc::new(ChangesTableProvider { tables, ..feed.clone() }));
    }
    if let Some(rows) = provider.downcast_ref::<CurrentRows>() {
        let mut rows = rows.clone();
        rows.inserts.tables = tables;
        return Some(Arc::new(rows));
    }
    if let Some(history) = provider.downcast_ref::<History>() {
        let mut history = history.clone();
        history.tables = tables;
        return Some(Arc::new(history));
    }
    let listing = provider.downcast_ref::<Listing>()?;
    Some(Arc::new(Listing { tables, ..listing.clone() }))
}

fn with_safe_expressions(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let (columns, names) = (merge_schema(&plan.inputs()), NamePreserver::new(&plan));
    plan.map_expressions(|expr| {
        let name = names.save(&expr);
        let safe = shallow(expr)?.transform_data(|expr| in_microseconds(expr, &columns))?;
        Ok(if safe.transformed { safe.update_data(|expr| name.restore(expr)) } else { safe })
    })
}
