//! Stops a filter, written or dynamic, where DataFusion would push it to the wrong rows.
//!
//! | DataFusion | Report |
//! |---|---|
//! | Finds a filter's column by its name, so of two columns `id` it takes the first | [#25244], [#25296] |
//! | Does the same on the side of a semi or anti join that gives no columns | [#24002], in part |
//! | Lets a join's filter drop the NULLs that the join must see | [#23103], for `NOT IN` |
//!
//! No report is known for the rest: a filter passes a row limit, and an aggregate mixes up which of
//! its filters went down.
//!
//! [#25244]: https://github.com/apache/datafusion/issues/25244
//! [#25296]: https://github.com/apache/datafusion/issues/25296
//! [#24002]: https://github.com/apache/datafusion/issues/24002
//! [#23103]: https://github.com/apache/datafusion/issues/23103

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinType, NullEquality};
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::union::UnionExec;
use itertools::Itertools;

use super::fence::{Fence, FenceExec};
use super::mend::Operator;
use crate::exec::ChangesExec;

/// For the filters of a query's text, which are no longer applied once they have gone down.
pub(super) fn fence_static(node: Operator) -> Result<Transformed<Operator>> {
    // The logical optimizer has moved all that may pass a join.
    if node.is::<HashJoinExec>() {
        return Ok(Transformed::yes(FenceExec::closed(node)));
    }
    Ok(fence(node))
}

/// For those that operators work out as they run, and go on applying themselves.
pub(super) fn fence_dynamic(node: Operator) -> Result<Transformed<Operator>> {
    if !makes_wrong_filter(&node)? {
        return Ok(fence(node));
    }
    let mut children = node.children().into_iter().cloned().collect_vec();
    let filtered = children.pop().map(FenceExec::closed);
    children.extend(filtered);
    Ok(Transformed::yes(fence(node.with_new_children(children)?).data))
}

/// Whether the filter that `node` offers its last input rules out rows that it needs.
fn makes_wrong_filter(node: &Operator) -> Result<bool> {
    let Some(join) = node.downcast_ref::<HashJoinExec>() else {
        // That of `min(a), max(b)` leaves out a bound until it has seen a value.
        let aggregate = node.downcast_ref::<AggregateExec>();
        return Ok(aggregate.is_some_and(|aggregate| aggregate.group_expr().expr().is_empty()));
    };
    // A feed keeps the rows for which a filter is NULL.
    let drops_nulls = |node: &Operator| Ok(node.children().is_empty() && !node.is::<ChangesExec>());
    let matches_nulls = join.null_equality() == NullEquality::NullEqualsNull;
    Ok(join.null_aware || (matches_nulls && join.right().exists(drops_nulls)?))
}

/// `node`, under a fence unless a filter on any of its columns may go down through it.
fn fence(node: Operator) -> Transformed<Operator> {
    let (schema, mut taken_twice) = (node.schema(), HashSet::new());
    for plan in node.children().into_iter().chain([&node]) {
        let schema = plan.schema();
        taken_twice.extend(schema.fields().iter().map(|field| field.name()).duplicates().cloned());
    }
    let may_pass = |at: &usize| {
        let name = schema.field(*at).name();
        !taken_twice.contains(name) && leads_to_its_column(&node, *at, name)
    };
    let open: HashSet<_> = (0..schema.fields().len()).filter(may_pass).collect();
    if open.len() == schema.fields().len() {
        return Transformed::no(node);
    }
    Transformed::yes(FenceExec::plan(Fence::OpenFor(open), node))
}

/// Whether a filter on the column `at` of `node` means the same on the inputs' columns of its `name`.
fn leads_to_its_column(node: &Operator, at: usize, name: &str) -> bool {
    let is_it = |expr: &Arc<dyn PhysicalExpr>| {
        expr.downcast_ref::<Column>().is_some_and(|column| column.name() == name)
    };
    if node.fetch().is_some() && !node.children().is_empty() {
        return false;
    }
    if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
        let groups = aggregate.group_expr();
        return !groups.has_grouping_set()
            && groups.expr().get(at).is_some_and(|(expr, _)| is_it(expr));
    }
    if node.is::<UnionExec>() {
        return node.children().iter().all(|child| child.schema().index_of(name).ok() == Some(at));
    }
    let Some(join) = node.downcast_ref::<HashJoinExec>() else { return true };
    let keys = join.on().iter();
    let (other_side, partners) = match join.join_type() {
        JoinType::LeftSemi | JoinType::LeftAnti => {
            (join.right(), keys.filter(|(own, _)| is_it(own)).map(|(_, key)| key).collect_vec())
        }
        JoinType::RightSemi | JoinType::RightAnti => {
            (join.left(), keys.filter(|(_, own)| is_it(own)).map(|(key, _)| key).collect_vec())
        }
        _ => return true,
    };
    // A filter on a key is also given to its namesake on the other side.
    let has_namesake = other_side.schema().index_of(name).is_ok();
    !join.null_aware && (partners.is_empty() || !has_namesake || partners.into_iter().any(is_it))
}
