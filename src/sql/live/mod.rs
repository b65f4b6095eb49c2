//! Queries that follow a table: the unbounded operator, and what must hold above it.

mod each_step;
mod exec;
mod joins;
mod unbuffered;

use std::sync::Arc;

use datafusion::optimizer::OptimizerRule;
use datafusion::physical_optimizer::PhysicalOptimizerRule;

pub(crate) use self::exec::LiveChangesExec;
pub use self::unbuffered::is_live;
pub(crate) use self::unbuffered::never_finishes;
use super::placed::{Place, Placed};

pub(crate) fn optimizer_rules() -> Vec<Placed<dyn OptimizerRule + Send + Sync>> {
    vec![Placed { rule: Arc::new(joins::LiveJoins), place: Place::Last }]
}

pub(crate) fn physical_rules() -> Vec<Placed<dyn PhysicalOptimizerRule + Send + Sync>> {
    vec![Placed { rule: Arc::new(unbuffered::Unbuffer), place: Place::Before("SanityCheckPlan") }]
}
