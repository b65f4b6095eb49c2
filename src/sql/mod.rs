//! The feed in DataFusion: the table provider, the SQL functions and the keep-deletes rule.

mod analyzer;
mod arguments;
mod blocking;
mod calls;
mod catalog;
mod changed_columns;
mod endless_statements;
mod functions;
mod history;
mod keep_deletes;
mod listings;
mod live;
mod lookup;
mod mark_joins;
mod physical_rules;
mod provider;
mod query_tables;
#[cfg(feature = "lake-catalog")]
mod resolver;
mod show_tables;
mod spark_clause;
mod summaries;
mod tables;
mod unbuffered;
mod variant_functions;

use std::sync::Arc;

use datafusion::common::SchemaError;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::FunctionRegistry;
use datafusion::logical_expr::ScalarUDF;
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
pub use unbuffered::is_live;

use self::keep_deletes::KeepDeletes;
use self::mark_joins::RefreshMarkJoins;
use crate::model::Error;
use crate::request::{ChainPlanner, advice_to_quote};
use crate::storage::Caches;

/// Those of this crate, which a machine that decodes a plan may not have registered.
pub(crate) fn scalar_functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    variant_functions::variant_functions().chain([Arc::new(changed_columns::changed_columns())])
}

/// Adds `changes()`, `change_events()`, `history()`, `table_at()` and the other functions
/// to a session, with the rule that a filter on a feed keeps the deletes that it cannot judge.
///
/// The session gets default [`Caches`] unless it has some, and forgets its prepared statements.
pub fn register(ctx: &SessionContext) -> Result<()> {
    for function in functions::Function::ALL {
        ctx.register_udtf(function.name(), Arc::new(function));
    }
    for function in scalar_functions() {
        ctx.register_udf(Arc::unwrap_or_clone(function));
    }
    let optimizers = {
        let state = ctx.state_ref();
        let mut state = state.write();
        if state.analyzer().rules.iter().any(|rule| rule.name() == keep_deletes::NAME) {
            return Ok(());
        }
        *state = physical_rules::with_physical_rules(&state);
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

/// [`SessionContext::sql`] on a session that has been [`register`]ed, with `SHOW TABLES` for
/// catalogs, and Spark's clauses:
///
/// ```sql
/// SELECT * FROM orders CHANGES FROM VERSION 3 EXCLUSIVE TO VERSION 7
/// SELECT * FROM orders FOR VERSION AS OF 4120983
/// ```
///
/// Unlike `ctx.sql`, it leaves the runtime free while the query's tables load, and it loads each
/// only once: the frame's first run reads the versions that were loaded to plan it.
pub async fn sql(ctx: &SessionContext, query: &str) -> Result<DataFrame> {
    let state = ctx.state();
    let statement = spark_clause::parse(&state, query)?;
    if let Some(place) = show_tables::tables_to_show(&statement) {
        return Ok(show_tables::show_tables(ctx, &place).await?);
    }
    let tables = Arc::<QueryTables>::default();
    let planning = tables.clone().during(async move { state.statement_to_plan(statement).await });
    let plan = blocking::off_runtime(planning).await?.map_err(with_advice)?;
    endless_statements::check_finishes(ctx, &plan).await?;
    let (mut state, plan) = ctx.execute_logical_plan(plan).await?.into_parts();
    state.config_mut().set_extension(tables);
    Ok(DataFrame::new(state, plan))
}

/// Says to quote an unknown column that differs from one only in letter case.
fn with_advice(error: DataFusionError) -> DataFusionError {
    if let DataFusionError::SchemaError(cause, _) = error.find_root()
        && let SchemaError::FieldNotFound { field, valid_fields } = &**cause
        && let Some(advice) =
            advice_to_quote(&field.name, valid_fields.iter().map(|valid| valid.name()))
    {
        let problem = format!("there is no column `{}`; {advice}", field.flat_name());
        return Error::invalid(problem).caused_by(error).into();
    }
    // DataFusion does not say what fields the struct has.
    if let DataFusionError::Plan(problem) = error.find_root()
        && problem.ends_with("not found in struct")
    {
        let advice = "if its name has capitals, quote it, as in after.\"Name\"";
        return Error::invalid(format!("{problem}; {advice}")).caused_by(error).into();
    }
    error
}
