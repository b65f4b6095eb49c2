//! Makes a rule of a function, for the queries in a scope.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{AnalyzerRule, OptimizerConfig, OptimizerRule};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;

use crate::exec::{ChangesExec, DiffExec};
use crate::sql::live::is_live;
use crate::sql::marks::{Mark, reads_our_table};
use crate::view::{Stage, ViewChangesExec};

/// Which queries of a session get the workarounds for DataFusion's bugs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Scope {
    /// Those that read a feed or table of this crate. The others stay as they are.
    #[default]
    OurTables,
    /// All of them.
    EveryQuery,
}

impl Scope {
    pub(super) fn has(self, plan: &LogicalPlan) -> bool {
        self == Self::EveryQuery || reads_our_table(plan)
    }

    /// For an expression that is being planned over `columns`.
    pub(super) fn has_columns(self, columns: &Schema) -> bool {
        self == Self::EveryQuery || !Mark::all_in(columns).is_empty()
    }

    fn has_physical(self, plan: &Operator) -> Result<bool> {
        let is_ours = |node: &Operator| {
            Ok(node.is::<ChangesExec>()
                || node.is::<ViewChangesExec>()
                || node.is::<DiffExec>()
                || (node.children().is_empty() && self.has_columns(&node.schema())))
        };
        Ok(self == Self::EveryQuery || is_live(plan) || plan.exists(is_ours)?)
    }
}

pub(super) type Operator = Arc<dyn ExecutionPlan>;

/// Is given a whole plan.
pub(super) type PlanMend = fn(LogicalPlan, &ConfigOptions) -> Result<LogicalPlan>;
/// Is given each node of a plan and its subqueries, from the leaves up.
pub(super) type NodeMend =
    fn(LogicalPlan, &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>>;
/// Is given each operator, from the leaves up.
pub(super) type OperatorMend = fn(Operator) -> Result<Transformed<Operator>>;

#[derive(Debug)]
pub(super) struct Mend<F> {
    pub name: &'static str,
    pub scope: Scope,
    pub apply: F,
}

impl AnalyzerRule for Mend<PlanMend> {
    fn name(&self) -> &str {
        self.name
    }

    fn analyze(&self, plan: LogicalPlan, config: &ConfigOptions) -> Result<LogicalPlan> {
        if self.scope.has(&plan) { (self.apply)(plan, config) } else { Ok(plan) }
    }
}

impl OptimizerRule for Mend<NodeMend> {
    fn name(&self) -> &str {
        self.name
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        if !self.scope.has(&plan) {
            return Ok(Transformed::no(plan));
        }
        plan.transform_up_with_subqueries(|node| (self.apply)(node, config))
    }
}

impl PhysicalOptimizerRule for Mend<OperatorMend> {
    fn name(&self) -> &str {
        self.name
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Operator, config: &ConfigOptions) -> Result<Operator> {
        if config.extensions.get::<Stage>().is_none() && !self.scope.has_physical(&plan)? {
            return Ok(plan);
        }
        Ok(plan.transform_up(self.apply)?.data)
    }
}
