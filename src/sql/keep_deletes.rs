//! The rule that a filter on a feed never drops a delete that it cannot judge.
//!
//! Pushdown alone cannot give that: the optimizer folds NULL into false, infers predicates
//! across joins, and holds back subqueries. So this runs before it. It moves each conjunct into
//! the feed's provider, or else widens it to `p OR (is a delete AND a column p reads is NULL)`.
//! Whatever the optimizer pushes into the provider later is plain SQL.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, JoinType};
use datafusion::config::ConfigOptions;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::utils::{conjunction, disjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    Expr, Filter, LogicalPlan, LogicalPlanBuilder, Projection, Subquery, TableScan, ident, lit,
};
use datafusion::optimizer::AnalyzerRule;
use itertools::Itertools;

use super::ChangesTableProvider;
use super::expressions::{is_self_contained, subquery_of, substitute, unqualified};
use crate::exec::Rule;
use crate::model::{ChangeType, Dialect, Label};

pub(super) const NAME: &str = "iceberg_changes_keep_deletes";
/// Starts the name of a column that tells a widened conjunct which rows are deletes.
const MARK: &str = "__iceberg_changes_is_delete";

#[derive(Debug)]
pub(super) struct KeepDeletes;

impl AnalyzerRule for KeepDeletes {
    fn name(&self) -> &str {
        NAME
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewrite = |plan: LogicalPlan| {
            let rewritten = match &plan {
                LogicalPlan::TableScan(scan) => feed_of(scan).map(|mut feed| {
                    feed.pushed = Rule::Plain;
                    LogicalPlan::TableScan(TableScan {
                        source: provider_as_source(Arc::new(feed)),
                        ..scan.clone()
                    })
                }),
                LogicalPlan::Filter(filter) => rewrite_filter(filter)?,
                _ => None,
            };
            Ok(rewritten.map_or(Transformed::no(plan), Transformed::yes))
        };
        Ok(plan.transform_up_with_subqueries(rewrite)?.data)
    }
}

/// The feed that `scan` reads, unless its filters were settled before its plan was sent here.
fn feed_of(scan: &TableScan) -> Option<ChangesTableProvider> {
    let provider = source_as_provider(&scan.source).ok()?;
    let feed = provider.downcast_ref::<ChangesTableProvider>()?;
    let came_with_filters = feed.is_distributed && !scan.filters.is_empty();
    (!feed.was_analyzed_elsewhere && !came_with_filters).then(|| feed.clone())
}

fn rewrite_filter(filter: &Filter) -> Result<Option<LogicalPlan>> {
    if !filter.input.exists(|plan| {
        Ok(matches!(plan, LogicalPlan::TableScan(scan) if feed_of(scan).is_some()))
    })? {
        return Ok(None);
    }
    let mut input = LogicalPlan::clone(&filter.input);
    let mut plain = Vec::new();
    for conjunct in split_conjunction_owned(filter.predicate.clone()) {
        // With a column of an outer query, it is a join condition.
        if conjunct.contains_outer() {
            plain.push(conjunct);
        } else if let Some(moved) = descend(&input, conjunct.clone(), Goal::Move)? {
            input = moved;
        } else if let Some(widened) = widen(&input, &conjunct)? {
            input = widened;
        } else {
            plain.push(conjunct);
        }
    }
    match conjunction(plain) {
        Some(predicate) => {
            Filter::try_new(predicate, Arc::new(input)).map(LogicalPlan::Filter).map(Some)
        }
        None => Ok(Some(input)),
    }
}

