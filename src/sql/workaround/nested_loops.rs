//! Fails a join without an equality whose left side does not fit the pool.
//!
//! DataFusion's would spill by running that side a second time, which may give other rows:
//! <https://github.com/apache/datafusion/issues/24676>. It then also misjudges the rows without a match:
//! <https://github.com/apache/datafusion/issues/22641> and <https://github.com/apache/datafusion/issues/24745>.

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::physical_plan::joins::NestedLoopJoinExec;

use super::fence::{Fence, FenceExec};
use super::mend::Operator;

pub(super) fn run_once(node: Operator) -> Result<Transformed<Operator>> {
    let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() else {
        return Ok(Transformed::no(node));
    };
    let inputs = vec![
        FenceExec::plan(Fence::RunsOnce, join.left().clone()),
        FenceExec::plan(Fence::RunsOnceIfSent, join.right().clone()),
    ];
    node.with_new_children(inputs).map(Transformed::yes)
}
