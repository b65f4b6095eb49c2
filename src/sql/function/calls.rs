//! Calls of the table functions, and the planner that lets them take named arguments.

use std::sync::Arc;

use datafusion::catalog::{TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{DFSchema, TableReference};
use datafusion::datasource::source_as_provider;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, lit};
use datafusion::sql::sqlparser::ast::{
    self, FunctionArg, FunctionArgExpr, Ident, TableFactor, TableVersion,
};
use itertools::Itertools;

use super::arguments::{Arguments, name_for_next};
use crate::model::{ChangesOptions, Error, Result, Shape};
use crate::request::BoundFeed;
use crate::sql::function_names::{Function, snowflake_clause};
use crate::sql::provider::ChangesTableProvider;
use crate::sql::provider::CurrentRows;
use crate::sql::provider::History;
use crate::sql::provider::Listing;
use crate::sql::provider::QueryTables;
use crate::sql::resolve::wait_for;
use crate::sql::resolve::{Lookup, shown};

impl Function {
    async fn provider(
        self,
        state: SessionState,
        tables: Arc<QueryTables>,
        name: String,
        mut arguments: Arguments,
    ) -> Result<Arc<dyn TableProvider>> {
        let guess_version = arguments.guess_version()?;
        let lookup = Lookup { state: &state, tables: &tables, guess_version };
        if self == Self::Snapshots {
            arguments.finish()?;
            let (source, table) = lookup.find(&name).await?;
            return Ok(Arc::new(Listing::snapshots(source, &table)));
        }
        if matches!(self, Self::TableAt | Self::AsOf) {
            let at = if self == Self::AsOf {
                arguments.as_of_bound()?
            } else {
                arguments.one_bound()?
            };
            arguments.finish()?;
            let (source, table) = lookup.find(&name).await?;
            let must_exist = self == Self::AsOf;
            return Ok(Arc::new(CurrentRows::at(source, &table, at, must_exist).await?));
        }
        let follow =
            if matches!(self, Self::Changes | Self::Events) { arguments.follow()? } else { None };
        let (bounds, options) = match self {
            Self::History => (arguments.bounds()?, arguments.history_options()?),
            Self::Clause => (arguments.clause_bounds()?, arguments.clause_options()?),
            Self::Events => (
                arguments.bounds()?,
                arguments.options(ChangesOptions::new().with_shape(Shape::Events))?,
            ),
            _ => (arguments.bounds()?, arguments.options(ChangesOptions::new())?),
        };
        let (source, table) = lookup.find(&name).await?;
        let feed = BoundFeed::bind(&state, source, &table, bounds, options, None).await?;
        if self == Self::History {
            return Ok(Arc::new(History::new(feed)?));
        }
        let feed = follow.into_iter().fold(feed.into(), ChangesTableProvider::with_follow);
        Ok(if self == Self::Plan { Arc::new(Listing::steps(feed)) } else { Arc::new(feed) })
    }
}

impl TableFunctionImpl for Function {
    fn call_with_args(&self, call: TableFunctionArgs) -> DataFusionResult<Arc<dyn TableProvider>> {
        let mut arguments = Arguments::new(self.usage(), call.exprs())?;
        let name = arguments.table()?;
        let state = call.session().as_any().downcast_ref::<SessionState>();
        let state = state.ok_or_else(|| {
            Error::invalid("the change functions need DataFusion's own SessionState")
        })?;
        let provider = wait_for(self.provider(
            state.clone(),
            QueryTables::planning(),
            name.clone(),
            arguments,
        ));
        Ok(provider.map_err(|error| error.in_table(shown(&name).as_str()))?)
    }
}

/// Plans calls of the functions. DataFusion's own planning refuses named arguments, or under
/// `LATERAL` drops their names, and takes a bare table name for a column.
#[derive(Debug)]
pub(crate) struct CallPlanner;

