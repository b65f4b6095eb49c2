//! The rule that a filter on a feed never drops a delete that it cannot judge.
//!
//! Pushdown alone cannot give that: the optimizer folds NULL into false, infers predicates
//! across joins, and holds back subqueries. So this runs before it. It moves each conjunct into
//! the feed's provider, or else widens it to `p OR (is a delete AND a column p reads is NULL)`.
//! Whatever the optimizer pushes into the provider later is plain SQL.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, JoinType};
use datafusion::config::ConfigOptions;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::logical_expr::builder::unnest_with_options;
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::utils::{conjunction, disjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    Expr, Filter, LogicalPlan, LogicalPlanBuilder, Projection, Subquery, TableScan, ident, lit,
};
use datafusion::optimizer::{AnalyzerRule, OptimizerConfig, OptimizerRule};
use itertools::Itertools;

use crate::model::{ChangeType, Dialect, Label, Output};
use crate::request::{
    Rule, fields_read, has_parameter, is_self_contained, rename_columns, substitute, unqualified,
    with_stand_in,
};
use crate::sql::provider::ChangesTableProvider;

pub(crate) const NAME: &str = "iceberg_changes_keep_deletes";
/// Starts the name of a column that is brought up from a feed for a widened conjunct.
const MARK: &str = "__iceberg_changes_unjudged";

#[derive(Debug)]
pub(crate) struct KeepDeletes;

impl AnalyzerRule for KeepDeletes {
    fn name(&self) -> &str {
        NAME
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        Ok(Self::apply(plan)?.data)
    }
}

/// `PREPARE` optimizes a plan without analyzing it, so this is the optimizer's first rule too.
impl OptimizerRule for KeepDeletes {
    fn name(&self) -> &str {
        NAME
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let search = plan.apply_with_subqueries(|plan| {
            Ok(match plan {
                LogicalPlan::TableScan(scan)
                    if feed_of(scan).is_some_and(|feed| feed.pushed != Rule::Plain) =>
                {
                    TreeNodeRecursion::Stop
                }
                _ => TreeNodeRecursion::Continue,
            })
        });
        if search? == TreeNodeRecursion::Stop {
            Self::apply(plan)
        } else {
            Ok(Transformed::no(plan))
        }
    }
}

