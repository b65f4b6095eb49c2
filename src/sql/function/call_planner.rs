//! Plans calls of the table functions. DataFusion's own planning refuses named arguments, or under
//! `LATERAL` drops their names, and takes a bare table name for a column.

use std::hash::BuildHasher;

use datafusion::common::{DFSchema, TableReference};
use datafusion::error::Result as DataFusionResult;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, lit};
use datafusion::sql::sqlparser::ast::{
    self, FunctionArg, FunctionArgExpr, Ident, TableFactor, TableVersion, Value,
};
use foldhash::quality::FixedState;
use itertools::Itertools;

use super::arguments::{BOUNDS, CLAUSE, name_for_next};
use crate::model::Error;
use crate::sql::function_names::snowflake_clause;
use crate::sql::marks::Mark;

/// Starts a placeholder that no SQL text can hold, by which a clause names its next argument.
pub(super) const NAMES_NEXT: &str = "name ";

#[derive(Debug)]
pub(crate) struct CallPlanner {
    /// The names that the session has for our functions, each with those of its arguments that are tables.
    pub functions: Vec<(String, &'static [&'static str])>,
}

/// The name of the function that `relation` calls.
pub(super) fn called_name(relation: &TableFactor) -> Option<&str> {
    let (TableFactor::Table { name, args: Some(_), .. } | TableFactor::Function { name, .. }) =
        relation
    else {
        return None;
    };
    Some(&name.0.iter().exactly_one().ok()?.as_ident()?.value)
}

impl RelationPlanner for CallPlanner {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> DataFusionResult<RelationPlanning> {
        let (arguments, alias) = match &relation {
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
            TableFactor::Table { args: Some(arguments), alias, .. } => (&arguments.args, alias),
            TableFactor::Function { args, alias, .. } => (args, alias),
            _ => return Ok(RelationPlanning::Original(Box::new(relation))),
        };
        let called = called_name(&relation);
        let is_called =
            |function: &str| called.is_some_and(|name| name.eq_ignore_ascii_case(function));
        let Some((function, tables)) = self.functions.iter().find(|(name, _)| is_called(name))
        else {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        };
        let exprs: Vec<Expr> = arguments
            .iter()
            .enumerate()
            .map(|(at, argument)| plan_argument(at, argument, tables, context))
            .flatten_ok()
            .try_collect()?;
        // Spark's clauses stand in for their table, so columns are qualified by that.
        let table = exprs
            .first()
            .and_then(|table| table.as_literal()?.try_as_str()?)
            .filter(|_| exprs.contains(&name_for_next(CLAUSE.to_owned())));
        let qualifier = TableReference::bare(
            table.map_or(function.clone(), |name| TableReference::from(name).table().to_owned()),
        );
        // DataFusion tells scans apart by name, and an engine's wrapper hides those that ours have.
        let scan_name = format!("{function} #{:016x}", FixedState::default().hash_one(&exprs));
        let source = context.context_provider().get_table_function_source(function, exprs)?;
        let plan = match source.get_logical_plan() {
            Some(_) => LogicalPlanBuilder::scan(qualifier, source.clone(), None)?,
            None => {
                LogicalPlanBuilder::scan(TableReference::bare(scan_name), source.clone(), None)?
                    .alias(qualifier)?
            }
        };
        let plan = plan.build()?;
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, alias.clone()))))
    }
}

fn is_iceberg_table(name: &ast::ObjectName, context: &dyn RelationPlannerContext) -> bool {
    context
        .object_name_to_table_reference(name.clone())
        .and_then(|name| context.context_provider().get_table_source(name))
        .is_ok_and(|source| !Mark::all_in(&source.schema()).is_empty())
}

/// As in `4120983~1`, which SQL would take for a match with a regular expression.
fn is_unquoted_ancestor(value: &ast::Expr) -> bool {
    let is_number = |part: &ast::Expr| matches!(part, ast::Expr::Value(part) if matches!(part.value, Value::Number(..)));
    matches!(value, ast::Expr::BinaryOp { left, op: ast::BinaryOperator::PGRegexMatch, right }
        if is_number(left) && is_number(right))
}

fn plan_argument(
    at: usize,
    argument: &FunctionArg,
    tables: &[&str],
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
        FunctionArg::Unnamed(FunctionArgExpr::Expr(ast::Expr::Value(value)))
            if let Value::Placeholder(text) = &value.value
                && let Some(name) = text.strip_prefix(NAMES_NEXT) =>
        {
            return Ok(vec![name_for_next(name.to_owned())]);
        }
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => (None, value),
        _ => return Err(Error::invalid(format!("`{argument}` is not a valid argument")).into()),
    };
    let is_table = name.as_deref().map_or(at < tables.len(), |name| tables.contains(&name));
    let is_bound = name.as_deref().map_or(!is_table, |name| BOUNDS.contains(&name));
    let parts: &[Ident] = match value {
        ast::Expr::Identifier(name) => std::slice::from_ref(name),
        ast::Expr::CompoundIdentifier(parts) => parts,
        _ => &[],
    };
    let expr = match parts {
        [] if is_bound && is_unquoted_ancestor(value) => lit(value.to_string().replace(' ', "")),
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
