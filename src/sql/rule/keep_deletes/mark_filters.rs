//! Marks the conjuncts above a feed that a query came with, before any other rule adds its own.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::utils::{conjunction, split_conjunction, split_conjunction_owned};
use datafusion::logical_expr::{
    ColumnarValue, Expr, Filter, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, TableScan, TableSource, Volatility,
};
use datafusion::optimizer::AnalyzerRule;
use parking_lot::Mutex;

use super::descend::{Goal, descend};
use super::feed_rows::FeedRows;
use crate::sql::marks::{Mark, has_scan};
use crate::sql::provider::{
    ChangesTableProvider, Filtering, MARK_FILTERS, carries_parameters, lacks_rules,
};

/// By address, the sources of wrapped feeds whose filters have been marked. An engine's own rules
/// know a scan by its name and its provider, so neither may change to say that.
static SETTLED: LazyLock<Mutex<HashMap<usize, Weak<dyn TableSource>>>> =
    LazyLock::new(Mutex::default);

#[derive(Debug)]
pub(crate) struct MarkFilters;

impl AnalyzerRule for MarkFilters {
    fn name(&self) -> &str {
        MARK_FILTERS
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        Ok(mark_late_filters(plan)?.transform_data(mark_filters)?.data)
    }
}

/// Marks what was put on top of an optimized plan, as when a view is made of one. The optimizer
/// leaves no `IN` or `EXISTS` subquery, nor a conjunct that could go into a feed that is not wrapped.
fn mark_late_filters(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let is_optimized = |scan: &TableScan| {
        scan.projection.is_some()
            && !is_unsettled(scan)
            && Mark::all_under(scan).iter().any(|mark| mark.keeps_deletes)
    };
    if !has_scan(&plan, is_optimized) {
        return Ok(Transformed::no(plan));
    }
    let is_wrapped =
        |scan: &TableScan| FeedRows::of_scan(scan).is_some_and(|feed| feed.provider.is_none());
    plan.transform_down_with_subqueries(|plan| {
        let filter = match plan {
            LogicalPlan::Filter(filter) if has_scan(&filter.input, is_optimized) => filter,
            other => return Ok(Transformed::no(other)),
        };
        let mut conjuncts = Vec::new();
        for conjunct in split_conjunction(&filter.predicate) {
            let is_late = conjunct
                .exists(|expr| Ok(matches!(expr, Expr::InSubquery(_) | Expr::Exists(_))))?
                || (!has_scan(&filter.input, is_wrapped)
                    && descend(&filter.input, conjunct.clone(), Goal::Move)?.is_some());
            conjuncts.push(if is_late { marked(conjunct.clone()) } else { conjunct.clone() });
        }
        let predicate = conjunction(conjuncts).unwrap_or(filter.predicate);
        Ok(Transformed::yes(LogicalPlan::Filter(Filter::try_new(predicate, filter.input)?)))
    })
}

/// Each scan is settled once. The filters of a plan that is analyzed again are the optimizer's.
pub(super) fn mark_filters(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    if !has_scan(&plan, is_unsettled) {
        return Ok(Transformed::no(plan));
    }
    let reads_feed = |plan: &LogicalPlan| {
        plan.exists(|plan| Ok(matches!(plan, LogicalPlan::TableScan(scan) if is_unsettled(scan))))
    };
    plan.transform_down_with_subqueries(|plan| match plan {
        LogicalPlan::Filter(filter) if reads_feed(&filter.input)? => {
            let predicate = marked(filter.predicate);
            Ok(Transformed::yes(LogicalPlan::Filter(Filter::try_new(predicate, filter.input)?)))
        }
        LogicalPlan::TableScan(scan) if is_unsettled(&scan) => settled(scan).map(Transformed::yes),
        other => Ok(Transformed::no(other)),
    })
}

