//! Spares a sort into apply order, which a feed already has.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::sorts::sort::SortExec;

use crate::exec::as_phase_key;

/// Spells the sort key of paired rows as their feed declares it.
#[derive(Debug)]
pub(crate) struct MatchApplyOrder;

impl PhysicalOptimizerRule for MatchApplyOrder {
    fn name(&self) -> &str {
        "iceberg_changes_match_apply_order"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let respelt = plan.transform_up(|plan| {
            Ok(match plan.downcast_ref().and_then(with_phase_keys) {
                Some(sort) => Transformed::yes(Arc::new(sort) as Arc<dyn ExecutionPlan>),
                None => Transformed::no(plan),
            })
        });
        Ok(respelt?.data)
    }
}

fn with_phase_keys(sort: &SortExec) -> Option<SortExec> {
    let schema = sort.input().schema();
    let respelt = |key: &PhysicalSortExpr| match as_phase_key(&key.expr, &schema) {
        Some(expr) => PhysicalSortExpr::new(expr, key.options),
        None => key.clone(),
    };
    let keys =
        LexOrdering::new(sort.expr().iter().map(respelt)).filter(|keys| keys != sort.expr())?;
    let respelt = SortExec::new(keys, sort.input().clone());
    Some(respelt.with_preserve_partitioning(sort.preserve_partitioning()).with_fetch(sort.fetch()))
}
