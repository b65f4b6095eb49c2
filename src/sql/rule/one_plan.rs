//! Tells the providers that they are of one plan, so that its scans see one version of each table.

use std::sync::Arc;

use datafusion::config::ConfigOptions;
use datafusion::datasource::source_as_provider;
use datafusion::error::Result;
use datafusion::logical_expr::{LogicalPlan, TableScan};
use datafusion::optimizer::AnalyzerRule;

use crate::sql::marks::{Mark, has_scan};
use crate::sql::provider::{with_origin, with_origins};

#[derive(Debug)]
pub(crate) struct OnePlan;

impl AnalyzerRule for OnePlan {
    fn name(&self) -> &str {
        "iceberg_changes_one_plan"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let is_wrapped = |scan: &TableScan| {
            let provider = source_as_provider(&scan.source).ok();
            let is_ours =
                provider.is_some_and(|provider| with_origin(&*provider, |_| ()).is_some());
            !is_ours && !Mark::all_under(scan).is_empty()
        };
        // A wrapped provider cannot be told, and must see the same versions as the others.
        let id = (!has_scan(&plan, is_wrapped)).then(Arc::default);
        with_origins(plan, |origin| origin.plan = id.clone())
    }
}
