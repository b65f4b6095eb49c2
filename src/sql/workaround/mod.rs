//! One file for each bug of DataFusion 54 that gives a query wrong rows, or fails an ordinary one.
//!
//! Each file names the upstream report. `tests/it/workarounds.rs` shows each bug in a session
//! without these rules, so its test fails once DataFusion is mended, and the file can go.
//! The others are made of `mend.rs`, `fence.rs`, `retyped.rs` and `subquery.rs`.

mod coercion;
mod correlation;
mod count_bug;
mod far_timestamps;
mod fence;
mod filter_pushdown;
mod from_first;
mod grouping_sets;
mod leaf_expressions;
mod map_keys;
mod mend;
mod nested_loops;
mod not_in;
mod ordered_aggregates;
mod outer_names;
mod projection_pushdown;
mod retyped;
mod set_operations;
mod sort_above_offset;
mod subquery;
mod turned_off;
mod ungrouped_aggregates;

use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::ExprPlanner;
use datafusion::logical_expr::{LogicalPlan, ScalarUDF, Statement};
use datafusion::optimizer::{AnalyzerRule, OptimizerRule};
use datafusion::physical_optimizer::PhysicalOptimizerRule;

#[cfg(feature = "proto")]
pub(crate) use self::fence::{Fence, FenceExec};
pub(crate) use self::from_first::select_all_where_unsaid;
pub(crate) use self::mend::Scope;
use self::mend::{Mend, NodeMend, OperatorMend, PlanMend};
#[cfg(feature = "proto")]
pub(crate) use self::ordered_aggregates::Irreversible;
pub(crate) use self::turned_off::wrap_optimizer_rule;
use super::placed::{Place, Placed};
use crate::request::uuid_functions;

const BEFORE_COERCION: &str = "iceberg_changes_coercion";
const AFTER_COERCION: &str = "iceberg_changes_far_timestamps";
const FENCE_DYNAMIC_FILTERS: &str = "iceberg_changes_fence_dynamic_filters";

pub(crate) fn analyzer_rules(scope: Scope) -> Vec<Placed<dyn AnalyzerRule + Send + Sync>> {
    let placed = |place, name, apply: PlanMend| Placed {
        rule: Arc::new(Mend { name, scope, apply }) as _,
        place,
    };
    vec![
        placed(Place::Before("type_coercion"), BEFORE_COERCION, coercion::mend),
        placed(Place::After("type_coercion"), AFTER_COERCION, far_timestamps::mend),
    ]
}

/// Beside these, each of the session's own rules must go through [`wrap_optimizer_rule`].
pub(crate) fn optimizer_rules(scope: Scope) -> Vec<Placed<dyn OptimizerRule + Send + Sync>> {
    let placed = |place, name, apply: NodeMend| Placed {
        rule: Arc::new(Mend { name, scope, apply }) as _,
        place,
    };
    let subqueries = Place::Before("decorrelate_predicate_subquery");
    let joins = Place::After("extract_equijoin_predicate");
    let last = Place::Before("optimize_projections");
    vec![
        placed(Place::First, "iceberg_changes_count_copies", set_operations::count_copies),
        placed(Place::First, "iceberg_changes_name_values", outer_names::name_values),
        placed(Place::Before("simplify_expressions"), "iceberg_changes_not_in", not_in::spell_out),
        placed(subqueries, "iceberg_changes_count_bug", count_bug::ask_for_values),
        placed(subqueries, "iceberg_changes_check_correlation", correlation::check),
        placed(subqueries, "iceberg_changes_outer_names", outer_names::rename),
        placed(joins, "iceberg_changes_note_joins", set_operations::note_as_join),
        placed(last, "iceberg_changes_map_keys", map_keys::encode),
        placed(last, "iceberg_changes_ordered_aggregates", ordered_aggregates::keep_direction),
    ]
}

pub(crate) fn physical_rules(scope: Scope) -> Vec<Placed<dyn PhysicalOptimizerRule + Send + Sync>> {
    use Place::{After, Before, First, Last};
    let placed = |place, name, apply: OperatorMend| Placed {
        rule: Arc::new(Mend { name, scope, apply }) as _,
        place,
    };
    let (filters, dynamic) = ("FilterPushdown", "FilterPushdown(Post)");
    let (sorts, lists) = ("EnforceSorting", "ProjectionPushdown");
    vec![
        placed(First, "iceberg_changes_grouping_sets", grouping_sets::hide_order),
        placed(First, "iceberg_changes_skip_first", sort_above_offset::skip_first),
        placed(Before(filters), "iceberg_changes_fence_filters", filter_pushdown::fence_static),
        placed(After(filters), "iceberg_changes_unfence_filters", fence::remove),
        placed(Before(sorts), "iceberg_changes_fence_offsets", sort_above_offset::fence),
        placed(After(sorts), "iceberg_changes_unfence_offsets", fence::remove),
        placed(Before(lists), "iceberg_changes_fence_joins", projection_pushdown::fence),
        placed(After(lists), "iceberg_changes_unfence_joins", fence::remove),
        placed(Before(dynamic), FENCE_DYNAMIC_FILTERS, filter_pushdown::fence_dynamic),
        placed(After(dynamic), "iceberg_changes_unfence_dynamic_filters", fence::remove),
        placed(Last, "iceberg_changes_nested_loops", nested_loops::run_once),
    ]
}

pub(crate) fn expr_planners(scope: Scope) -> Vec<Arc<dyn ExprPlanner>> {
    vec![Arc::new(coercion::UuidPlanner(scope))]
}

/// What mended plans call. A machine that decodes a plan needs them; no session registers them.
#[cfg_attr(not(feature = "proto"), allow(dead_code))]
pub(crate) fn functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    uuid_functions().into_iter().chain([map_keys::function()])
}

/// Gives a statement that was just planned the types that it will run with. A frame's schema, a
/// view and a prepared statement would otherwise have them settled before the analyzer runs.
pub(crate) fn mend_statement(state: &SessionState, mut plan: LogicalPlan) -> Result<LogicalPlan> {
    let is_prepare = matches!(plan, LogicalPlan::Statement(Statement::Prepare(_)));
    for rule in &state.analyzer().rules {
        if rule.name() == BEFORE_COERCION || (is_prepare && rule.name() == AFTER_COERCION) {
            plan = rule.analyze(plan, state.config_options())?;
        }
    }
    Ok(plan)
}

/// `session`, if a feed can trust the dynamic filters that reach it there.
pub(crate) fn with_rules(session: &dyn Session) -> Option<&SessionState> {
    let state = session.as_any().downcast_ref::<SessionState>()?;
    let mut rules = state.physical_optimizers().iter();
    rules.any(|rule| rule.name() == FENCE_DYNAMIC_FILTERS).then_some(state)
}
