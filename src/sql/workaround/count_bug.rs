//! Answers `EXISTS` over a correlated aggregate without `GROUP BY`, which has a row even if nothing
//! matches. DataFusion takes it to have none: <https://github.com/apache/datafusion/issues/24960>.
//!
//! Its scalar subqueries get that right. So `EXISTS (SELECT 1 FROM t WHERE … HAVING count(*) < 2)`
//! becomes `(SELECT count(*) FROM t WHERE …) < 2`. An `IN` has become `EXISTS` by now.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::optimizer::OptimizerConfig;
use itertools::Itertools;

use super::subquery::{is_correlated, map_predicate, subquery};

pub(super) fn ask_for_values(
    plan: LogicalPlan,
    _: &dyn OptimizerConfig,
) -> Result<Transformed<LogicalPlan>> {
    let answer = |expr: Expr| match &expr {
        Expr::Exists(test) if let Some(row) = Row::of(&test.subquery.subquery)? => {
            let exists = row.exists;
            Ok(Transformed::yes(if test.negated { exists.is_not_true() } else { exists.is_true() }))
        }
        _ => Ok(Transformed::no(expr)),
    };
    map_predicate(plan, |predicate, _| predicate.transform_up(answer))
}

/// The one row of a subquery, as expressions of the query around it.
struct Row {
    exists: Expr,
    values: Vec<Expr>,
}

impl Row {
    /// `None` unless `plan` filters and projects such an aggregate.
    fn of(plan: &LogicalPlan) -> Result<Option<Self>> {
        let input = match plan {
            LogicalPlan::Aggregate(aggregate)
                if aggregate.group_expr.is_empty() && is_correlated(&aggregate.input)? =>
            {
                let value = |call: &Expr| {
                    let rows = LogicalPlanBuilder::from(aggregate.input.clone());
                    let row = rows.aggregate(Vec::<Expr>::new(), [call.clone()])?;
                    let columns = row.schema().columns().into_iter().map(Expr::Column);
                    subquery(row.project(columns)?.build()?).map(Expr::ScalarSubquery)
                };
                let values = aggregate.aggr_expr.iter().map(value).try_collect()?;
                return Ok(Some(Self { exists: lit(true), values }));
            }
            LogicalPlan::Projection(projection) => &projection.input,
            LogicalPlan::Filter(filter) => &filter.input,
            LogicalPlan::SubqueryAlias(alias) => &alias.input,
            _ => return Ok(None),
        };
        let mut has_correlated_subquery = false;
        plan.apply_subqueries(|inner| {
            has_correlated_subquery |= !inner.all_out_ref_exprs().is_empty();
            Ok(TreeNodeRecursion::Continue)
        })?;
        let Some(Self { exists, values }) = Self::of(input)?.filter(|_| !has_correlated_subquery)
        else {
            return Ok(None);
        };
        let lifted = |expr: &Expr| -> Result<Expr> {
            let lift = |expr: Expr| match expr {
                Expr::Column(column) => {
                    Ok(Transformed::yes(values[input.schema().index_of_column(&column)?].clone()))
                }
                Expr::OuterReferenceColumn(_, column) => Ok(Transformed::yes(Expr::Column(column))),
                other => Ok(Transformed::no(other)),
            };
            Ok(expr.clone().unalias().transform_up(lift)?.data)
        };
        Ok(Some(match plan {
            LogicalPlan::Projection(projection) => {
                Self { exists, values: projection.expr.iter().map(lifted).try_collect()? }
            }
            LogicalPlan::Filter(filter) => {
                Self { exists: exists.and(lifted(&filter.predicate)?), values }
            }
            _ => Self { exists, values },
        }))
    }
}
