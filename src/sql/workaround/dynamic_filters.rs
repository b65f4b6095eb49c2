//! Keeps a dynamic filter from a feed where it would rule out rows that the query needs.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, with_new_children_if_necessary};
use itertools::Itertools;

use crate::exec::ChangesExec;

/// `session`, if it has the rules.
pub(crate) fn with_rules(session: &dyn Session) -> Option<&SessionState> {
    let state = session.as_any().downcast_ref::<SessionState>()?;
    let mut rules = state.physical_optimizers().iter();
    rules.any(|rule| rule.name() == VetDynamicFilters.name()).then_some(state)
}

/// Leaves a feed only the dynamic filters of joins and top-k, and only where nothing on the way needs
/// the rows that they rule out. A limit counts them, and a `NOT IN` must know whether there are any.
#[derive(Debug)]
pub(crate) struct VetDynamicFilters;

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
