//! The table and scalar functions, their arguments, and Spark's clauses.

mod arguments;
mod call;
mod call_planner;
mod changed_columns;
mod loaded_calls;
mod renamed;
mod spark_clause;
mod table_function;
mod variant;

use std::sync::Arc;

pub(crate) use call_planner::CallPlanner;
use datafusion::logical_expr::ScalarUDF;
pub(crate) use renamed::renamed;
pub(crate) use spark_clause::parse;
pub(crate) use table_function::{TableFunction, load_calls};

/// Those of this crate.
pub(crate) fn scalar_functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    variant::variant_functions().chain([Arc::new(changed_columns::changed_columns())])
}
