//! Rebuilds a session's state, which is the only way to place rules in it, and loses nothing.
//!
//! DataFusion's builder registers the functions again in hash order, so that one may take back an
//! alias that a user had overridden. It also forgets the prepared statements.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::catalog::MemoryCatalogProviderList;
use datafusion::common::ScalarValue;
use datafusion::common::metadata::FieldMetadata;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{Execute, Expr, LogicalPlan, Prepare, Statement, cast};
use datafusion::prelude::SessionContext;
use futures::FutureExt;
use itertools::Itertools;

use crate::model::Error;

/// `old` after `change`, which may add the scalar functions `added`.
pub(super) fn rebuilt(
    old: &SessionState,
    added: &[String],
    change: impl FnOnce(SessionStateBuilder) -> SessionStateBuilder,
) -> Result<SessionState> {
    let builder = SessionStateBuilder::new_from_existing(old.clone());
    let mut builder = change(builder.with_session_id(old.session_id().to_owned()));
    // A session that has dropped its default catalog does not get it back.
    let config = builder.config().get_or_insert_default();
    config.options_mut().catalog.create_default_catalog_and_schema = false;
    let mut new = builder.build();

    use SessionState as S;
    restore(old, &mut new, added, S::scalar_functions, S::register_udf, S::deregister_udf)?;
    restore(old, &mut new, &[], S::aggregate_functions, S::register_udaf, S::deregister_udaf)?;
    restore(old, &mut new, &[], S::window_functions, S::register_udwf, S::deregister_udwf)?;
    let (add, remove) = (S::register_higher_order_function, S::deregister_higher_order_function);
    restore(old, &mut new, &[], S::higher_order_functions, add, remove)?;
    with_prepared_statements(old, new)
}

type Replaced<F> = Result<Option<Arc<F>>>;

/// Gives each name of one kind of function in `new` the meaning that it has in `old`.
fn restore<F>(
    old: &SessionState,
    new: &mut SessionState,
    added: &[String],
    functions: fn(&SessionState) -> &HashMap<String, Arc<F>>,
    add: fn(&mut SessionState, Arc<F>) -> Replaced<F>,
    remove: fn(&mut SessionState, &str) -> Replaced<F>,
) -> Result<()> {
    // A function takes all its aliases along, and so may undo the last round's work for another.
    const ROUNDS: usize = 8;
    for _ in 0..ROUNDS {
        let is_back = |name: &&String| !functions(old).contains_key(*name) && !added.contains(name);
        for name in functions(new).keys().filter(is_back).cloned().collect_vec() {
            remove(new, &name)?;
        }
        let is_lost = |(name, function): &(&String, &Arc<F>)| {
            functions(new).get(*name).is_none_or(|now| !Arc::ptr_eq(now, function))
        };
        for (_, function) in functions(old).iter().filter(is_lost).collect_vec() {
            add(new, function.clone())?;
        }
    }
    Ok(())
}

/// Marks a value that stands for the parameter of this name.
const PARAMETER: &str = "iceberg_changes_parameter";

/// A state tells the names of its prepared statements only in its `Debug`, and gives a plan only to
/// `EXECUTE`. So each is executed with marked values, which are then made parameters again.
fn with_prepared_statements(old: &SessionState, new: SessionState) -> Result<SessionState> {
    let mut without_tables = old.clone();
    without_tables.register_catalog_list(Arc::new(MemoryCatalogProviderList::new()));
    let text = format!("{without_tables:?}");
    let pieces = text.split(": PreparedPlan {").collect_vec();
    if pieces.len() == 1 {
        return Ok(new);
    }
    let (old, new) = (SessionContext::from(without_tables), SessionContext::from(new));
    // Their plans are optimized already.
    let rules = new.state().optimizers().to_vec();
    for rule in &rules {
        new.remove_optimizer_rule(rule.name());
    }
    for (before, description) in pieces.into_iter().tuple_windows() {
        let start = before.rfind("{\"").max(before.rfind(" \"")).map_or(0, |at| at + 1);
        let lost = || Error::invalid("a prepared statement would be lost; register before PREPARE");
        let name: String = serde_json::from_str(&before[start..]).map_err(|_| lost())?;
        let numbers =
            description.split("id: \"$").filter_map(|rest| rest.split('"').next()?.parse().ok());
        let declared = description.split(", plan: ").next().unwrap_or_default().matches("Field {");
        let most = numbers.max().unwrap_or(0).max(declared.count());
        let plan =
            (0..=most).find_map(|count| run(&old, execute(&name, count)).ok()).ok_or_else(lost)?;
        let input = Arc::new(with_parameters(plan)?);
        run(&new, Statement::Prepare(Prepare { name, fields: vec![], input }))?;
    }
    rules.into_iter().for_each(|rule| new.add_optimizer_rule(rule));
    Ok(new.state_ref().read().clone())
}

fn execute(name: &str, parameters: usize) -> Statement {
    let marked = |number| {
        let mark = BTreeMap::from([(PARAMETER.to_owned(), format!("${number}"))]);
        Expr::Literal(ScalarValue::Null, Some(FieldMetadata::from(mark)))
    };
    Statement::Execute(Execute {
        name: name.to_owned(),
        parameters: (1..=parameters).map(marked).collect(),
    })
}

/// Neither `PREPARE` nor `EXECUTE` waits for anything.
fn run(ctx: &SessionContext, statement: Statement) -> Result<LogicalPlan> {
    let frame = ctx.execute_logical_plan(LogicalPlan::Statement(statement)).now_or_never();
    Ok(frame
        .ok_or_else(|| Error::bug("a prepared statement had to wait"))??
        .into_unoptimized_plan())
}

fn with_parameters(plan: LogicalPlan) -> Result<LogicalPlan> {
    let parameter = |expr: Expr| match &expr {
        Expr::Literal(value, Some(metadata)) if let Some(id) = metadata.inner().get(PARAMETER) => {
            let parameter = Expr::Placeholder(Placeholder::new_with_field(id.clone(), None));
            Ok(Transformed::yes(match value.data_type() {
                DataType::Null => parameter,
                declared => cast(parameter, declared),
            }))
        }
        _ => Ok(Transformed::no(expr)),
    };
    let restored = plan.transform_up_with_subqueries(|plan| {
        plan.map_expressions(|expr| expr.transform_up(parameter))?
            .map_data(LogicalPlan::recompute_schema)
    });
    Ok(restored?.data)
}
