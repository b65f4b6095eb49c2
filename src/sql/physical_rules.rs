//! The rules that let DataFusion's physical plans make use of a feed.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::physical_expr::{LexOrdering, PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::sanity_checker::SanityCheckPlan;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, with_new_children_if_necessary};
use itertools::Itertools;

use super::unbuffered::Unbuffer;
use crate::exec::{ChangesExec, as_phase_key};

/// `state` with the rules. A session cannot take any once it is built.
pub(super) fn with_physical_rules(state: &SessionState) -> SessionState {
    let mut rules = state.physical_optimizers().to_vec();
    let check = rules.iter().position(|rule| rule.name() == SanityCheckPlan::new().name());
    let last = check.unwrap_or(rules.len());
    rules.insert(last, Arc::new(Unbuffer));
    rules.insert(last, Arc::new(VetDynamicFilters));
    rules.insert(0, Arc::new(MatchApplyOrder));
    let mut rebuilt = SessionStateBuilder::new_from_existing(state.clone())
        .with_session_id(state.session_id().to_owned())
        .with_physical_optimizer_rules(rules)
        .build();
    // The builder turns off the default catalog, for any session made from this one's settings.
    *rebuilt.config_mut() = state.config().clone();
    rebuilt
}

/// `session`, if it has the rules.
pub(super) fn with_rules(session: &dyn Session) -> Option<&SessionState> {
    let state = session.as_any().downcast_ref::<SessionState>()?;
    let mut rules = state.physical_optimizers().iter();
    rules.any(|rule| rule.name() == VetDynamicFilters.name()).then_some(state)
}

/// Spells the sort key of paired rows as their feed declares it.
#[derive(Debug)]
struct MatchApplyOrder;

impl PhysicalOptimizerRule for MatchApplyOrder {
    fn name(&self) -> &str {
        "iceberg_changes_match_apply_order"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let respelt = plan.transform_up(|plan| {
            Ok(match plan.downcast_ref().and_then(with_phase_keys) {
                Some(sort) => Transformed::yes(Arc::new(sort) as Arc<dyn ExecutionPlan>),
                None => Transformed::no(plan),
            })
        });
        Ok(respelt?.data)
    }
}

fn with_phase_keys(sort: &SortExec) -> Option<SortExec> {
    let schema = sort.input().schema();
    let respelt = |key: &PhysicalSortExpr| match as_phase_key(&key.expr, &schema) {
        Some(expr) => PhysicalSortExpr::new(expr, key.options),
        None => key.clone(),
    };
    let keys =
        LexOrdering::new(sort.expr().iter().map(respelt)).filter(|keys| keys != sort.expr())?;
    let respelt = SortExec::new(keys, sort.input().clone());
    Some(respelt.with_preserve_partitioning(sort.preserve_partitioning()).with_fetch(sort.fetch()))
}

/// Leaves a feed only the dynamic filters of joins and top-k, and only where nothing on the way needs
/// the rows that they rule out. A limit counts them, and a `NOT IN` must know whether there are any.
#[derive(Debug)]
struct VetDynamicFilters;

impl PhysicalOptimizerRule for VetDynamicFilters {
    fn name(&self) -> &str {
        "iceberg_changes_vet_dynamic_filters"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        vet(plan, HashSet::new())
    }
}

/// `sound` has the ids of the filters that may come down through `plan`.
fn vet(plan: Arc<dyn ExecutionPlan>, mut sound: HashSet<u64>) -> Result<Arc<dyn ExecutionPlan>> {
    if let Some(feed) = plan.downcast_ref::<ChangesExec>() {
        return Ok(feed.with_only_filters(&sound).map_or(plan.clone(), |feed| Arc::new(feed)));
    }
    let join = plan.downcast_ref::<HashJoinExec>();
    let is_not_in = join.is_some_and(|join| join.null_aware);
    if is_not_in || plan.fetch().is_some() {
        sound.clear();
    }
    let of_join = join.filter(|_| !is_not_in).and_then(|join| join.dynamic_filter_expr().cloned());
    let of_sort = plan.downcast_ref::<SortExec>().and_then(SortExec::dynamic_filter_expr);
    sound.extend(of_join.or(of_sort).and_then(|filter| filter.expression_id()));
    let vet_child = |child: &Arc<dyn ExecutionPlan>| {
        // DataFusion finds a filter's columns in a child by their names.
        let has_own_names = child.schema().fields().iter().map(|field| field.name()).all_unique();
        vet(child.clone(), if has_own_names { sound.clone() } else { HashSet::new() })
    };
    let children = plan.children().into_iter().map(vet_child).try_collect()?;
    with_new_children_if_necessary(plan, children)
}
