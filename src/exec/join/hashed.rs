//! Each join that holds one side in memory, as a hash join.

use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::physical_expr::expressions::lit;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, HashJoinExecBuilder, NestedLoopJoinExec, PartitionMode,
};

pub(super) type Plan = Arc<dyn ExecutionPlan>;

/// A hash join with the rows and the partitions of `node`. Without an equality, all rows have one key.
pub(super) fn as_hash_join(node: &Plan) -> Option<HashJoinExecBuilder> {
    let with_one_key = |left: &Plan, right: &Plan, kind| {
        HashJoinExecBuilder::new(left.clone(), right.clone(), vec![(lit(true), lit(true))], kind)
            .with_partition_mode(PartitionMode::CollectLeft)
    };
    if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
        let hashed = with_one_key(join.left(), join.right(), *join.join_type());
        let hashed = hashed.with_filter(join.filter().cloned());
        Some(hashed.with_projection_ref(join.projection().clone()))
    } else if let Some(join) = node.downcast_ref::<CrossJoinExec>() {
        Some(with_one_key(join.left(), join.right(), JoinType::Inner))
    } else {
        node.downcast_ref().map(HashJoinExec::builder)
    }
}
