//! Keeps the sorts above and below a `LIMIT` or `OFFSET` as they were written.
//!
//! DataFusion moves a sort below an offset, as a top-k that forgets the rows which will be skipped:
//! <https://github.com/apache/datafusion/pull/24958>. No report is known for two more faults: it gives a
//! top-k's limit to a merge below a filter and another limit, and it drops the sort below an `OFFSET`
//! without a `LIMIT` if the select list lacks the sort's key. The same rule panics on a sort that
//! stands right above a subquery's mark join.

use datafusion::common::JoinType;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;

use super::fence::FenceExec;
use super::mend::Operator;

pub(super) fn fence(node: Operator) -> Result<Transformed<Operator>> {
    let is_mark_join = |join: &HashJoinExec| *join.join_type() == JoinType::RightMark;
    if node.is::<GlobalLimitExec>() || node.downcast_ref().is_some_and(is_mark_join) {
        return Ok(Transformed::yes(FenceExec::closed(node)));
    }
    Ok(Transformed::no(node))
}

/// Moves an offset below the select lists between it and its sort.
pub(super) fn skip_first(node: Operator) -> Result<Transformed<Operator>> {
    let list = match node.downcast_ref::<GlobalLimitExec>() {
        Some(offset) if node.fetch().is_none() && offset.input().is::<ProjectionExec>() => {
            offset.input().clone()
        }
        _ => return Ok(Transformed::no(node)),
    };
    let offset = node.with_new_children(list.children().into_iter().cloned().collect())?;
    list.with_new_children(vec![skip_first(offset)?.data]).map(Transformed::yes)
}
