//! The table and scalar functions, their arguments, and Spark's clauses.

mod arguments;
mod calls;
mod changed_columns;
mod spark_clause;
mod variant;

pub(crate) use calls::CallPlanner;
pub(crate) use changed_columns::changed_columns;
pub(crate) use spark_clause::parse;
pub(crate) use variant::variant_functions;