fn is_unsettled(scan: &TableScan) -> bool {
    match FeedRows::of_scan(scan) {
        Some(FeedRows { provider: Some(feed), .. }) => match feed.filtering {
            Filtering::NeedsRule => true,
            Filtering::PushedOnly => !was_optimized(scan, &feed),
            Filtering::Settled | Filtering::Plain => false,
        },
        Some(_) => {
            !SETTLED.lock().contains_key(&Arc::as_ptr(&scan.source).addr())
                && !Mark::all_under(scan).iter().all(|mark| mark.is_settled())
        }
        None => false,
    }
}

/// Only the optimizer gives a named scan a projection.
fn was_optimized(scan: &TableScan, feed: &ChangesTableProvider) -> bool {
    feed.is_named && scan.projection.is_some()
}

fn settled(scan: TableScan) -> Result<LogicalPlan> {
    let provider = source_as_provider(&scan.source)?;
    let source = match provider.downcast_ref::<ChangesTableProvider>() {
        Some(feed) if was_optimized(&scan, feed) => {
            return Err(lacks_rules().in_table(feed.source().name()).into());
        }
        Some(feed) => {
            let (filtering, mark) = (Filtering::Settled, feed.mark.settled());
            let feed = ChangesTableProvider { filtering, mark, ..feed.clone() };
            provider_as_source(Arc::new(feed))
        }
        None => {
            Mark::all_under(&scan).iter().for_each(|mark| mark.note_found_wrapped());
            let (source, mut settled) = (provider_as_source(provider), SETTLED.lock());
            settled.retain(|_, source| source.strong_count() > 0);
            settled.insert(Arc::as_ptr(&source).addr(), Arc::downgrade(&source));
            source
        }
    };
    let (parameters, filters): (Vec<_>, Vec<_>) =
        scan.filters.iter().cloned().partition(carries_parameters);
    let Some(predicate) = conjunction(filters) else {
        return Ok(LogicalPlan::TableScan(TableScan { source, ..scan }));
    };
    // The filters of a scan that was built with some are the query's too.
    let whole = TableScan::try_new(scan.table_name, source, None, parameters, None)?;
    let columns = scan.projected_schema.columns().into_iter().map(Expr::Column);
    let rows = LogicalPlanBuilder::from(LogicalPlan::TableScan(whole));
    let rows = rows.filter(marked(predicate))?.project(columns)?;
    if scan.fetch.is_some() { rows.limit(0, scan.fetch)?.build() } else { rows.build() }
}

fn marked(predicate: Expr) -> Expr {
    let marker = Marker(Signature::exact(vec![DataType::Boolean], Volatility::Immutable));
    let marker = ScalarUDF::from(marker);
    // With a column of an outer query, it is a join condition.
    let mark = |conjunct: Expr| match conjunct.contains_outer() || inside_mark(&conjunct).is_some()
    {
        true => conjunct,
        false => marker.call(vec![conjunct]),
    };
    conjunction(split_conjunction_owned(predicate.clone()).into_iter().map(mark))
        .unwrap_or(predicate)
}

fn inside_mark(expr: &Expr) -> Option<&Expr> {
    match expr {
        Expr::ScalarFunction(call) if call.func.inner().is::<Marker>() => call.args.first(),
        _ => None,
    }
}

pub(super) fn has_mark(predicate: &Expr) -> bool {
    !matches!(predicate.exists(|expr| Ok(inside_mark(expr).is_some())), Ok(false))
}

/// `conjunct` without marks, and whether all of it had one. Another rule may have built on it.
pub(super) fn unmarked(conjunct: Expr) -> Result<(Expr, bool)> {
    let is_marked = inside_mark(&conjunct).is_some();
    let unmark = |expr: Expr| {
        Ok(inside_mark(&expr).cloned().map_or(Transformed::no(expr), Transformed::yes))
    };
    Ok((conjunct.transform_up(unmark)?.data, is_marked))
}

/// A mark that reaches another optimizer rule shows that the session lacks ours, or has it too late.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Marker(Signature);

impl ScalarUDFImpl for Marker {
    fn name(&self) -> &str {
        "keeping_deletes"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn simplify(&self, _: Vec<Expr>, _: &SimplifyContext) -> Result<ExprSimplifyResult> {
        Err(lacks_rules().into())
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Err(lacks_rules().into())
    }
}
