//! Follows an expression down a plan, to the feeds whose rows it reads one by one.

use std::sync::Arc;

use arrow::datatypes::{Field, Fields, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, JoinType};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::logical_expr::builder::unnest_with_options;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, Projection, RecursiveQuery, TableScan, Union, lit,
};
use itertools::Itertools;

use super::feed_rows::{Cargo, FeedRows};
use crate::request::{has_parameter, is_self_contained, substitute, unqualified};

#[derive(Clone, Copy)]
pub(super) enum Goal<'a> {
    /// Filter the feed by the expression, as a conjunct.
    Move,
    Carry(Carry<'a>),
}

/// Bring the column `name` up from the feed.
#[derive(Clone, Copy)]
pub(super) struct Carry<'a> {
    pub name: &'a str,
    pub cargo: Cargo,
    /// In a recursive term, the places of the columns for which the work table has it already.
    pub inherited_for: Option<&'a [usize]>,
}

/// `plan` rebuilt for the goal of `expr`, which is on its output. `None` if that reaches no feed.
pub(super) fn descend(plan: &LogicalPlan, expr: Expr, goal: Goal) -> Result<Option<LogicalPlan>> {
    if matches!(goal, Goal::Move) && (!is_self_contained(&expr) || has_parameter(&expr)) {
        return Ok(None);
    }
    let mut exprs = plan.expressions();
    let mut inputs = plan.inputs().into_iter().cloned().collect_vec();
    let (at, expr) = match plan {
        LogicalPlan::TableScan(scan) => return reach_scan(scan, expr, goal),
        LogicalPlan::Extension(_) => {
            let Some(feed) = FeedRows::of_extension(plan) else { return Ok(None) };
            return above(&feed, plan.clone(), plan.schema(), expr, goal);
        }
        LogicalPlan::Filter(_) | LogicalPlan::Repartition(_) => (0, expr),
        LogicalPlan::Sort(sort) if sort.fetch.is_none() => (0, expr),
        LogicalPlan::SubqueryAlias(alias) => (0, by_position(expr, plan.schema(), &alias.input)?),
        LogicalPlan::Projection(_) => {
            let value = |column: &Column| Ok(exprs[plan.schema().index_of_column(column)?].clone());
            (0, substitute(expr, |column| value(column).map(Expr::unalias))?)
        }
        LogicalPlan::Unnest(unnest) => {
            let passes_through = |column: &&Column| {
                unnest.input.schema().has_column(column) && !unnest.exec_columns.contains(column)
            };
            let reached = match expr.column_refs().iter().all(passes_through) {
                true => descend(&unnest.input, expr, goal)?,
                false => None,
            };
            let (columns, options) = (unnest.exec_columns.clone(), unnest.options.clone());
            return reached.map(|input| unnest_with_options(input, columns, options)).transpose();
        }
        LogicalPlan::Join(join) => {
            let columns = expr.column_refs();
            let reads_only = |side: &LogicalPlan| {
                !columns.is_empty() && columns.iter().all(|c| side.schema().has_column(c))
            };
            use JoinType as J;
            match join.join_type {
                J::Inner | J::Left | J::LeftSemi | J::LeftAnti | J::LeftMark
                    if reads_only(&join.left) =>
                {
                    (0, expr)
                }
                J::Inner | J::Right | J::RightSemi | J::RightAnti | J::RightMark
                    if reads_only(&join.right) =>
                {
                    (1, expr)
                }
                _ => return Ok(None),
            }
        }
        LogicalPlan::Union(union) => return through_union(union, &expr, goal),
        // A row that a filter would keep out of the recursion may lead to rows that pass it.
        LogicalPlan::RecursiveQuery(query) if let Goal::Carry(carry) = goal => {
            return through_recursion(query, &expr, carry);
        }
        _ => return Ok(None),
    };
    let Some(mut reached) = descend(&inputs[at], expr, goal)? else { return Ok(None) };
    match (plan, &reached) {
        (LogicalPlan::Projection(_), _) if let Goal::Carry(Carry { name, .. }) = goal => {
            exprs.push(column_named(reached.schema(), name)?.into());
            return Ok(Some(LogicalPlan::Projection(Projection::try_new(
                exprs,
                Arc::new(reached),
            )?)));
        }
        (LogicalPlan::SubqueryAlias(_), LogicalPlan::SubqueryAlias(inner)) => {
            reached = LogicalPlan::clone(&inner.input)
        }
        _ => {}
    }
    inputs[at] = reached;
    let rebuilt = plan.with_new_exprs(exprs, inputs)?;
    Ok(Some(match (plan, goal) {
        // A union matches columns by position, so the new one must come last.
        (LogicalPlan::Join(_), Goal::Carry(Carry { name, .. })) => {
            let carried = column_named(rebuilt.schema(), name)?;
            projected(rebuilt, plan.schema(), Some(carried.into()))?
        }
        _ => rebuilt,
    }))
}

