//! Rewrites a plan's expressions to other types, and keeps the names of its columns.

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::{NamePreserver, coerce_plan_expr_for_schema};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Union};

/// `rewrite` is given each whole expression, and the columns that it can read.
pub(super) fn retyped(
    plan: LogicalPlan,
    rewrite: fn(Expr, &DFSchema) -> Result<Transformed<Expr>>,
) -> Result<Transformed<LogicalPlan>> {
    // The table that is written to keeps its types.
    if let LogicalPlan::Dml(mut write) = plan {
        let schema = write.input.schema().clone();
        return retyped(LogicalPlan::clone(&write.input), rewrite)?.map_data(|input| {
            write.input = Arc::new(coerce_plan_expr_for_schema(input, &schema)?);
            Ok(LogicalPlan::Dml(write))
        });
    }
    let mut has_changed = false;
    plan.transform_up_with_subqueries(|node| {
        let (columns, names) = (merge_schema(&node.inputs()), NamePreserver::new(&node));
        let node = node.map_expressions(|expr| {
            let name = names.save(&expr);
            let expr = rewrite(expr, &columns)?;
            Ok(if expr.transformed { expr.update_data(|expr| name.restore(expr)) } else { expr })
        })?;
        has_changed |= node.transformed;
        let is_rewritten = node.transformed;
        node.map_data(|node| match node {
            // These two keep their types when asked to work them out again.
            LogicalPlan::Values(rows) if is_rewritten => {
                LogicalPlanBuilder::values(rows.values)?.build()
            }
            LogicalPlan::Union(union) if has_changed => with_types_of_first_input(union),
            node if has_changed => node.recompute_schema(),
            node => Ok(node),
        })
    })
}

/// As a union is planned. Coercion widens the types to suit the other inputs.
fn with_types_of_first_input(union: Union) -> Result<LogicalPlan> {
    let retyped = Union::try_new_with_loose_types(union.inputs)?;
    let tables = union.schema.iter().map(|(table, _)| table.cloned()).collect();
    let schema = Arc::new(retyped.schema.with_field_specific_qualified_schema(tables)?);
    Ok(LogicalPlan::Union(Union { schema, ..retyped }))
}
