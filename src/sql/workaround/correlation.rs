//! Refuses the correlated subqueries that DataFusion answers wrongly.
//!
//! It lifts a condition on the outer query to the top of the subquery, past operators that would
//! have given other rows without it: an `OFFSET`, <https://github.com/apache/datafusion/issues/25283>,
//! an outer join, <https://github.com/apache/datafusion/issues/25507>, grouping sets,
//! <https://github.com/apache/datafusion/issues/25519>, and a window, which has no known report.

use datafusion::common::JoinType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, SkipType};
use datafusion::optimizer::OptimizerConfig;

use super::subquery::is_correlated;
use crate::model::Error;

pub(super) fn check(
    plan: LogicalPlan,
    _: &dyn OptimizerConfig,
) -> Result<Transformed<LogicalPlan>> {
    if let LogicalPlan::Join(join) = &plan
        && let Some(lateral) = lateral_in(&join.right)
    {
        descend(lateral, Asks::Value, Depth::Top)?;
    }
    plan.apply_expressions(|expr| {
        expr.apply(|expr| {
            match expr {
                Expr::Exists(test) => descend(&test.subquery.subquery, Asks::Rows, Depth::Top)?,
                Expr::ScalarSubquery(value) => descend(&value.subquery, Asks::Value, Depth::Top)?,
                _ => {}
            }
            Ok(TreeNodeRecursion::Continue)
        })
    })?;
    Ok(Transformed::no(plan))
}

fn lateral_in(side: &LogicalPlan) -> Option<&LogicalPlan> {
    match side {
        LogicalPlan::SubqueryAlias(alias) => lateral_in(&alias.input),
        LogicalPlan::Subquery(lateral) => Some(&lateral.subquery),
        _ => None,
    }
}

/// What the outer query wants to know.
#[derive(Clone, Copy, PartialEq)]
enum Asks {
    /// Whether there are any. DataFusion then drops the subquery's limits.
    Rows,
    Value,
}

/// What stands between an operator and the top of its subquery.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Depth {
    Top,
    UnderFilter,
    UnderMore,
}

/// Follows each condition on the outer query down through `plan`.
fn descend(plan: &LogicalPlan, asks: Asks, depth: Depth) -> Result<()> {
    for (side, input) in plan.inputs().into_iter().enumerate() {
        if !is_correlated(input)? {
            continue;
        }
        if let Some(obstacle) = obstacle(plan, side, asks, depth)? {
            return Err(Error::unsupported(format!(
                "DataFusion gives wrong rows for a subquery that reads the outer query below \
                 {obstacle}; move that condition to the subquery's last WHERE, or write a join"
            ))
            .into());
        }
        let below = match plan {
            LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) => depth,
            LogicalPlan::Limit(_) => depth,
            LogicalPlan::Filter(_) => depth.max(Depth::UnderFilter),
            _ => Depth::UnderMore,
        };
        descend(input, asks, below)?;
    }
    Ok(())
}

/// Why no condition can be lifted out of the input `side` of `plan`.
fn obstacle(
    plan: &LogicalPlan,
    side: usize,
    asks: Asks,
    depth: Depth,
) -> Result<Option<&'static str>> {
    use JoinType as J;
    Ok(match plan {
        LogicalPlan::Window(_) => Some("a window function"),
        LogicalPlan::Limit(limit) if asks == Asks::Rows => {
            let is_idle =
                depth == Depth::Top && matches!(limit.get_skip_type()?, SkipType::Literal(0));
            (!is_idle).then_some("a LIMIT or OFFSET")
        }
        LogicalPlan::Aggregate(aggregate) => match aggregate.group_expr.first() {
            Some(Expr::GroupingSet(_)) => Some("GROUPING SETS, ROLLUP or CUBE"),
            None if asks == Asks::Rows || depth == Depth::UnderMore => {
                Some("an aggregate without GROUP BY")
            }
            _ => None,
        },
        LogicalPlan::Join(join) => match (join.join_type, side) {
            (J::Inner | J::Left | J::LeftSemi | J::LeftAnti | J::LeftMark, 0) => {
                let is_limit = |plan: &LogicalPlan| Ok(matches!(plan, LogicalPlan::Limit(_)));
                let loses_limit = asks == Asks::Rows && join.right.exists(is_limit)?;
                loses_limit.then_some("a join with a LIMIT on its other side")
            }
            (J::Inner | J::Right | J::RightSemi | J::RightAnti | J::RightMark, 1) => None,
            _ => Some("an outer, semi or anti join, on the side that it searches"),
        },
        _ => None,
    })
}
