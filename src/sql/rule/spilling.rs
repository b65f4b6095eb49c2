//! Keeps the joins and windows of every query in a session to its memory pool.

use std::sync::Arc;

use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;

use crate::exec::with_spilling;

/// The optimizer's last rule, since no other knows the operators that it makes.
#[derive(Debug)]
pub(crate) struct Spilling;

impl PhysicalOptimizerRule for Spilling {
    fn name(&self) -> &str {
        "iceberg_changes_spilling"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        with_spilling(plan)
    }
}
