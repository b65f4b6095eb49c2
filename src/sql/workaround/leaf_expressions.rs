//! Turns off the two rules that move a struct's fields, such as `after.id`, towards the scans.
//!
//! They fail queries that rename columns, <https://github.com/apache/datafusion/issues/25446>, or
//! that join on a field, <https://github.com/apache/datafusion/issues/22895>. A feed gains nothing
//! from them, since it reads whole columns.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::mend::Scope;

type Rule = Arc<dyn OptimizerRule + Send + Sync>;

/// `rule`, which if it is one of the two leaves the queries in `scope` alone.
pub(crate) fn wrap_optimizer_rule(rule: Rule, scope: Scope) -> Rule {
    match rule.name() {
        "extract_leaf_expressions" | "push_down_leaf_projections" => {
            Arc::new(TurnedOff { rule, scope })
        }
        _ => rule,
    }
}

#[derive(Debug)]
struct TurnedOff {
    rule: Rule,
    scope: Scope,
}

impl OptimizerRule for TurnedOff {
    fn name(&self) -> &str {
        self.rule.name()
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let rewrite = |plan| self.rule.rewrite(plan, config);
        match self.rule.apply_order() {
            _ if self.scope.has(&plan) => Ok(Transformed::no(plan)),
            Some(ApplyOrder::TopDown) => plan.transform_down_with_subqueries(rewrite),
            Some(ApplyOrder::BottomUp) => plan.transform_up_with_subqueries(rewrite),
            None => rewrite(plan),
        }
    }
}
