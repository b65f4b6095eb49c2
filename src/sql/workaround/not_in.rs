//! Spells out where `x IN (subquery)` is NULL, so that DataFusion needs only plain joins.
//!
//! Its own join for `NOT IN` misses the subquery's NULLs if another condition reads `x`,
//! <https://github.com/apache/datafusion/issues/23900>, or if `x` is a constant,
//! <https://github.com/apache/datafusion/issues/8241>. So it does in a sort-merge join, in a
//! correlated subquery, and under `OR` or `IS NULL`.
//!
//! An uncorrelated subquery is asked twice more, for one NULL and for one row.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ExprSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Operator, ident, lit};
use datafusion::optimizer::OptimizerConfig;

use super::subquery::{VALUE, is_correlated, map_predicate, subquery, with_value_named};
use crate::request::substitute;

pub(super) fn spell_out(
    plan: LogicalPlan,
    _: &dyn OptimizerConfig,
) -> Result<Transformed<LogicalPlan>> {
    map_predicate(plan, |predicate, input| conjuncts(predicate, input.schema()))
}

fn conjuncts(expr: Expr, columns: &DFSchema) -> Result<Transformed<Expr>> {
    match &expr {
        Expr::BinaryExpr(binary) if binary.op == Operator::And => {
            expr.map_children(|conjunct| conjuncts(conjunct, columns))
        }
        // This is a semi join as it stands.
        Expr::InSubquery(test) if !test.negated && !is_correlated(&test.subquery.subquery)? => {
            Ok(Transformed::no(expr))
        }
        _ => where_true(expr, columns),
    }
}

/// For a place where NULL and false have the same effect.
fn where_true(expr: Expr, columns: &DFSchema) -> Result<Transformed<Expr>> {
    match &expr {
        Expr::BinaryExpr(binary) if matches!(binary.op, Operator::And | Operator::Or) => {
            expr.map_children(|term| where_true(term, columns))
        }
        Expr::IsTrue(_) => expr.map_children(|term| where_true(term, columns)),
        Expr::Not(inner) if let Expr::InSubquery(test) = &**inner => {
            let opposite = InSubquery { negated: !test.negated, ..test.clone() };
            where_true(Expr::InSubquery(opposite), columns)
        }
        Expr::InSubquery(test) => {
            let Answers { found, may_be_null } = Answers::of(test, columns)?;
            Ok(Transformed::yes(if test.negated { (!found).and(!may_be_null) } else { found }))
        }
        _ => expr.transform_up(|expr| {
            let Expr::InSubquery(test) = &expr else { return Ok(Transformed::no(expr)) };
            let Answers { found, may_be_null } = Answers::of(test, columns)?;
            let exact = found.or(may_be_null.and(lit(ScalarValue::Boolean(None))));
            Ok(Transformed::yes(if test.negated { !exact } else { exact }))
        }),
    }
}

/// Two conditions that are never NULL.
struct Answers {
    /// The subquery has `x`.
    found: Expr,
    /// Comparing `x` with one of its values gives NULL.
    may_be_null: Expr,
}

impl Answers {
    fn of(test: &InSubquery, columns: &DFSchema) -> Result<Self> {
        let (x, rows) = (Expr::clone(&test.expr), &test.subquery.subquery);
        let values = with_value_named(rows)?;
        let outer_x = substitute(x.clone(), |column| {
            let field = columns.field_from_column(column)?;
            Ok(Expr::OuterReferenceColumn(field.clone(), column.clone()))
        })?;
        let any_where = |condition: Expr| has_rows(values.clone().filter(condition)?);
        let may_be_null = if is_correlated(rows)? {
            any_where(ident(VALUE).is_null().or(outer_x.clone().is_null()))?
        } else {
            any_where(ident(VALUE).is_null())?.or(x.is_null().and(has_rows(values.clone())?))
        };
        Ok(Self { found: any_where(outer_x.eq(ident(VALUE)))?, may_be_null })
    }
}

fn has_rows(rows: LogicalPlanBuilder) -> Result<Expr> {
    if is_correlated(rows.plan())? {
        return Ok(Expr::Exists(Exists { subquery: subquery(rows.build()?)?, negated: false }));
    }
    // An uncorrelated `EXISTS` would pair each row with all of the subquery's.
    let counted = rows.limit(0, Some(1))?.aggregate(Vec::<Expr>::new(), [count(lit(1))])?;
    let columns = counted.schema().columns();
    let counted = counted.project(columns.into_iter().map(Expr::Column))?;
    Ok(Expr::ScalarSubquery(subquery(counted.build()?)?).gt(lit(0_i64)))
}
