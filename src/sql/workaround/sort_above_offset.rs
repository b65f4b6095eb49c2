//! Keeps a sort above an `OFFSET`.
//!
//! DataFusion moves it below, as a top-k that forgets the rows which the offset will skip:
//! <https://github.com/apache/datafusion/pull/24958>.

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::physical_plan::limit::GlobalLimitExec;

use super::fence::FenceExec;
use super::mend::Operator;

pub(super) fn fence(node: Operator) -> Result<Transformed<Operator>> {
    if node.downcast_ref::<GlobalLimitExec>().is_some_and(|limit| limit.skip() > 0) {
        return Ok(Transformed::yes(FenceExec::closed(node)));
    }
    Ok(Transformed::no(node))
}