/// `input` filtered by `conjunct`, but for deletes in which a column that it reads is NULL.
fn widen(input: &LogicalPlan, conjunct: &Expr) -> Result<Option<LogicalPlan>> {
    let mut reads = conjunct.column_refs().into_iter().cloned().collect_vec();
    let mut has_subquery = false;
    conjunct.apply(|expr| {
        has_subquery |= subquery_of(expr).is_some();
        reads.extend(
            subquery_of(expr)
                .into_iter()
                .flat_map(|subquery| &subquery.outer_ref_columns)
                .filter_map(|outer| {
                    if let Expr::OuterReferenceColumn(_, column) = outer {
                        Some(column.clone())
                    } else {
                        None
                    }
                }),
        );
        Ok(TreeNodeRecursion::Continue)
    })?;
    let reads =
        reads.into_iter().filter(|column| input.schema().has_column(column)).sorted().dedup();
    let Some(reads_null) = disjunction(reads.map(|column| Expr::Column(column).is_null())) else {
        return Ok(None);
    };
    // Each widened conjunct adds nodes, so their count tells its mark from those below it.
    let mut nodes = 0;
    input.apply(|_| {
        nodes += 1;
        Ok(TreeNodeRecursion::Continue)
    })?;
    let mark = &format!("{MARK}_{nodes}");
    let Some(marked) = descend(input, reads_null.clone(), Goal::Mark(mark))? else {
        return Ok(None);
    };
    // A parameter is a constant once it is bound, so the conjunct itself can be asked.
    let is_unjudged = if has_subquery || conjunct.is_volatile() {
        reads_null
    } else {
        conjunct.clone().is_null()
    };
    let widened = true_as_in_sql(with_qualified_subqueries(conjunct.clone())?)?
        .or(ident(mark).and(is_unjudged));
    let filtered = LogicalPlanBuilder::from(marked).filter(widened)?.build()?;
    let columns = input.schema().columns().into_iter().map(Expr::Column).collect();
    Ok(Some(LogicalPlan::Projection(Projection::try_new(columns, Arc::new(filtered))?)))
}

/// Under an `OR`, DataFusion cannot plan `IN (subquery)` if the subquery's column has no table name.
fn with_qualified_subqueries(conjunct: Expr) -> Result<Expr> {
    let qualify = |expr: Expr| match expr {
        Expr::InSubquery(mut within) if within.subquery.outer_ref_columns.is_empty() => {
            let named =
                LogicalPlanBuilder::from(within.subquery.subquery).alias("__in")?.build()?;
            within.subquery.subquery = Arc::new(named);
            Ok(Transformed::yes(Expr::InSubquery(within)))
        }
        other => Ok(Transformed::no(other)),
    };
    Ok(conjunct.transform_up(qualify)?.data)
}

/// Under an `OR`, DataFusion takes `x NOT IN (subquery)` for true where SQL has NULL.
fn true_as_in_sql(conjunct: Expr) -> Result<Expr> {
    let (expr, subquery) = match &conjunct {
        Expr::InSubquery(InSubquery { expr, subquery, negated: true }) => (expr, subquery),
        Expr::Not(inner)
            if let Expr::InSubquery(InSubquery { expr, subquery, negated: false }) = &**inner =>
        {
            (expr, subquery)
        }
        _ => return Ok(conjunct),
    };
    let is_empty = |subquery| Expr::Exists(Exists { subquery, negated: true });
    let value = Expr::Column(Column::from(subquery.subquery.schema().qualified_field(0)));
    let nulls =
        LogicalPlanBuilder::from(subquery.subquery.clone()).filter(value.is_null())?.build()?;
    let has_no_null = is_empty(Subquery { subquery: Arc::new(nulls), ..subquery.clone() });
    let is_known = expr.clone().is_not_null().and(has_no_null).or(is_empty(subquery.clone()));
    Ok(conjunct.and(is_known))
}

fn mark_of(schema: &DFSchema, mark: &str) -> Result<Expr> {
    schema.qualified_field_with_unqualified_name(mark).map(|field| Expr::Column(field.into()))
}

#[derive(Clone, Copy, PartialEq)]
enum Goal<'a> {
    /// Hand the expression to the feed, as a conjunct.
    Move,
    /// Bring a mark of this name up from the feed whose columns the expression reads.
    Mark(&'a str),
}

