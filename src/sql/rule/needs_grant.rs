//! Tells the providers of a plan that its session has an access hook. A codec is given no session.

use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::AnalyzerRule;

use crate::sql::provider::with_origins;

#[derive(Debug)]
pub(crate) struct NeedsGrant;

impl AnalyzerRule for NeedsGrant {
    fn name(&self) -> &str {
        "iceberg_changes_needs_grant"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        with_origins(plan, |origin| origin.needs_grant = origin.request.is_some())
    }
}
