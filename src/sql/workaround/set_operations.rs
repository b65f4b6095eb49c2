//! Makes `EXCEPT ALL` and `INTERSECT ALL` count equal rows.
//!
//! DataFusion plans them as an anti and a semi join, so one copy on the right answers for all on the
//! left: <https://github.com/apache/datafusion/issues/12956>,
//! <https://github.com/apache/datafusion/issues/12955>. Here the n-th copy of a row on the left has
//! a match only if the right has n or more. That sorts the left side and groups the right.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{JoinConstraint, JoinType, NullEquality};
use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::{
    Expr, ExprFunctionExt, Join, LogicalPlan, LogicalPlanBuilder, cast, ident, lit,
};
use datafusion::optimizer::OptimizerConfig;
use itertools::Itertools;

use super::map_keys::as_key;

/// Starts the names of the columns that this crate's rules add.
const OURS: &str = "__iceberg_changes";
const COPY: &str = "__iceberg_changes_copy";
const COPIES: &str = "__iceberg_changes_copies";

pub(super) fn count_copies(
    plan: LogicalPlan,
    _: &dyn OptimizerConfig,
) -> Result<Transformed<LogicalPlan>> {
    let join = match plan {
        LogicalPlan::Join(join) if is_multiset_operation(&join) => join,
        other => return Ok(Transformed::no(other)),
    };
    let (mut on, mut groups) = (Vec::new(), Vec::new());
    for (at, (left, right)) in join.on.into_iter().enumerate() {
        let name = format!("{OURS}_key_{at}");
        on.push((as_key(left, join.left.schema()), ident(&name)));
        groups.push(as_key(right, join.right.schema()).alias(name));
    }
    let copy =
        row_number().partition_by(on.iter().map(|(key, _)| key.clone()).collect()).build()?;
    let left = LogicalPlanBuilder::from(join.left).window([copy.alias(COPY)])?;
    let right =
        LogicalPlanBuilder::from(join.right).aggregate(groups, [count(lit(1)).alias(COPIES)])?;
    let counting = Join::try_new(
        Arc::new(left.build()?),
        Arc::new(right.build()?),
        on,
        Some(cast(ident(COPY), DataType::Int64).lt_eq(ident(COPIES))),
        join.join_type,
        JoinConstraint::On,
        NullEquality::NullEqualsNull,
        false,
    )?;
    let columns = join.schema.columns().into_iter().map(Expr::Column);
    LogicalPlanBuilder::from(LogicalPlan::Join(counting))
        .project(columns)?
        .build()
        .map(Transformed::yes)
}

/// The optimizer gives a join on `IS NOT DISTINCT FROM` the shape of a set operation. `USING`, which
/// means nothing by now, tells it apart on the next pass, and when a plan is optimized again.
pub(super) fn note_as_join(
    plan: LogicalPlan,
    _: &dyn OptimizerConfig,
) -> Result<Transformed<LogicalPlan>> {
    Ok(match plan {
        LogicalPlan::Join(join) if may_be_set_operation(&join) => {
            let noted = Join { join_constraint: JoinConstraint::Using, ..join };
            Transformed::yes(LogicalPlan::Join(noted))
        }
        other => Transformed::no(other),
    })
}

fn may_be_set_operation(join: &Join) -> bool {
    matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti)
        && join.null_equality == NullEquality::NullEqualsNull
        && join.join_constraint == JoinConstraint::On
}

fn is_multiset_operation(join: &Join) -> bool {
    let are_all_columns = |side: &LogicalPlan, keys: Vec<&Expr>| {
        let columns = side.schema().columns();
        let (keyed, added) = columns.split_at(keys.len().min(columns.len()));
        let read = keys.iter().map(|key| key.column_refs().into_iter().exactly_one().ok());
        read.eq(keyed.iter().map(Some)) && added.iter().all(|added| added.name.starts_with(OURS))
    };
    may_be_set_operation(join)
        && join.filter.is_none()
        && !matches!(*join.left, LogicalPlan::Distinct(_))
        && are_all_columns(&join.left, join.on.iter().map(|(key, _)| key).collect())
        && are_all_columns(&join.right, join.on.iter().map(|(_, key)| key).collect())
}
