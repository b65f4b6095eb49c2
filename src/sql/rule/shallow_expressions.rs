//! Keeps the expressions of a query on our tables shallow enough for the rules that recurse over them.

use datafusion::common::tree_node::Transformed;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::optimizer::AnalyzerRule;

use crate::request::shallow;
use crate::sql::marks::reads_our_table;

#[derive(Debug)]
pub(crate) struct ShallowExpressions;

impl AnalyzerRule for ShallowExpressions {
    fn name(&self) -> &str {
        "iceberg_changes_shallow_expressions"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        if !reads_our_table(&plan) {
            return Ok(plan);
        }
        Ok(plan.transform_up_with_subqueries(with_shallow_expressions)?.data)
    }
}

fn with_shallow_expressions(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let names = NamePreserver::new(&plan);
    plan.map_expressions(|expr| {
        let name = names.save(&expr);
        let safe = shallow(expr)?;
        Ok(if safe.transformed { safe.update_data(|expr| name.restore(expr)) } else { safe })
    })
}
