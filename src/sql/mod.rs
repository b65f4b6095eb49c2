//! The feed in DataFusion: the table provider, the SQL functions and the keep-deletes rule.

mod function;
mod function_names;
mod live;
mod marks;
mod placed;
mod provider;
mod resolve;
mod rule;
mod statement;
mod workaround;

use std::sync::Arc;

use datafusion::common::SchemaError;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::logical_expr::ScalarUDF;
use datafusion::prelude::{DataFrame, SessionContext};

pub use live::is_live;
pub(crate) use provider::QueryTables;
pub use provider::{
    ChangesTableProvider, Distributed, SnapshotRange, list_snapshots, list_steps, register_table,
};
#[cfg(feature = "proto")]
pub(crate) use provider::{CurrentRows, Listed, Listing};
pub use resolve::register_catalog;
#[cfg(feature = "proto")]
pub(crate) use resolve::wait_for;
#[cfg(feature = "proto")]
pub(crate) use workaround::{FenceExec, Irreversible};

use self::placed::Placed;
use self::rule::{KeepDeletes, MatchApplyOrder};
use self::workaround::Scope;
use crate::model::Error;
use crate::request::{ChainPlanner, advice_to_quote};
use crate::storage::Caches;

/// Those of this crate, which a machine that decodes a plan may not have registered.
pub(crate) fn scalar_functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    function::variant_functions()
        .chain([Arc::new(function::changed_columns())])
        .chain(workaround::functions())
}

/// Adds `changes()`, `change_events()`, `history()`, `table_at()` and the other functions
/// to a session, with the rule that a filter on a feed keeps the deletes that it cannot judge.
///
/// The session gets default [`Caches`] unless it has some, and forgets its prepared statements.
pub fn register(ctx: &SessionContext) -> Result<()> {
    for function in function_names::Function::ALL {
        ctx.register_udtf(function.name(), Arc::new(function));
    }
    for function in function::variant_functions().chain([Arc::new(function::changed_columns())]) {
        ctx.register_udf(Arc::unwrap_or_clone(function));
    }
    let mut optimizers = {
        let state = ctx.state_ref();
        let mut state = state.write();
        if state.analyzer().rules.iter().any(|rule| rule.name() == rule::NAME) {
            return Ok(());
        }
        *state = with_physical_rules(&state);
        let caches = Caches::of(state.config());
        state.config_mut().set_extension(caches);
        state.add_analyzer_rule(Arc::new(rule::ReadyQuery));
        state.add_analyzer_rule(Arc::new(KeepDeletes));
        state.register_expr_planner(Arc::new(ChainPlanner))?;
        for planner in workaround::expr_planners() {
            state.register_expr_planner(planner)?;
        }
        state.register_relation_planner(Arc::new(function::CallPlanner))?;
        state.optimizers().to_vec()
    };
    // A session can only append an optimizer rule, and ours have their places.
    for rule in &optimizers {
        ctx.remove_optimizer_rule(rule.name());
    }
    ctx.add_optimizer_rule(Arc::new(KeepDeletes));
    Placed::insert_all(&workaround::optimizer_rules(Scope::OurTables), &mut optimizers, |rule| {
        rule.name()
    });
    Placed::insert_all(&live::optimizer_rules(), &mut optimizers, |rule| rule.name());
    for rule in optimizers {
        ctx.add_optimizer_rule(workaround::wrap_optimizer_rule(rule, Scope::OurTables));
    }
    Ok(())
}

/// `state` with the rules. A session cannot take any once it is built.
fn with_physical_rules(state: &SessionState) -> SessionState {
    let mut rules = state.physical_optimizers().to_vec();
    Placed::insert_all(&workaround::physical_rules(Scope::OurTables), &mut rules, |rule| {
        rule.name()
    });
    Placed::insert_all(&live::physical_rules(), &mut rules, |rule| rule.name());
    let mut analyzers = state.analyzer().rules.clone();
    Placed::insert_all(&workaround::analyzer_rules(Scope::OurTables), &mut analyzers, |rule| {
        rule.name()
    });
    rules.insert(0, Arc::new(MatchApplyOrder));
    let mut rebuilt = SessionStateBuilder::new_from_existing(state.clone())
        .with_session_id(state.session_id().to_owned())
        .with_physical_optimizer_rules(rules)
        .with_analyzer_rules(analyzers)
        .build();
    // The builder turns off the default catalog, for any session made from this one's settings.
    *rebuilt.config_mut() = state.config().clone();
    rebuilt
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
    let statement = function::parse(&state, query)?;
    if let Some(place) = statement::tables_to_show(&statement) {
        return Ok(statement::show_tables(ctx, &place).await?);
    }
    let tables = Arc::<QueryTables>::default();
    let planning = tables.clone().during(async move { state.statement_to_plan(statement).await });
    let plan = resolve::off_runtime(planning).await?.map_err(with_advice)?;
    let plan = workaround::mend_statement(&ctx.state(), plan)?;
    statement::check_finishes(ctx, &plan).await?;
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
