//! Refuses what could give other rows for the same tables. Those rows could never be deleted.

use std::fmt::Display;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, Volatility};

use crate::model::{Error, Result};

pub(crate) fn refused(what: impl Display) -> Error {
    Error::invalid(format!(
        "a view's rows must follow from its Iceberg tables alone, so it cannot {what}"
    ))
}

/// `plan` is not optimized yet, since that turns `now()` into a constant.
pub(in crate::view) fn check_repeatable(plan: &LogicalPlan) -> Result<()> {
    let check = |expr: &Expr| {
        let (name, volatility) = match expr {
            Expr::ScalarFunction(call) => (call.name(), call.func.signature().volatility),
            Expr::HigherOrderFunction(call) => (call.func.name(), call.func.signature().volatility),
            Expr::AggregateFunction(call) => (call.func.name(), call.func.signature().volatility),
            Expr::WindowFunction(call) => (call.fun.name(), call.fun.signature().volatility),
            Expr::Placeholder(_) | Expr::ScalarVariable(..) => {
                return Err(refused(format_args!("read the parameter {expr}")).into());
            }
            _ => return Ok(TreeNodeRecursion::Continue),
        };
        match volatility {
            Volatility::Immutable => Ok(TreeNodeRecursion::Continue),
            _ => Err(refused(format_args!("call {name}()")).into()),
        }
    };
    plan.apply_with_subqueries(|node| node.apply_expressions(|expr| expr.apply(check)))?;
    Ok(())
}
