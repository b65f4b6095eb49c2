//! Bounds that are parameters, as in `changes('orders', $1)`.
//!
//! DataFusion fills in only the parameters that a plan's expressions hold. So the scan has them as
//! the arguments of a filter, which its provider takes out again.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use datafusion::catalog::Session;
use datafusion::common::ScalarValue;
use datafusion::error::Result as DataFusionResult;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use crate::model::{Error, Result};
use crate::request::{Bounds, prepare};

type ReadBounds = dyn Fn(Vec<ScalarValue>) -> Result<Bounds> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Parameters {
    /// Tells the call from those with other constant arguments.
    pub name: String,
    /// The arguments that hold parameters.
    pub arguments: Vec<Expr>,
    /// The call's bounds, from the values of those.
    pub read_bounds: Arc<ReadBounds>,
}

impl Parameters {
    pub(super) fn filter(&self) -> Expr {
        // Volatile, so that it is not folded into a constant.
        let carrier = Carrier(Signature::variadic_any(Volatility::Volatile));
        ScalarUDF::from(carrier).call(self.arguments.clone())
    }

    /// The bounds that a scan's `filters` give.
    pub(super) fn bounds(&self, filters: &[Expr], session: &dyn Session) -> Result<Bounds> {
        let value = |argument: &Expr| match prepare(session, argument, &Arc::new(Schema::empty()))?
            .unalias()
        {
            Expr::Literal(value, _) => Ok(value),
            other => Err(Error::invalid(format!("the bound `{other}` was given no value"))),
        };
        let arguments = filters.iter().find_map(carried).unwrap_or(&self.arguments);
        (self.read_bounds)(arguments.iter().map(value).collect::<Result<_>>()?)
    }
}

/// Whether `filter` only carries a call's parameters.
pub(crate) fn carries_parameters(filter: &Expr) -> bool {
    carried(filter).is_some()
}

fn carried(filter: &Expr) -> Option<&Vec<Expr>> {
    match filter {
        Expr::Alias(alias) => carried(&alias.expr),
        Expr::ScalarFunction(call) if call.func.inner().is::<Carrier>() => Some(&call.args),
        _ => None,
    }
}

impl fmt::Debug for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.arguments).finish()
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Carrier(Signature);

impl ScalarUDFImpl for Carrier {
    fn name(&self) -> &str {
        "with_bounds"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> DataFusionResult<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> DataFusionResult<ColumnarValue> {
        Ok(ColumnarValue::Scalar(true.into()))
    }
}
