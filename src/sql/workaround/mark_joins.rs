//! Repairs the joins that a widened conjunct with a subquery becomes.
//!
//! DataFusion 54 reorders the columns under a mark join when it pushes a struct's field down, and
//! leaves the join's schema as it was. Its next rule then fails, having dropped the wrong columns.

use datafusion::common::JoinType;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub(crate) struct RefreshMarkJoins;

impl RefreshMarkJoins {
    /// The rule that this one must follow.
    pub const AFTER: &str = "push_down_leaf_projections";
}

impl OptimizerRule for RefreshMarkJoins {
    fn name(&self) -> &str {
        "iceberg_changes_refresh_mark_joins"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        if !matches!(&plan, LogicalPlan::Join(join) if join.join_type == JoinType::LeftMark) {
            return Ok(Transformed::no(plan));
        }
        let stale = plan.schema().clone();
        let plan = plan.recompute_schema()?;
        let has_changed = *plan.schema() != stale;
        Ok(Transformed::new_transformed(plan, has_changed))
    }
}
