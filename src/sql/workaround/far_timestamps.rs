//! Lets a query name a time outside the years 1677 to 2262, such as `TIMESTAMP '9999-12-31'`.
//!
//! DataFusion reads each time in SQL as nanoseconds, which overflow:
//! <https://github.com/apache/datafusion/issues/8336>. Comparisons are made in microseconds wherever
//! that loses no digit. If a far time is left after that, the query could not have run, and so it
//! gets microseconds throughout.

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;

use super::retyped::retyped;
use crate::request::{all_in_microseconds, has_far_time, in_microseconds};

pub(super) fn mend(plan: LogicalPlan, config: &ConfigOptions) -> Result<LogicalPlan> {
    let plan = retyped(plan, in_microseconds)?.data;
    let mut is_far = false;
    plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expr| {
            is_far |= has_far_time(expr)?;
            Ok(TreeNodeRecursion::Continue)
        })
    })?;
    if !is_far {
        return Ok(plan);
    }
    TypeCoercion::new().analyze(retyped(plan, all_in_microseconds)?.data, config)
}
