//! What the workarounds for subqueries share.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::utils::find_out_reference_exprs;
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, LogicalPlanBuilder, Subquery};

/// Names a subquery's column, so that no other column can be taken for it.
pub(super) const VALUE: &str = "__iceberg_changes_value";

/// The subquery `rows`, whose column is [`VALUE`].
pub(super) fn with_value_named(rows: &Arc<LogicalPlan>) -> Result<LogicalPlanBuilder> {
    // A cast has the name of its column, which the subquery may come to need beside it.
    let (input, value) = match &**rows {
        LogicalPlan::Projection(list) if let [value] = &list.expr[..] => {
            (&list.input, value.clone().unalias())
        }
        _ => (rows, Expr::Column(rows.schema().qualified_field(0).into())),
    };
    LogicalPlanBuilder::from(input.clone()).project([value.alias(VALUE)])
}

/// The references of a subquery's `plan` to the query around it.
pub(super) fn outer_references(plan: &LogicalPlan) -> Result<Vec<Expr>> {
    let mut references = Vec::new();
    plan.apply(|node| {
        // Those of a `LATERAL` are to the other side of its join.
        if let LogicalPlan::Subquery(_) = node {
            return Ok(TreeNodeRecursion::Jump);
        }
        node.apply_expressions(|expr| {
            references.extend(find_out_reference_exprs(expr));
            Ok(TreeNodeRecursion::Continue)
        })
    })?;
    Ok(references)
}

pub(super) fn is_correlated(plan: &LogicalPlan) -> Result<bool> {
    Ok(!outer_references(plan)?.is_empty())
}

pub(super) fn subquery(plan: LogicalPlan) -> Result<Subquery> {
    let outer_ref_columns = outer_references(&plan)?;
    Ok(Subquery { subquery: Arc::new(plan), outer_ref_columns, spans: Default::default() })
}

/// `plan` with another predicate, if it is a filter. Only there does DataFusion run `IN` and `EXISTS`.
pub(super) fn map_predicate(
    plan: LogicalPlan,
    map: impl FnOnce(Expr, &LogicalPlan) -> Result<Transformed<Expr>>,
) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Filter(Filter { predicate, input, .. }) = &plan else {
        return Ok(Transformed::no(plan));
    };
    if !predicate.exists(|expr| Ok(matches!(expr, Expr::InSubquery(_) | Expr::Exists(_))))? {
        return Ok(Transformed::no(plan));
    }
    map(predicate.clone(), input)?
        .map_data(|predicate| Filter::try_new(predicate, input.clone()).map(LogicalPlan::Filter))
}
