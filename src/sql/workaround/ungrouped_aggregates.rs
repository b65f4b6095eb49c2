//! Keeps a filter that reads no column above an aggregate that has a row even for no input.
//!
//! DataFusion moves it below, where it empties the input, and so `count(*)` gives 0 in place of no
//! row. No report is known.

use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, LogicalPlan};

/// Whether `plan` is such a filter, or one of several in a row, which DataFusion first joins.
pub(super) fn is_filter_above_one(mut plan: &LogicalPlan) -> bool {
    let mut has_constant = false;
    while let LogicalPlan::Filter(filter) = plan {
        has_constant |= split_conjunction(&filter.predicate).iter().any(|at| !at.any_column_refs());
        plan = &filter.input;
    }
    let LogicalPlan::Aggregate(aggregate) = plan else { return false };
    has_constant && aggregate.group_expr.iter().all(|group| matches!(group, Expr::GroupingSet(_)))
}
