//! Keeps a select list above the joins that DataFusion would push it into wrongly.
//!
//! It takes each join's columns for the left side's and then the right's, which those of a
//! subquery's join are not: <https://github.com/apache/datafusion/pull/22902>. In a sort-merge join it
//! forgets the columns of the filter: <https://github.com/apache/datafusion/pull/24415>.

use datafusion::common::JoinType;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec};

use super::fence::FenceExec;
use super::mend::Operator;

pub(super) fn fence(node: Operator) -> Result<Transformed<Operator>> {
    use JoinType::{LeftMark, RightAnti, RightMark, RightSemi};
    let merge = node.downcast_ref::<SortMergeJoinExec>();
    let kind = merge
        .map(SortMergeJoinExec::join_type)
        .or(node.downcast_ref::<HashJoinExec>().map(|join| *join.join_type()))
        .or(node.downcast_ref::<NestedLoopJoinExec>().map(|join| *join.join_type()));
    if matches!(kind, Some(LeftMark | RightMark | RightSemi | RightAnti))
        || merge.is_some_and(|join| join.filter().is_some())
    {
        return Ok(Transformed::yes(FenceExec::closed(node)));
    }
    Ok(Transformed::no(node))
}
