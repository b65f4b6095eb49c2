//! Renames a column of the outer query if a subquery that reads it has one of the same name.
//!
//! Two calls of `changes` without aliases both have `changes.id`, as two scans of one table do.
//! DataFusion then compares the subquery's column with itself, in `ANY` and `ALL` above all:
//! <https://github.com/apache/datafusion/issues/25258>.

use std::collections::BTreeMap;

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::expr::Exists;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Subquery};
use datafusion::optimizer::OptimizerConfig;

use super::subquery::{outer_references, subquery, with_value_named};

/// For `ANY` and `ALL`, before DataFusion moves the comparison into the subquery.
pub(super) fn name_values(
    plan: LogicalPlan,
    _: &dyn OptimizerConfig,
) -> Result<Transformed<LogicalPlan>> {
    let name = |expr: Expr| match expr {
        Expr::SetComparison(mut test) => {
            test.subquery = subquery(with_value_named(&test.subquery.subquery)?.build()?)?;
            Ok(Transformed::yes(Expr::SetComparison(test)))
        }
        other => Ok(Transformed::no(other)),
    };
    match plan {
        LogicalPlan::Filter(_) | LogicalPlan::Join(_) => {
            plan.map_expressions(|expr| expr.transform_up(name))
        }
        other => Ok(Transformed::no(other)),
    }
}

pub(super) fn rename(
    plan: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Filter(filter) = &plan else { return Ok(Transformed::no(plan)) };
    let mut names = BTreeMap::new();
    plan.apply_subqueries(|inner| {
        let LogicalPlan::Subquery(Subquery { subquery: inner, .. }) = inner else {
            return Ok(TreeNodeRecursion::Continue);
        };
        for reference in outer_references(inner)? {
            if let Expr::OuterReferenceColumn(_, column) = reference
                && filter.input.schema().has_column(&column)
                && inner.exists(|node| Ok(node.schema().has_column(&column)))?
            {
                let fresh = || config.alias_generator().next("__iceberg_changes_outer");
                names.entry(column).or_insert_with(fresh);
            }
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    if names.is_empty() {
        return Ok(Transformed::no(plan));
    }
    let predicate = filter.predicate.clone().transform_up(|expr| {
        Ok(Transformed::yes(match expr {
            Expr::Exists(Exists { subquery, negated }) => {
                Expr::Exists(Exists { subquery: renamed(&subquery, &names)?, negated })
            }
            Expr::ScalarSubquery(subquery) => Expr::ScalarSubquery(renamed(&subquery, &names)?),
            other => other,
        }))
    })?;
    let columns = || plan.schema().columns().into_iter().map(Expr::Column);
    let copies = names.iter().map(|(column, name)| Expr::Column(column.clone()).alias(name));
    LogicalPlanBuilder::from(filter.input.clone())
        .project(columns().chain(copies))?
        .filter(predicate.data)?
        .project(columns())?
        .build()
        .map(Transformed::yes)
}

fn renamed(inner: &Subquery, names: &BTreeMap<Column, String>) -> Result<Subquery> {
    let rename = |expr: Expr| match expr {
        Expr::OuterReferenceColumn(field, column) if let Some(name) = names.get(&column) => {
            Ok(Transformed::yes(Expr::OuterReferenceColumn(field, Column::from_name(name))))
        }
        other => Ok(Transformed::no(other)),
    };
    let plan = LogicalPlan::clone(&inner.subquery).transform_down(|node| match node {
        LogicalPlan::Subquery(_) => Ok(Transformed::new(node, false, TreeNodeRecursion::Jump)),
        node => node.map_expressions(|expr| expr.transform_up(rename)),
    })?;
    subquery(plan.data)
}
