//! Gives DataFusion the types that it would otherwise choose badly, or not find.
//!
//! - `ifnull` and `nvl` turn a decimal into a float, and a time into text. No report was found.
//! - A uuid cannot be compared with text, nor cast to it, since DataFusion has no such type:
//!   <https://github.com/apache/datafusion/issues/4827>.
//!
//! The `filter` option needs the same, so the expressions are rewritten in `request/`.

use datafusion::common::DFSchema;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan};
use datafusion::sql::sqlparser::ast::BinaryOperator;

use super::mend::Scope;
use super::retyped::retyped;
use crate::request::{as_uuid, before_coercion};

pub(super) fn mend(plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
    Ok(retyped(plan, before_coercion)?.data)
}

/// In a select list, comparing a uuid with text fails before any rule runs.
#[derive(Debug)]
pub(super) struct UuidPlanner(pub Scope);

impl ExprPlanner for UuidPlanner {
    fn plan_binary_op(
        &self,
        RawBinaryExpr { op, mut left, mut right }: RawBinaryExpr,
        columns: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq, NotEq, Spaceship};
        let is_uuid = |expr: &Expr| {
            let field = expr.to_field(columns);
            field.is_ok_and(|(_, field)| field.extension_type_name() == Some("arrow.uuid"))
                && self.0.has_columns(columns.as_arrow())
        };
        if matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq | Spaceship) {
            if is_uuid(&left) {
                right = as_uuid(right, columns)?.data;
            } else if is_uuid(&right) {
                left = as_uuid(left, columns)?.data;
            }
        }
        Ok(PlannerResult::Original(RawBinaryExpr { op, left, right }))
    }
}
