//! `sql`, and its steps for an engine that plans statements itself.

use std::sync::Arc;

use datafusion::common::SchemaError;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::prelude::{DataFrame, SQLOptions, SessionContext};
use datafusion::sql::parser::Statement;

use super::endless::check_finishes;
use super::show_tables::{show_tables, tables_to_show};
use crate::model::Error;
use crate::request::advice_to_quote;
use crate::sql::function::{TableFunction, load_calls, parse};
use crate::sql::provider::QueryTables;
use crate::sql::resolve::catalogs_for;
use crate::sql::workaround::mend_statement;

/// [`SessionContext::sql`] on a session that has been [`register`](crate::register)ed, with
/// `SHOW TABLES` for catalogs, and Spark's clauses:
///
/// ```sql
/// SELECT * FROM orders CHANGES FROM VERSION 3 EXCLUSIVE TO VERSION 7
/// SELECT * FROM orders FOR VERSION AS OF 4120983
/// ```
///
/// Unlike `ctx.sql`, it blocks no thread while the query's tables load, so it can be timed out and
/// dropped. It loads each only once: the frame's first run reads the versions that it was planned on.
pub async fn sql(ctx: &SessionContext, query: &str) -> Result<DataFrame> {
    sql_with_options(ctx, query, SQLOptions::new()).await
}

/// [`sql`], which refuses the statements that `options` forbid.
pub async fn sql_with_options(
    ctx: &SessionContext,
    query: &str,
    options: SQLOptions,
) -> Result<DataFrame> {
    let state = ctx.state();
    let (statement, has_clause) = parse(&state, query)?;
    if let Some(place) = tables_to_show(&statement) {
        return Ok(show_tables(ctx, &place).await?);
    }
    let tables = Arc::<QueryTables>::default();
    let planning = Box::pin(async {
        let state = load_into(state, &statement, &tables).await?;
        mend_statement(&state, state.statement_to_plan(statement).await?)
    });
    let mut plan = tables.clone().during(planning).await.map_err(with_advice)?;
    // DataFusion keeps the text of the calls that the clauses became, which no one can run.
    if has_clause && let LogicalPlan::Ddl(DdlStatement::CreateView(view)) = &mut plan {
        view.definition = Some(query.to_owned());
    }
    options.verify_plan(&plan)?;
    check_finishes(ctx, &plan).await?;
    let (mut state, plan) = ctx.execute_logical_plan(plan).await?.into_parts();
    state.config_mut().set_extension(tables);
    Ok(DataFrame::new(state, plan))
}

/// Parses one statement in the session's dialect, with Spark's clauses, and within the limits on its
/// size and depth.
pub fn parse_sql(state: &SessionState, query: &str) -> Result<Statement> {
    Ok(parse(state, query)?.0)
}

/// Loads the tables that the functions and clauses of `statement` name, and gives the state that
/// plans it without blocking. Use that state for this statement alone, and run DDL in the session
/// itself, since its catalogs may be read-only.
///
/// All of it runs in the caller's task, so it can be timed out, and dropping it stops it.
///
/// ```
/// # use std::time::Duration;
/// # use datafusion::prelude::SessionContext;
/// use datafusion_iceberg_changes::{TableSource, load_tables, parse_sql, register, register_table};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let ctx = SessionContext::new();
/// # register(&ctx)?;
/// # register_table(&ctx, "people", TableSource::path("tests/fixtures/tables/copy_on_write/table")).await?;
/// let statement = parse_sql(&ctx.state(), "SELECT * FROM changes('people', 'main~1')")?;
/// let loading = load_tables(ctx.state(), &statement);
/// let state = tokio::time::timeout(Duration::from_secs(10), loading).await??;
/// let plan = state.statement_to_plan(statement).await?;
/// # assert_eq!(ctx.execute_logical_plan(plan).await?.count().await?, 4);
/// # Ok(())
/// # }
/// ```
pub async fn load_tables(state: SessionState, statement: &Statement) -> Result<SessionState> {
    let tables = Arc::<QueryTables>::default();
    let mut state = tables.clone().during(Box::pin(load_into(state, statement, &tables))).await?;
    state.config_mut().set_extension(tables);
    Ok(state)
}

async fn load_into(
    mut state: SessionState,
    statement: &Statement,
    tables: &Arc<QueryTables>,
) -> Result<SessionState> {
    let functions = state.table_functions().values();
    for function in functions.filter_map(|function| TableFunction::of(function.function())) {
        function.check_hook(&state)?;
    }
    let calls = load_calls(&state, statement, tables).await?;
    if let Some(catalogs) = catalogs_for(&state, statement, tables).await? {
        state.register_catalog_list(catalogs);
    }
    state.config_mut().set_extension(Arc::new(calls));
    Ok(state)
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