impl RelationPlanner for CallPlanner {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> DataFusionResult<RelationPlanning> {
        let (name, arguments, alias) = match &relation {
            // DataFusion would ignore the clause, and return the whole table.
            TableFactor::Table { name, version: Some(TableVersion::Changes { .. }), .. } => {
                return Err(snowflake_clause(&name.to_string()).into());
            }
            TableFactor::Table { name, version: Some(_), .. }
                if is_iceberg_table(name, context) =>
            {
                return Err(Error::invalid(format!(
                    "DataFusion would ignore this time travel; use table_at('{name}', bound)"
                ))
                .into());
            }
            TableFactor::Table { name, args: Some(arguments), alias, .. } => {
                (name, &arguments.args, alias)
            }
            TableFactor::Function { name, args, alias, .. } => (name, args, alias),
            _ => return Ok(RelationPlanning::Original(Box::new(relation))),
        };
        let called = name.0.iter().exactly_one().ok().and_then(|part| part.as_ident());
        let is_called = |function: &Function| {
            called.is_some_and(|name| name.value.eq_ignore_ascii_case(function.name()))
        };
        let Some(function) = Function::ALL.into_iter().find(is_called) else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let exprs: Vec<Expr> = arguments
            .iter()
            .enumerate()
            .map(|(at, argument)| plan_argument(at, argument, context))
            .flatten_ok()
            .try_collect()?;
        // Spark's clauses stand in for their table, so columns are qualified by that.
        let table = exprs
            .first()
            .and_then(|table| table.as_literal()?.try_as_str()?)
            .filter(|_| matches!(function, Function::Clause | Function::AsOf));
        let qualifier = TableReference::bare(table.map_or(function.name().to_owned(), |name| {
            TableReference::from(name).table().to_owned()
        }));
        let source =
            context.context_provider().get_table_function_source(function.name(), exprs)?;
        let plan = LogicalPlanBuilder::scan(qualifier, source, None)?.build()?;
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, alias.clone()))))
    }
}

fn is_iceberg_table(name: &ast::ObjectName, context: &dyn RelationPlannerContext) -> bool {
    context
        .object_name_to_table_reference(name.clone())
        .and_then(|name| context.context_provider().get_table_source(name))
        .and_then(|source| source_as_provider(&source))
        .is_ok_and(|provider| provider.is::<CurrentRows>())
}

fn plan_argument(
    at: usize,
    argument: &FunctionArg,
    context: &mut dyn RelationPlannerContext,
) -> DataFusionResult<Vec<Expr>> {
    let (name, value) = match argument {
        FunctionArg::Named { name, arg: FunctionArgExpr::Expr(value), .. }
        | FunctionArg::ExprNamed {
            name: ast::Expr::Identifier(name),
            arg: FunctionArgExpr::Expr(value),
            ..
        } => (Some(name.value.to_lowercase()), value),
        FunctionArg::Unnamed(FunctionArgExpr::Expr(ast::Expr::BinaryOp {
            left,
            op: ast::BinaryOperator::Eq,
            right,
        })) if let ast::Expr::Identifier(name) = &**left => {
            return Err(Error::invalid(format!(
                "options are named with an arrow; write {name} => {right}"
            ))
            .into());
        }
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => (None, value),
        _ => return Err(Error::invalid(format!("`{argument}` is not a valid argument")).into()),
    };
    let is_table = name.as_deref().map_or(at == 0, |name| name == "table");
    let is_bound = name.as_deref().map_or(at > 0, |name| matches!(name, "from" | "to" | "bound"));
    let parts: &[Ident] = match value {
        ast::Expr::Identifier(name) => std::slice::from_ref(name),
        ast::Expr::CompoundIdentifier(parts) => parts,
        _ => &[],
    };
    let expr = match parts {
        [] => context.sql_to_expr(value.clone(), &DFSchema::empty())?,
        _ if is_bound => {
            let problem = format!(
                "the argument `{value}` is not a constant; quote a branch or tag, as in '{value}'"
            );
            return Err(Error::invalid(problem).into());
        }
        _ if is_table => {
            let parts = parts.iter().map(|part| context.normalize_ident(part.clone()));
            lit(parts
                .map(|part| datafusion::common::utils::quote_identifier(&part).into_owned())
                .join("."))
        }
        _ => lit(parts.iter().map(|part| &part.value).join(".")),
    };
    Ok(name.map(name_for_next).into_iter().chain([expr]).collect())
}
