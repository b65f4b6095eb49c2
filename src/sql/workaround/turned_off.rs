//! Keeps a rule of DataFusion's away from the plans, or the nodes, that it would harm.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::leaf_expressions;
use super::mend::Scope;
use super::ungrouped_aggregates::is_filter_above_one;

type Rule = Arc<dyn OptimizerRule + Send + Sync>;

/// `rule`, turned off where it would harm the queries in `scope`.
pub(crate) fn wrap_optimizer_rule(rule: Rule, scope: Scope) -> Rule {
    match rule.name() {
        name if leaf_expressions::RULES.contains(&name) => {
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
