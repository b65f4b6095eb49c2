//! The table functions as DataFusion calls them, which is synchronously.

use std::any::Any;
use std::hash::BuildHasher;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::catalog::{
    MemoryCatalogProviderList, TableFunctionArgs, TableFunctionImpl, TableProvider,
};
use datafusion::common::ScalarValue;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, lit};
use datafusion::sql::parser::{CopyToSource, CopyToStatement, Statement};
use datafusion::sql::sqlparser::ast::{SetExpr, TableFactor, Visit, Visitor};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use foldhash::quality::FixedState;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;

use super::arguments::check_only_bounds_are_parameters;
use super::call::Call;
use super::call_planner::called_name;
use super::loaded_calls::{CallKey, LoadedCalls};
use crate::model::{Error, Result};
use crate::request::has_parameter;
use crate::sql::access::hook_of;
use crate::sql::function_names::Function;
use crate::sql::provider::{Parameters, QueryTables, with_origin};
use crate::sql::resolve::wait_for;

#[derive(Debug)]
pub(crate) struct TableFunction {
    pub function: Function,
    /// Whether it was installed with an access hook, which it must not run without.
    pub needs_hook: bool,
}

/// In a state's extensions, it makes the functions note their calls instead of answering them.
#[derive(Default)]
struct NotedCalls(Mutex<Vec<CallKey>>);

impl TableFunction {
    pub fn of(function: &Arc<dyn TableFunctionImpl>) -> Option<&Self> {
        (function.as_ref() as &dyn Any).downcast_ref()
    }

    pub fn check_hook(&self, state: &SessionState) -> Result<()> {
        if self.needs_hook && hook_of(state).is_none() {
            return Err(Error::invalid(
                "the session's config has lost its access hook; install the extension after \
                 `with_config`, or call `ChangesExtension::configure` on the new config",
            ));
        }
        Ok(())
    }

    fn call(&self, arguments: &[Expr], state: &SessionState) -> Result<Arc<dyn TableProvider>> {
        self.check_hook(state)?;
        check_only_bounds_are_parameters(self.function.tables(), arguments)?;
        let key = self.key(arguments, |_| None);
        if let Some(noted) = state.config().get_extension::<NotedCalls>() {
            noted.0.lock().push(key);
            return Err(Error::bug("a call was only noted"));
        }
        let loaded = state.config().get_extension::<LoadedCalls>();
        let provider = match loaded.and_then(|loaded| loaded.0.get(&key).cloned()) {
            Some(provider) => provider,
            None => wait_for(Call::parse(&key)?.provider(state, &QueryTables::planning()))?,
        };
        if !key.has_parameters {
            return Ok(provider);
        }
        let parameters = self.parameters(arguments.to_vec());
        let provider =
            with_origin(provider.as_ref(), |origin| origin.parameters = Some(parameters));
        provider.ok_or_else(|| Error::bug("a call gave another's provider"))
    }

    /// `value_of` gives the value of the n-th argument that holds a parameter, if that is known.
    fn key(&self, arguments: &[Expr], value_of: impl Fn(usize) -> Option<ScalarValue>) -> CallKey {
        let (mut seen, mut has_parameters) = (0, false);
        let constant = |argument: &Expr| {
            if !has_parameter(argument) {
                return argument.clone();
            }
            let value = value_of(seen);
            (seen, has_parameters) = (seen + 1, has_parameters || value.is_none());
            lit(value.unwrap_or(ScalarValue::Null))
        };
        let arguments = arguments.iter().map(constant).collect();
        CallKey { function: self.function, arguments, has_parameters }
    }

    fn parameters(&self, all: Vec<Expr>) -> Parameters {
        let function = Self { needs_hook: false, ..*self };
        Parameters {
            name: format!(" #{:016x}", FixedState::default().hash_one(&all)),
            arguments: all.iter().filter(|argument| has_parameter(argument)).cloned().collect(),
            read_bounds: Arc::new(move |values| {
                Ok(Call::parse(&function.key(&all, |at| values.get(at).cloned()))?.bounds)
            }),
        }
    }
}

impl TableFunctionImpl for TableFunction {
    fn call_with_args(&self, call: TableFunctionArgs) -> DataFusionResult<Arc<dyn TableProvider>> {
        let state = call.session().as_any().downcast_ref::<SessionState>();
        let state = state.ok_or_else(|| {
            Error::invalid("the change functions need DataFusion's own SessionState")
        })?;
        Ok(self.call(call.exprs(), state)?)
    }
}

/// Makes the provider of each call of our functions in `statement`, in this task.
pub(crate) async fn load_calls(
    state: &SessionState,
    statement: &Statement,
    tables: &QueryTables,
) -> Result<LoadedCalls> {
    const LOADS_AT_ONCE: usize = 16;
    let mut loads = Vec::new();
    for key in calls_in(state, statement).await? {
        let call = Call::parse(&key)?;
        loads.push(
            async move { call.provider(state, tables).await.map(|provider| (key, provider)) },
        );
    }
    stream::iter(loads).buffered(LOADS_AT_ONCE).try_collect().await.map(LoadedCalls)
}

/// Only DataFusion can work out a call's arguments, so it plans each call as a query of its own.
async fn calls_in(state: &SessionState, statement: &Statement) -> Result<Vec<CallKey>> {
    let mut calls = CallFinder { state, found: vec![] };
    calls.search(statement);
    if calls.found.is_empty() {
        return Ok(vec![]);
    }
    let (mut noting, noted) = (state.clone(), Arc::<NotedCalls>::default());
    noting.config_mut().set_extension(noted.clone());
    noting.register_catalog_list(Arc::new(MemoryCatalogProviderList::new()));
    let template = Parser::new(&GenericDialect).try_with_sql("SELECT 1 FROM t");
    let template = template.and_then(|mut parser| parser.parse_query());
    let template = template.map_err(|error| Error::bug(error.to_string()))?;
    for call in calls.found {
        let mut query = template.clone();
        if let SetExpr::Select(select) = &mut *query.body {
            select.from.iter_mut().for_each(|from| from.relation = call.clone());
        }
        let query = datafusion::sql::sqlparser::ast::Statement::Query(query);
        // It fails once the call is noted. Planning the statement reports any earlier failure.
        noting.statement_to_plan(Statement::Statement(Box::new(query))).await.ok();
    }
    Ok(std::mem::take(&mut *noted.0.lock()).into_iter().unique().collect())
}

struct CallFinder<'a> {
    state: &'a SessionState,
    found: Vec<TableFactor>,
}

impl CallFinder<'_> {
    fn search(&mut self, statement: &Statement) {
        let _ = match statement {
            Statement::Explain(explain) => return self.search(&explain.statement),
            Statement::Statement(statement) => statement.visit(self),
            Statement::CopyTo(CopyToStatement { source: CopyToSource::Query(query), .. }) => {
                query.visit(self)
            }
            _ => return,
        };
    }
}

impl Visitor for CallFinder<'_> {
    type Break = ();

    fn pre_visit_table_factor(&mut self, relation: &TableFactor) -> ControlFlow<()> {
        let mut functions = self.state.table_functions().iter();
        let is_ours = called_name(relation).is_some_and(|called| {
            functions.any(|(name, function)| {
                name.eq_ignore_ascii_case(called)
                    && TableFunction::of(function.function()).is_some()
            })
        });
        self.found.extend(is_ours.then(|| relation.clone()));
        ControlFlow::Continue(())
    }
}
