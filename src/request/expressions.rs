//! Prepares filter expressions for the feed without changing where they are NULL.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::error::{DataFusionError, Result as DataFusionResult};
use datafusion::execution::SessionState;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Volatility};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;

use super::coercion::before_coercion;
use super::limits::{make_shallow, parse_within_limits, shallow};
use super::timestamps::{all_in_microseconds, has_far_time, in_microseconds};
use crate::model::{Error, Result, one_of};

/// Whether `expr` depends on nothing but its row and parameters, so that the feed can evaluate it.
pub(crate) fn is_self_contained(expr: &Expr) -> bool {
    let reaches_out = |expr: &Expr| {
        Ok(subquery_of(expr).is_some() || matches!(expr, Expr::OuterReferenceColumn(..)))
    };
    !expr.is_volatile() && matches!(expr.exists(reaches_out), Ok(false))
}

pub(crate) fn has_parameter(expr: &Expr) -> bool {
    !matches!(expr.exists(|expr| Ok(matches!(expr, Expr::Placeholder(_)))), Ok(false))
}

/// The column that `expr` is, or is a field of, then the keys that lead to that field.
pub(crate) fn field_path(expr: &Expr) -> Option<(&Column, Vec<&ScalarValue>)> {
    match expr {
        Expr::Column(column) | Expr::OuterReferenceColumn(_, column) => Some((column, vec![])),
        Expr::ScalarFunction(call) if call.name() == "get_field" => {
            let (parent, keys) = call.args.split_first()?;
            let (column, mut path) = field_path(parent)?;
            path.extend(keys.iter().map(Expr::as_literal).collect::<Option<Vec<_>>>()?);
            Some((column, path))
        }
        _ => None,
    }
}

/// The columns, and fields of columns, that `expr` reads from its row, in its subqueries too.
pub(crate) fn fields_read(expr: &Expr) -> DataFusionResult<Vec<Expr>> {
    let as_column = |expr: Expr| match expr {
        Expr::OuterReferenceColumn(_, column) => Ok(Transformed::yes(Expr::Column(column))),
        other => Ok(Transformed::no(other)),
    };
    let mut fields = Vec::new();
    let mut note = |expr: &Expr, in_subquery: bool| {
        if field_path(expr).is_none() {
            return Ok(TreeNodeRecursion::Continue);
        }
        if expr.contains_outer() == in_subquery {
            fields.push(expr.clone().transform_up(as_column)?.data);
        }
        Ok(TreeNodeRecursion::Jump)
    };
    expr.apply(|expr| {
        if let Some(inner) = subquery_of(expr) {
            inner.subquery.apply_with_subqueries(|plan| {
                plan.apply_expressions(|expr| expr.apply(|expr| note(expr, true)))
            })?;
        }
        note(expr, false)
    })?;
    Ok(fields)
}

fn subquery_of(expr: &Expr) -> Option<&datafusion::logical_expr::Subquery> {
    match expr {
        Expr::ScalarSubquery(subquery) => Some(subquery),
        Expr::Exists(exists) => Some(&exists.subquery),
        Expr::InSubquery(within) => Some(&within.subquery),
        Expr::SetComparison(comparison) => Some(&comparison.subquery),
        _ => None,
    }
}

/// `expr` with each column replaced.
pub(crate) fn substitute(
    expr: Expr,
    replace: impl Fn(&Column) -> DataFusionResult<Expr>,
) -> DataFusionResult<Expr> {
    let replace = |expr: Expr| match &expr {
        Expr::Column(column) => replace(column).map(Transformed::yes),
        _ => Ok(Transformed::no(expr)),
    };
    Ok(expr.transform_up(replace)?.data)
}

/// `expr` with the columns of its row that `rename` renames, in its subqueries too.
pub(crate) fn rename_columns(
    expr: Expr,
    rename: &dyn Fn(&Column) -> Option<Column>,
) -> DataFusionResult<Expr> {
    let rename_outer = |expr: Expr| {
        expr.transform_up(|expr| match expr {
            Expr::OuterReferenceColumn(field, column) if let Some(column) = rename(&column) => {
                Ok(Transformed::yes(Expr::OuterReferenceColumn(field, column)))
            }
            other => Ok(Transformed::no(other)),
        })
    };
    let renamed = expr.transform_up(|mut expr| {
        let inner = match &mut expr {
            Expr::Column(column) if let Some(renamed) = rename(column) => {
                return Ok(Transformed::yes(Expr::Column(renamed)));
            }
            Expr::ScalarSubquery(subquery) => subquery,
            Expr::Exists(exists) => &mut exists.subquery,
            Expr::InSubquery(within) => &mut within.subquery,
            Expr::SetComparison(comparison) => &mut comparison.subquery,
            _ => return Ok(Transformed::no(expr)),
        };
        let plan = LogicalPlan::clone(&inner.subquery);
        let plan = plan.transform_up_with_subqueries(|plan| plan.map_expressions(rename_outer))?;
        inner.subquery = Arc::new(plan.data);
        for outer in &mut inner.outer_ref_columns {
            *outer = rename_outer(outer.clone())?.data;
        }
        Ok(Transformed::yes(expr))
    });
    Ok(renamed?.data)
}

pub(crate) fn unqualified(expr: Expr) -> DataFusionResult<Expr> {
    substitute(expr, |column| Ok(Expr::Column(Column::new_unqualified(&column.name))))
}

/// What to write, if `unknown` differs from one of `columns` only in letter case.
pub(crate) fn advice_to_quote<'a>(
    unknown: &str,
    mut columns: impl Iterator<Item = &'a str>,
) -> Option<String> {
    let meant =
        columns.find(|name| *name != unknown && name.to_lowercase() == unknown.to_lowercase())?;
    let quoted = meant.replace('"', "\"\"");
    Some(format!("a name without quotes is read in lower case, so quote it as \"{quoted}\""))
}

