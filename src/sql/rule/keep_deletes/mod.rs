//! The rule that a filter on a feed never drops a delete that it cannot judge.
//!
//! Pushdown alone cannot give that: the optimizer folds NULL into false, infers predicates
//! across joins, and holds back subqueries. So the rule has two halves:
//!
//! 1. [`MarkFilters`], the analyzer's first rule, marks the conjuncts that the query came with.
//!    An engine's rules then add their policies, masks and wrappers, none of which is marked.
//! 2. [`KeepDeletes`], the optimizer's first rule, moves each marked conjunct into the feed's
//!    provider, or else widens it to `p OR (is a delete AND a column that p reads is NULL)`.
//!
//! Whatever the optimizer pushes into the provider later is plain SQL.

mod descend;
mod feed_rows;
mod mark_filters;
mod widen;

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Filter, LogicalPlan};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use self::descend::{Goal, descend};
pub(crate) use self::mark_filters::MarkFilters;
use self::mark_filters::{has_mark, mark_filters, unmarked};
use self::widen::Widener;
use crate::sql::provider::KEEP_DELETES;

#[derive(Debug)]
pub(crate) struct KeepDeletes;

impl OptimizerRule for KeepDeletes {
    fn name(&self) -> &str {
        KEEP_DELETES
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        // `PREPARE` optimizes a plan without analyzing it, and without the session.
        let is_prepare = config.function_registry().is_none();
        let plan = if is_prepare { mark_filters(plan)? } else { Transformed::no(plan) };
        let mut widener = Widener::default();
        plan.transform_data(|plan| {
            plan.transform_up_with_subqueries(|plan| match plan {
                LogicalPlan::Filter(filter) if has_mark(&filter.predicate) => {
                    rewrite_filter(filter, &mut widener).map(Transformed::yes)
                }
                other => Ok(Transformed::no(other)),
            })
        })
    }
}

fn rewrite_filter(filter: Filter, widener: &mut Widener) -> Result<LogicalPlan> {
    let mut input = Arc::unwrap_or_clone(filter.input);
    let mut plain = Vec::new();
    for conjunct in split_conjunction_owned(filter.predicate) {
        let (conjunct, is_marked) = unmarked(conjunct)?;
        if !is_marked {
            plain.push(conjunct);
        } else if let Some(moved) = descend(&input, conjunct.clone(), Goal::Move)? {
            input = moved;
        } else if let Some(widened) = widener.filter(&input, &conjunct)? {
            input = widened;
        } else {
            plain.push(conjunct);
        }
    }
    match conjunction(plain) {
        Some(predicate) => Filter::try_new(predicate, Arc::new(input)).map(LogicalPlan::Filter),
        None => Ok(input),
    }
}
