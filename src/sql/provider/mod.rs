//! The table providers: a feed, a diff, a table's rows, its history, and listings of its commits.

mod bounded_scan;
mod changes;
mod commit_log;
mod diff;
mod history;
mod listings;
mod named_scan;
mod origin;
mod parameters;
mod query_tables;
mod run;
mod summaries;
mod table_rows;
mod view_scan;
mod view_tables;

use std::sync::Arc;

pub use bounded_scan::Distributed;
pub use changes::{ChangesTableProvider, SnapshotRange};
pub(crate) use changes::{Filtering, KEEP_DELETES, MARK_FILTERS, lacks_rules};
pub use commit_log::{LogEntry, commit_log};
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::Transformed;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::logical_expr::{LogicalPlan, TableScan};
pub(crate) use diff::{Comparison, Operand};
pub(crate) use history::History;
#[cfg(feature = "proto")]
pub(crate) use listings::Listed;
pub(crate) use listings::Listing;
pub use listings::{list_snapshots, list_steps};
pub(crate) use origin::Origin;
pub(crate) use parameters::{Parameters, carries_parameters};
pub(crate) use query_tables::QueryTables;
pub use table_rows::TableRowsProvider;
pub(crate) use view_scan::bind_view;
pub(crate) use view_tables::open_scans;

/// A copy of `provider` whose origin has had `change`, if it is one of ours.
pub(crate) fn with_origin(
    provider: &dyn TableProvider,
    change: impl FnOnce(&mut Origin),
) -> Option<Arc<dyn TableProvider>> {
    fn changed<P: TableProvider + Clone>(
        provider: &P,
        origin: fn(&mut P) -> &mut Origin,
        change: impl FnOnce(&mut Origin),
    ) -> Arc<dyn TableProvider> {
        let mut copy = provider.clone();
        change(origin(&mut copy));
        Arc::new(copy)
    }
    Some(if let Some(feed) = provider.downcast_ref::<ChangesTableProvider>() {
        changed(feed, |feed| &mut feed.origin, change)
    } else if let Some(rows) = provider.downcast_ref::<TableRowsProvider>() {
        changed(rows, |rows| &mut rows.origin, change)
    } else if let Some(history) = provider.downcast_ref::<History>() {
        changed(history, |history| &mut history.origin, change)
    } else {
        changed(provider.downcast_ref::<Listing>()?, |listing| &mut listing.origin, change)
    })
}

/// `plan`, with `change` made to the origin of each of our providers that is not wrapped.
pub(crate) fn with_origins(plan: LogicalPlan, change: impl Fn(&mut Origin)) -> Result<LogicalPlan> {
    let changed = |scan: &TableScan| with_origin(&*source_as_provider(&scan.source).ok()?, &change);
    let plan = plan.transform_up_with_subqueries(|plan| {
        Ok(match plan {
            LogicalPlan::TableScan(scan) if let Some(provider) = changed(&scan) => {
                let source = provider_as_source(provider);
                Transformed::yes(LogicalPlan::TableScan(TableScan { source, ..scan }))
            }
            other => Transformed::no(other),
        })
    });
    Ok(plan?.data)
}
