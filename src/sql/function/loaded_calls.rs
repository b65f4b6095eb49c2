//! The providers of a statement's calls, made before DataFusion plans it and cannot wait for them.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::logical_expr::Expr;

use crate::sql::function_names::Function;

/// A function with its arguments, among which NULL stands in for each parameter.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct CallKey {
    pub function: Function,
    pub arguments: Vec<Expr>,
    pub has_parameters: bool,
}

/// In the extensions of the state that plans the statement.
#[derive(Debug, Default)]
pub(crate) struct LoadedCalls(pub(super) HashMap<CallKey, Arc<dyn TableProvider>>);