pub(super) fn column_named(schema: &DFSchema, name: &str) -> Result<Column> {
    schema.qualified_field_with_unqualified_name(name).map(Column::from)
}

/// `expr`, which is on `columns`, on the same places of `input`.
fn by_position(expr: Expr, columns: &DFSchema, input: &LogicalPlan) -> Result<Expr> {
    substitute(expr, |column| {
        Ok(input.schema().qualified_field(columns.index_of_column(column)?).into())
    })
}

/// The `columns` of `plan`, and then `last`.
fn projected(plan: LogicalPlan, columns: &DFSchema, last: Option<Expr>) -> Result<LogicalPlan> {
    let exprs = columns.columns().into_iter().map(Expr::Column).chain(last).collect();
    Projection::try_new(exprs, Arc::new(plan)).map(LogicalPlan::Projection)
}

/// `input`, whose rows are no feed's, with what the goal asks of those that stand beside a feed's.
fn beside_a_feed(input: &LogicalPlan, expr: Expr, goal: Goal) -> Result<LogicalPlan> {
    let Goal::Carry(Carry { name, cargo, .. }) = goal else {
        return LogicalPlanBuilder::from(input.clone()).filter(expr)?.build();
    };
    let value = if cargo == Cargo::StandIn { expr } else { lit(false) };
    projected(input.clone(), input.schema(), Some(value.alias(name)))
}

fn through_union(union: &Union, expr: &Expr, goal: Goal) -> Result<Option<LogicalPlan>> {
    let (mut inputs, mut has_feed) = (Vec::new(), false);
    for input in &union.inputs {
        let expr = by_position(expr.clone(), &union.schema, input)?;
        let reached = descend(input, expr.clone(), goal)?;
        has_feed |= reached.is_some();
        inputs.push(Arc::new(reached.map_or_else(|| beside_a_feed(input, expr, goal), Ok)?));
    }
    // DataFusion would give a union that grows the table names of its first input.
    let first = inputs.first().map(|input| input.schema().fields().to_vec()).unwrap_or_default();
    let added = first.iter().skip(union.schema.fields().len());
    let added: Fields = added.map(|field| Field::clone(field).with_nullable(true)).collect();
    let schema = Arc::new(union.schema.join(&DFSchema::try_from(Schema::new(added))?)?);
    Ok(has_feed.then(|| LogicalPlan::Union(Union { inputs, schema })))
}

