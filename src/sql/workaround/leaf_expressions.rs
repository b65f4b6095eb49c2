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
use super::ungrouped_aggregates::is_filter_above_one;

type Rule = Arc<dyn OptimizerRule + Send + Sync>;

/// `rule`, turned off where it would harm the queries in `scope`.
pub(crate) fn wrap_optimizer_rule(rule: Rule, scope: Scope) -> Rule {
    match rule.name() {
        "extract_leaf_expressions" | "push_down_leaf_projections" => {
            Arc::new(TurnedOff { rule, scope, only_at: None })
        }
        "push_down_filter" => {
            Arc::new(TurnedOff { rule, scope, only_at: Some(is_filter_above_one) })
        }
        _ => rule,
    }
}

#[derive(Debug)]
struct TurnedOff {
    rule: Rule,
    scope: Scope,
    /// The nodes that it leaves alone, if not all.
    only_at: Option<fn(&LogicalPlan) -> bool>,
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
        let is_in_scope = self.scope.has(&plan);
        let rewrite = |plan: LogicalPlan| match self.only_at {
            Some(is_harmed) if is_in_scope && is_harmed(&plan) => Ok(Transformed::no(plan)),
            _ => self.rule.rewrite(plan, config),
        };
        match self.rule.apply_order() {
            _ if is_in_scope && self.only_at.is_none() => Ok(Transformed::no(plan)),
            Some(ApplyOrder::TopDown) => plan.transform_down_with_subqueries(rewrite),
            Some(ApplyOrder::BottomUp) => plan.transform_up_with_subqueries(rewrite),
            None => rewrite(plan),
        }
    }
}
