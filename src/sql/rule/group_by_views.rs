//! Lets an aggregate group a feed's text as views, which are cheaper to decode and to hash.
//!
//! Only the aggregate sees them: its groups are cast back, so no type above it changes.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, cast};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, InputOrderMode, Partitioning};
use itertools::Itertools;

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
    let index = |key: &Arc<dyn PhysicalExpr>| key.downcast_ref().map(Column::index);
    let keys = aggregate.group_expr().input_exprs();
    let others = keys.iter().filter(|key| index(key).is_none()).cloned();
    let others = others
        .chain(aggregate.aggr_expr().iter().flat_map(|function| function.expressions()))
        .chain(aggregate.filter_expr().iter().flatten().cloned());
    let read = others.flat_map(|expr| collect_columns(&expr)).map(|at| at.index()).collect_vec();
    keys.iter().filter_map(index).filter(|at| !read.contains(at)).collect()
}

/// `plan` with views in some of `columns`, if it hands on a feed's batches as they are.
fn with_views(plan: &Plan, columns: &[usize]) -> Result<Option<Plan>> {
    if let Some(feed) = plan.downcast_ref::<ChangesExec>() {
        return Ok(feed.with_views(columns)?.map(|feed| Arc::new(feed) as _));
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