/// A row of the recursive term inherits the column of the row that it was made from, if it has the
/// values that `expr` reads from there.
fn through_recursion(
    query: &RecursiveQuery,
    expr: &Expr,
    carry: Carry,
) -> Result<Option<LogicalPlan>> {
    let through = |term: &LogicalPlan, carry| {
        let (expr, goal) = (by_position(expr.clone(), &query.schema, term)?, Goal::Carry(carry));
        match descend(term, expr.clone(), goal)? {
            Some(reached) => Ok((reached, true)),
            None => beside_a_feed(term, expr, goal).map(|other| (other, false)),
        }
    };
    let (first, starts_with_feed) = through(&query.static_term, carry)?;
    if !starts_with_feed && !through(&query.recursive_term, carry)?.1 {
        return Ok(None);
    }
    let added = Field::clone(first.schema().field_with_unqualified_name(carry.name)?);
    let with_column = |plan: LogicalPlan| match &plan {
        LogicalPlan::TableScan(scan) if work_table_name(scan).as_ref() == Some(&query.name) => {
            let fields = scan.source.schema().fields().to_vec().into_iter();
            let fields: Fields =
                fields.chain([Arc::new(added.clone().with_nullable(true))]).collect();
            let wider = Arc::new(CteWorkTable::new(&query.name, Arc::new(Schema::new(fields))));
            let wider =
                LogicalPlanBuilder::scan(scan.table_name.clone(), provider_as_source(wider), None);
            projected(wider?.build()?, plan.schema(), None).map(Transformed::yes)
        }
        _ => Ok(Transformed::no(plan)),
    };
    let next = LogicalPlan::clone(&query.recursive_term).transform_up(with_column)?.data;
    let places = places_of(expr, &query.schema)?;
    let (next, _) = through(&next, Carry { inherited_for: Some(&places), ..carry })?;
    let query = LogicalPlanBuilder::from(first).to_recursive_query(
        query.name.clone(),
        next,
        query.is_distinct,
    );
    query?.build().map(Some)
}

fn work_table_name(scan: &TableScan) -> Option<String> {
    let provider = source_as_provider(&scan.source).ok()?;
    provider.downcast_ref::<CteWorkTable>().map(|table| table.name().to_owned())
}

fn places_of(expr: &Expr, columns: &DFSchema) -> Result<Vec<usize>> {
    let places = expr.column_refs().into_iter().map(|column| columns.index_of_column(column));
    places.process_results(|places| places.sorted().collect())
}

fn reach_scan(scan: &TableScan, expr: Expr, goal: Goal) -> Result<Option<LogicalPlan>> {
    if let Goal::Carry(Carry { name, inherited_for: Some(places), .. }) = goal
        && scan.projected_schema.has_column_with_unqualified_name(name)
    {
        let inherits = places_of(&expr, &scan.projected_schema)? == places;
        return Ok(inherits.then(|| LogicalPlan::TableScan(scan.clone())));
    }
    let Some(feed) = FeedRows::of_scan(scan).filter(|_| scan.fetch.is_none()) else {
        return Ok(None);
    };
    if let (Goal::Move, Some(mut provider)) = (goal, feed.provider.clone()) {
        provider.moved.push(unqualified(expr)?);
        let named = LogicalPlanBuilder::from(provider.named_scan(Some(scan))?);
        return named.alias(scan.table_name.clone())?.build().map(Some);
    }
    let (name, source, filters) =
        (scan.table_name.clone(), scan.source.clone(), scan.filters.clone());
    let whole = LogicalPlan::TableScan(TableScan::try_new(name, source, None, filters, None)?);
    above(&feed, whole, &scan.projected_schema, expr, goal)
}

/// The `columns` of `rows`, which are those of `feed`, with the goal worked out from their labels.
fn above(
    feed: &FeedRows,
    rows: LogicalPlan,
    columns: &DFSchema,
    expr: Expr,
    goal: Goal,
) -> Result<Option<LogicalPlan>> {
    match goal {
        Goal::Carry(Carry { name, cargo, .. }) => {
            let value = feed.cargo(rows.schema(), expr, cargo)?;
            value.map(|value| projected(rows, columns, Some(value.alias(name)))).transpose()
        }
        Goal::Move => {
            let Some(predicate) = feed.widened(rows.schema(), expr)? else { return Ok(None) };
            let rows = LogicalPlanBuilder::from(rows).filter(predicate)?.build()?;
            if **rows.schema() == *columns {
                Ok(Some(rows))
            } else {
                projected(rows, columns, None).map(Some)
            }
        }
    }
}