/// The conjuncts of the `filter` option, on a table with `schema`.
pub(crate) fn parse_filter(
    session: &dyn Session,
    text: &str,
    schema: &SchemaRef,
) -> Result<Vec<Expr>> {
    let wrong = |problem: &dyn std::fmt::Display| {
        const SHOWN: usize = 200;
        let start: String = text.chars().take(SHOWN).collect();
        let more = if start.len() < text.len() { "…" } else { "" };
        Error::invalid(format!("`filter` ({start}{more}) is wrong: {problem}"))
    };
    let failed = |error: DataFusionError| match error.find_root() {
        DataFusionError::SchemaError(cause, _)
            if let datafusion::common::SchemaError::FieldNotFound { field, .. } = &**cause =>
        {
            let names = || schema.fields().iter().map(|field| field.name().as_str());
            let valid = advice_to_quote(&field.name, names())
                .unwrap_or_else(|| one_of(&field.name, names()));
            wrong(&format_args!("it names an unknown column `{}`; {valid}", field.flat_name()))
        }
        _ if let Some(ours) = Error::find(&error) => wrong(ours),
        cause => wrong(&cause.strip_backtrace()),
    };
    let state = session
        .as_any()
        .downcast_ref::<SessionState>()
        .ok_or_else(|| wrong(&"this session cannot parse SQL"))?;
    let columns = DFSchema::try_from(schema.clone())?;
    let dialect = state.config_options().sql_parser.dialect;
    let syntax = parse_within_limits(text, dialect, |_| {
        let mut syntax = state.sql_to_expr_with_alias(text, &dialect)?;
        make_shallow(&mut syntax)?;
        Ok(syntax)
    });
    let expr = syntax
        .and_then(|syntax| state.create_logical_expr_from_sql_expr(syntax, &columns))
        .and_then(|expr| Ok(before_coercion(expr, &columns)?.data))
        .map_err(failed)?;
    if matches!(expr, Expr::Alias(_))
        || !matches!(expr.get_type(&columns).map_err(failed)?, DataType::Boolean | DataType::Null)
    {
        return Err(wrong(&"it must be one predicate, such as country = 'SE'"));
    }
    // A row that left the filter as time passed would never come out as a delete.
    let varies = |expr: &Expr| {
        Ok(
            matches!(expr, Expr::ScalarFunction(call) if call.func.signature().volatility != Volatility::Immutable),
        )
    };
    if !is_self_contained(&expr) || has_parameter(&expr) || expr.exists(varies)? {
        return Err(wrong(
            &"it must depend on the row alone, with no subquery, parameter, now() or random()",
        ));
    }
    let conjuncts = split_conjunction_owned(expr);
    for conjunct in &conjuncts {
        session
            .create_physical_expr(prepare(session, conjunct, schema).map_err(failed)?, &columns)
            .map_err(failed)?;
    }
    Ok(conjuncts)
}

/// Coerces and simplifies `expr` as far as running and pruning need.
///
/// DataFusion's simplifier takes a filter's NULL for false, as in `a IN (1) AND a IN (2)`. So it
/// sees only constants and comparisons with constants, whose NULLs it keeps.
pub(crate) fn prepare(
    session: &dyn Session,
    expr: &Expr,
    schema: &SchemaRef,
) -> DataFusionResult<Expr> {
    let columns = Arc::new(DFSchema::try_from(schema.clone())?);
    let context = SimplifyContext::builder()
        .with_schema(columns.clone())
        .with_config_options(session.config().options().clone())
        .with_query_execution_start_time(session.execution_props().query_execution_start_time)
        .build();
    let simplifier = ExprSimplifier::new(context.clone());
    let is_literal = |expr: &Expr| expr.as_literal().is_some_and(|value| !value.is_null());
    let is_column = |expr: &Expr| match expr {
        Expr::Cast(cast) => cast.expr.try_as_col().is_some(),
        other => other.try_as_col().is_some(),
    };
    let simplify = |expr: Expr| {
        let is_safe = match &expr {
            Expr::BinaryExpr(binary)
                if binary.op.supports_propagation() && binary.op.swap().is_some() =>
            {
                (is_column(&binary.left) && is_literal(&binary.right))
                    || (is_literal(&binary.left) && is_column(&binary.right))
            }
            Expr::Between(range) => {
                is_column(&range.expr) && is_literal(&range.low) && is_literal(&range.high)
            }
            Expr::InList(list) => is_column(&list.expr) && list.list.iter().all(is_literal),
            other => !other.any_column_refs(),
        };
        Ok(Transformed::yes(match expr {
            expr if is_safe => simplifier.simplify(expr.clone()).unwrap_or(expr),
            // Some functions, such as `coalesce`, exist only to be rewritten.
            Expr::ScalarFunction(ScalarFunction { func, args }) => {
                match func.simplify(args, &context)? {
                    ExprSimplifyResult::Simplified(expr) => expr,
                    ExprSimplifyResult::Original(args) => {
                        Expr::ScalarFunction(ScalarFunction { func, args })
                    }
                }
            }
            expr => expr,
        }))
    };
    let typed = before_coercion(unqualified(shallow(expr.clone())?.data)?, &columns)?.data;
    let mut coerced = in_microseconds(simplifier.coerce(typed, &columns)?, &columns)?.data;
    if has_far_time(&coerced)? {
        coerced = simplifier.coerce(all_in_microseconds(coerced, &columns)?.data, &columns)?;
    }
    Ok(coerced.transform_up(simplify)?.data)
}
