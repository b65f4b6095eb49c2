//! The feed in DataFusion: the table provider, the SQL functions and the keep-deletes rule.

mod analyzer;
mod arguments;
mod blocking;
mod calls;
mod catalog;
mod functions;
mod keep_deletes;
mod listings;
mod lookup;
mod mark_joins;
mod provider;
mod query_tables;
#[cfg(feature = "lake-catalog")]
mod resolver;
mod spark_clause;
mod tables;
mod variant_functions;

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::FunctionRegistry;
use datafusion::prelude::{DataFrame, SessionContext};

#[cfg(feature = "proto")]
pub(crate) use blocking::wait_for;
pub use catalog::register_catalog;
#[cfg(feature = "proto")]
pub(crate) use listings::{Listed, Listing};
pub use listings::{list_snapshots, list_steps};
pub use provider::{ChangesTableProvider, Distributed, SnapshotRange};
pub(crate) use query_tables::QueryTables;
#[cfg(feature = "proto")]
pub(crate) use tables::CurrentRows;
pub use tables::register_table;
pub(crate) use variant_functions::variant_functions;

use self::keep_deletes::KeepDeletes;
use self::mark_joins::RefreshMarkJoins;
use crate::request::ChainPlanner;
use crate::storage::Caches;

/// Adds `changes()`, `change_events()`, `change_plan()`, `snapshots()` and the functions on
/// variants to a session, with the rule that a filter on a feed keeps the deletes that it cannot judge.
///
/// The session gets default [`Caches`] unless it has some.
pub fn register(ctx: &SessionContext) -> Result<()> {
    for function in functions::Function::ALL {
        ctx.register_udtf(function.name(), Arc::new(function));
    }
    for function in variant_functions() {
        ctx.register_udf(Arc::unwrap_or_clone(function));
    }
    let optimizers = {
        let state = ctx.state_ref();
        let mut state = state.write();
        if state.analyzer().rules.iter().any(|rule| rule.name() == keep_deletes::NAME) {
            return Ok(());
        }
        let caches = Caches::of(state.config());
        state.config_mut().set_extension(caches);
        state.add_analyzer_rule(Arc::new(analyzer::ReadyQuery));
        state.add_analyzer_rule(Arc::new(KeepDeletes));
        state.register_expr_planner(Arc::new(ChainPlanner))?;
        state.register_relation_planner(Arc::new(calls::CallPlanner))?;
        state.optimizers().to_vec()
    };
    // A session can only append an optimizer rule, and ours have their places.
    for rule in &optimizers {
        ctx.remove_optimizer_rule(rule.name());
    }
    ctx.add_optimizer_rule(Arc::new(KeepDeletes));
    for rule in optimizers {
        ctx.add_optimizer_rule(rule.clone());
        if rule.name() == RefreshMarkJoins::AFTER {
            ctx.add_optimizer_rule(Arc::new(RefreshMarkJoins));
        }
    }
    Ok(())
}

/// [`SessionContext::sql`] on a session that has been [`register`]ed, with Spark's clause:
///
/// ```sql
/// SELECT * FROM orders CHANGES FROM VERSION 3 EXCLUSIVE TO VERSION 7
/// ```
///
/// Unlike `ctx.sql`, it leaves the runtime free while the query's tables load, and it loads each
/// only once: the frame's first run reads the versions that were loaded to plan it.
pub async fn sql(ctx: &SessionContext, query: &str) -> Result<DataFrame> {
    let state = ctx.state();
    let statement = spark_clause::parse(&state, query)?;
    let tables = Arc::<QueryTables>::default();
    let planning = tables.clone().during(async move { state.statement_to_plan(statement).await });
    let plan = blocking::off_runtime(planning).await??;
    let (mut state, plan) = ctx.execute_logical_plan(plan).await?.into_parts();
    state.config_mut().set_extension(tables);
    Ok(DataFrame::new(state, plan))
}
