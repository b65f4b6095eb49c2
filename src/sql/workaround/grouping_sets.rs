//! Hides from `GROUPING SETS`, `ROLLUP` and `CUBE` how their input is sorted.
//!
//! DataFusion takes their output to be sorted likewise, though each set goes through a batch in
//! turn and has NULLs for the other sets' columns: <https://github.com/apache/datafusion/issues/24421>.

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::physical_plan::aggregates::AggregateExec;

use super::fence::{Fence, FenceExec};
use super::mend::Operator;

pub(super) fn hide_order(node: Operator) -> Result<Transformed<Operator>> {
    let input = match node.downcast_ref::<AggregateExec>() {
        Some(aggregate) if aggregate.group_expr().has_grouping_set() => {
            FenceExec::plan(Fence::HidesOrder, aggregate.input().clone())
        }
        _ => return Ok(Transformed::no(node)),
    };
    node.with_new_children(vec![input]).map(Transformed::yes)
}