impl KeepDeletes {
    fn apply(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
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
        plan.transform_up_with_subqueries(rewrite)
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

/// `input` filtered by `conjunct`, but for the deletes that it cannot judge.
fn widen(input: &LogicalPlan, conjunct: &Expr) -> Result<Option<LogicalPlan>> {
    let mut carrier = input.clone();
    // A parameter is a constant once it is bound, so such a conjunct itself can be asked.
    let is_kept = if is_self_contained(conjunct) {
        carry(&mut carrier, conjunct.clone(), Cargo::Unjudged)?.map(ident)
    } else {
        kept_for_a_null(&mut carrier, conjunct)?
    };
    let Some(is_kept) = is_kept else { return Ok(None) };
    let widened = fit_for_or(conjunct.clone())?.or(is_kept);
    let filtered = LogicalPlanBuilder::from(carrier).filter(widened)?.build()?;
    let columns = input.schema().columns().into_iter().map(Expr::Column).collect();
    Ok(Some(LogicalPlan::Projection(Projection::try_new(columns, Arc::new(filtered))?)))
}

/// Whether a row of `input` is a delete from which `conjunct` reads a NULL, unless the deleted row,
/// standing in for `after`, has no such NULL and fails it.
fn kept_for_a_null(input: &mut LogicalPlan, conjunct: &Expr) -> Result<Option<Expr>> {
    let mut reads = fields_read(conjunct)?;
    reads.retain(|field| field.column_refs().iter().all(|c| input.schema().has_column(c)));
    let Some(any_null) = disjunction(reads.iter().cloned().map(Expr::is_null)) else {
        return Ok(None);
    };
    let Some(reads_null) = carry(input, any_null.clone(), Cargo::ReadsNull)? else {
        return Ok(None);
    };
    let mut names = Vec::new();
    for column in reads.iter().flat_map(Expr::column_refs).sorted().dedup() {
        let name = carry(input, Expr::Column(column.clone()), Cargo::StandIn)?;
        names.extend(name.map(|name| (column, name)));
    }
    if names.is_empty() {
        return Ok(Some(ident(reads_null)));
    }
    let Some(still_null) = carry(input, any_null, Cargo::StandInReadsNull)? else {
        return Ok(Some(ident(reads_null)));
    };
    let mut stand_ins = HashMap::new();
    for (column, name) in names {
        stand_ins.insert(column, column_named(input.schema(), &name)?);
    }
    let again = rename_columns(conjunct.clone(), &|column| stand_ins.get(column).cloned())?;
    Ok(Some(ident(reads_null).and(ident(still_null).or(fit_for_or(again)?))))
}

/// Adds a column to `input` that its feed works out from `expr`, and gives its name.
fn carry(input: &mut LogicalPlan, expr: Expr, cargo: Cargo) -> Result<Option<String>> {
    // Each such column adds nodes, so their count tells it from those below it.
    let mut nodes = 0;
    input.apply(|_| {
        nodes += 1;
        Ok(TreeNodeRecursion::Continue)
    })?;
    let name = format!("{MARK}_{nodes}");
    let Some(carrier) = descend(input, expr, Goal::Carry { name: &name, cargo })? else {
        return Ok(None);
    };
    *input = carrier;
    Ok(Some(name))
}

fn fit_for_or(conjunct: Expr) -> Result<Expr> {
    true_as_in_sql(with_qualified_subqueries(conjunct)?)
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

fn column_named(schema: &DFSchema, name: &str) -> Result<Column> {
    schema.qualified_field_with_unqualified_name(name).map(Column::from)
}

#[derive(Clone, Copy, PartialEq)]
enum Goal<'a> {
    /// Hand the expression to the feed, as a conjunct.
    Move,
    /// Bring a column up from the feed.
    Carry { name: &'a str, cargo: Cargo },
}

/// What such a column says of the expression.
#[derive(Clone, Copy, PartialEq)]
enum Cargo {
    /// Whether the row is a delete that the expression, a conjunct, cannot rule out.
    Unjudged,
    /// Whether the row is a delete for which it is true, or from which it reads a NULL.
    ReadsNull,
    /// The same, with `before` standing in for `after`.
    StandInReadsNull,
    /// Its value with that stand-in. There is no such column unless it reads `after`.
    StandIn,
}

/// Follows `expr`, on the output of `plan`, down to a feed whose rows pass through `plan` one
/// by one, and rebuilds `plan` for the goal. `None` if there is no such feed.
fn descend(plan: &LogicalPlan, expr: Expr, goal: Goal) -> Result<Option<LogicalPlan>> {
    if goal == Goal::Move && (!is_self_contained(&expr) || has_parameter(&expr)) {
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
                    (None, Goal::Carry { name, cargo }) => {
                        let value = if cargo == Cargo::StandIn { expr } else { lit(false) };
                        with_mark(input.clone(), input.schema(), value.alias(name))?
                    }
                };
            }
            return has_feed.then(|| plan.with_new_exprs(exprs, inputs)).transpose();
        }
        _ => return Ok(None),
    };
    let Some(mut reached) = descend(&inputs[at], expr, goal)? else { return Ok(None) };
    match (plan, &reached) {
        (LogicalPlan::Projection(_), _) if let Goal::Carry { name, .. } = goal => {
            exprs.push(column_named(reached.schema(), name)?.into());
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
        (LogicalPlan::Join(_), Goal::Carry { name, .. }) => {
            with_mark(rebuilt.clone(), plan.schema(), column_named(rebuilt.schema(), name)?.into())?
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
    let Goal::Carry { name, cargo } = goal else {
        feed.moved.push(unqualified(expr)?);
        return LogicalPlanBuilder::from(feed.named_scan(Some(scan))?)
            .alias(scan.table_name.clone())?
            .build()
            .map(Some);
    };
    let Some(value) = cargo_of(scan, feed.output(), expr, cargo)? else { return Ok(None) };
    let whole = TableScan::try_new(
        scan.table_name.clone(),
        scan.source.clone(),
        None,
        scan.filters.clone(),
        None,
    )?;
    with_mark(LogicalPlan::TableScan(whole), &scan.projected_schema, value.alias(name)).map(Some)
}

/// `cargo` for `expr`, on the columns of `scan`.
fn cargo_of(scan: &TableScan, output: &Output, expr: Expr, cargo: Cargo) -> Result<Option<Expr>> {
    let labels = output.labels();
    let label = |wanted| {
        let (name, _) = labels.iter().find(|(_, label)| *label == wanted)?;
        Some(Expr::Column(Column::new(Some(scan.table_name.clone()), *name)))
    };
    let reads_null = |expr: &Expr| -> Result<Expr> {
        Ok(disjunction(fields_read(expr)?.into_iter().map(Expr::is_null)).unwrap_or(lit(false)))
    };
    let (stand_in, can_evaluate) = (with_stand_in(&expr, output)?, is_self_contained(&expr));
    let is_kept = match (cargo, stand_in) {
        (Cargo::StandIn, stand_in) => return Ok(stand_in),
        (Cargo::Unjudged, stand_in) if can_evaluate => {
            let reads_blank = match label(Label::DeleteKey) {
                Some(key) => reads_null(stand_in.as_ref().unwrap_or(&expr))?.and(key.is_not_null()),
                None => lit(false),
            };
            let may_hold = stand_in.map_or(lit(true), Expr::is_not_false);
            reads_blank.or(expr.is_null().and(may_hold))
        }
        (Cargo::StandInReadsNull, Some(stand_in)) if can_evaluate => {
            reads_null(&stand_in)?.or(stand_in)
        }
        _ if can_evaluate => reads_null(&expr)?.or(expr),
        _ => reads_null(&expr)?,
    };
    let removals = [ChangeType::Delete, ChangeType::UpdateBefore]
        .into_iter()
        .cartesian_product([Dialect::Iceberg, Dialect::Spark])
        .map(|(change, dialect)| lit(change.name(dialect)));
    let is_removal = label(Label::ChangeType).map(|label| label.in_list(removals.collect(), false));
    Ok(is_removal.map(|is_removal| is_removal.and(is_kept)))
}