/// Follows `expr`, on the output of `plan`, down to a feed whose rows pass through `plan` one
/// by one, and rebuilds `plan` for the goal. `None` if there is no such feed.
fn descend(plan: &LogicalPlan, expr: Expr, goal: Goal) -> Result<Option<LogicalPlan>> {
    if goal == Goal::Move && !is_self_contained(&expr) {
        return Ok(None);
    }
    let index = |column: &Column| plan.schema().index_of_column(column);
    let on_input = |input: &LogicalPlan| {
        substitute(expr.clone(), |column| {
            Ok(Expr::Column(input.schema().qualified_field(index(column)?).into()))
        })
    };
    let mut exprs = plan.expressions();
    let mut inputs = plan.inputs().into_iter().cloned().collect_vec();
    let (at, expr) = match plan {
        LogicalPlan::TableScan(scan) => {
            return feed_of(scan).map_or(Ok(None), |feed| reach(scan, feed, expr, goal));
        }
        LogicalPlan::Filter(_) | LogicalPlan::Repartition(_) => (0, expr),
        LogicalPlan::Sort(sort) if sort.fetch.is_none() => (0, expr),
        LogicalPlan::SubqueryAlias(alias) => (0, on_input(&alias.input)?),
        LogicalPlan::Projection(_) => {
            (0, substitute(expr, |column| Ok(exprs[index(column)?].clone().unalias()))?)
        }
        LogicalPlan::Join(join) => {
            let columns = expr.column_refs();
            let reads_only = |side: &LogicalPlan| {
                !columns.is_empty() && columns.iter().all(|c| side.schema().has_column(c))
            };
            use JoinType as J;
            match join.join_type {
                J::Inner | J::Left | J::LeftSemi | J::LeftAnti if reads_only(&join.left) => {
                    (0, expr)
                }
                J::Inner | J::Right | J::RightSemi | J::RightAnti if reads_only(&join.right) => {
                    (1, expr)
                }
                _ => return Ok(None),
            }
        }
        LogicalPlan::Union(_) => {
            let mut has_feed = false;
            for input in &mut inputs {
                let (expr, other) = (on_input(input)?, LogicalPlanBuilder::from(input.clone()));
                let reached = descend(input, expr.clone(), goal)?;
                has_feed |= reached.is_some();
                *input = match (reached, goal) {
                    (Some(reached), _) => reached,
                    (None, Goal::Move) => other.filter(expr)?.build()?,
                    (None, Goal::Mark(mark)) => {
                        with_mark(input.clone(), input.schema(), lit(false).alias(mark))?
                    }
                };
            }
            return has_feed.then(|| plan.with_new_exprs(exprs, inputs)).transpose();
        }
        _ => return Ok(None),
    };
    let Some(mut reached) = descend(&inputs[at], expr, goal)? else { return Ok(None) };
    match (plan, &reached) {
        (LogicalPlan::Projection(_), _) if let Goal::Mark(mark) = goal => {
            exprs.push(mark_of(reached.schema(), mark)?);
            return Projection::try_new(exprs, Arc::new(reached))
                .map(LogicalPlan::Projection)
                .map(Some);
        }
        (LogicalPlan::SubqueryAlias(_), LogicalPlan::SubqueryAlias(inner)) => {
            reached = LogicalPlan::clone(&inner.input)
        }
        _ => {}
    }
    inputs[at] = reached;
    let rebuilt = plan.with_new_exprs(exprs, inputs)?;
    Ok(Some(match (plan, goal) {
        // A union matches columns by position, so the mark must come last.
        (LogicalPlan::Join(_), Goal::Mark(mark)) => {
            with_mark(rebuilt.clone(), plan.schema(), mark_of(rebuilt.schema(), mark)?)?
        }
        _ => rebuilt,
    }))
}

/// The `columns` of `plan`, and then `mark`.
fn with_mark(plan: LogicalPlan, columns: &DFSchema, mark: Expr) -> Result<LogicalPlan> {
    let exprs = columns.columns().into_iter().map(Expr::Column).chain([mark]).collect();
    Projection::try_new(exprs, Arc::new(plan)).map(LogicalPlan::Projection)
}

fn reach(
    scan: &TableScan,
    mut feed: ChangesTableProvider,
    expr: Expr,
    goal: Goal,
) -> Result<Option<LogicalPlan>> {
    if scan.fetch.is_some() {
        return Ok(None);
    }
    let Goal::Mark(mark) = goal else {
        feed.moved.push(unqualified(expr)?);
        return LogicalPlanBuilder::from(feed.named_scan(Some(scan))?)
            .alias(scan.table_name.clone())?
            .build()
            .map(Some);
    };
    let labels = feed.output().labels();
    let Some((change_type, _)) = labels.iter().find(|(_, label)| *label == Label::ChangeType)
    else {
        return Ok(None);
    };
    let removals = [ChangeType::Delete, ChangeType::UpdateBefore]
        .into_iter()
        .cartesian_product([Dialect::Iceberg, Dialect::Spark]);
    let is_removal = ident(*change_type)
        .in_list(removals.map(|(change, dialect)| lit(change.name(dialect))).collect(), false);
    let whole = TableScan::try_new(
        scan.table_name.clone(),
        scan.source.clone(),
        None,
        scan.filters.clone(),
        None,
    )?;
    with_mark(LogicalPlan::TableScan(whole), &scan.projected_schema, is_removal.alias(mark))
        .map(Some)
}
