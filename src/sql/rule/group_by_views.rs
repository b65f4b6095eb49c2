//! Lets an aggregate group a feed's text as views, which are cheaper to decode and to hash.
//!
//! Only the aggregate sees them: its groups are cast back, so no type above it changes.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{Column, cast};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, InputOrderMode, Partitioning};
use itertools::{Either, Itertools};

use crate::exec::ChangesExec;

type Plan = Arc<dyn ExecutionPlan>;

#[derive(Debug)]
pub(crate) struct GroupByViews;

impl PhysicalOptimizerRule for GroupByViews {
    fn name(&self) -> &str {
        "iceberg_changes_group_by_views"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let regrouped = plan.transform_up(|plan| {
            let regrouped = plan.downcast_ref().map(regroup).transpose()?.flatten();
            Ok(regrouped.map_or(Transformed::no(plan), Transformed::yes))
        });
        Ok(regrouped?.data)
    }
}

fn regroup(aggregate: &AggregateExec) -> Result<Option<Plan>> {
    let is_plain = *aggregate.mode() == AggregateMode::Partial
        && *aggregate.input_order_mode() == InputOrderMode::Linear
        && aggregate.group_expr().is_single()
        && aggregate.limit_options().is_none()
        && aggregate.aggr_expr().iter().all(|function| function.order_bys().is_empty());
    let Some(input) = is_plain.then(|| with_views(aggregate.input(), &bare_keys(aggregate))) else {
        return Ok(None);
    };
    let Some(input) = input? else { return Ok(None) };
    let regrouped = AggregateExec::try_new(
        AggregateMode::Partial,
        aggregate.group_expr().clone(),
        aggregate.aggr_expr().to_vec(),
        aggregate.filter_expr().to_vec(),
        input.clone(),
        input.schema(),
    )?;
    let (wanted, given) = (aggregate.schema(), regrouped.schema());
    let columns = wanted.fields().iter().enumerate().map(|(at, field)| {
        let column = Arc::new(Column::new(field.name(), at));
        Ok((cast(column, &given, field.data_type().clone())?, field.name().clone()))
    });
    let columns = columns.collect::<Result<Vec<_>>>()?;
    Ok(Some(Arc::new(ProjectionExec::try_new(columns, Arc::new(regrouped))?)))
}

/// The input columns that are keys as they stand, and that nothing else reads.
fn bare_keys(aggregate: &AggregateExec) -> Vec<usize> {
    let arguments = aggregate.aggr_expr().iter().flat_map(|function| function.expressions());
    let others = arguments.chain(aggregate.filter_expr().iter().flatten().cloned());
    bare_columns(aggregate.group_expr().input_exprs(), others.collect())
}

/// The columns that stand alone among `exprs`, and that neither the rest of those nor `others` read.
fn bare_columns(exprs: Vec<PhysicalExprRef>, others: Vec<PhysicalExprRef>) -> Vec<usize> {
    let index = |expr: &PhysicalExprRef| expr.downcast_ref().map(Column::index);
    let others = exprs.iter().filter(|expr| index(expr).is_none()).chain(&others);
    let read = others.flat_map(collect_columns).map(|column| column.index()).collect_vec();
    exprs.iter().filter_map(index).filter(|at| !read.contains(at)).collect()
}

/// `plan` with views in some of `columns`, if it hands those on from a feed as they are.
fn with_views(plan: &Plan, columns: &[usize]) -> Result<Option<Plan>> {
    if let Some(feed) = plan.downcast_ref::<ChangesExec>() {
        return Ok(feed.with_views(columns)?.map(|feed| Arc::new(feed) as _));
    }
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        let (passed, others): (Vec<_>, Vec<_>) =
            (0..).zip(projection.expr()).partition_map(|(at, column)| {
                match columns.contains(&at) {
                    true => Either::Left(column.expr.clone()),
                    false => Either::Right(column.expr.clone()),
                }
            });
        let Some(input) = with_views(projection.input(), &bare_columns(passed, others))? else {
            return Ok(None);
        };
        return Ok(Some(Arc::new(ProjectionExec::try_new(projection.expr().to_vec(), input)?)));
    }
    let deals_out = plan
        .downcast_ref::<RepartitionExec>()
        .is_some_and(|dealer| matches!(dealer.partitioning(), Partitioning::RoundRobinBatch(_)));
    match plan.children()[..] {
        [input] if deals_out || plan.is::<CooperativeExec>() => with_views(input, columns)?
            .map(|input| plan.clone().with_new_children(vec![input]))
            .transpose(),
        _ => Ok(None),
    }
}
