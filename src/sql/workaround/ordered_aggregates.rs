//! Keeps `array_agg` and `string_agg` in the direction of their `ORDER BY`.
//!
//! Where the input is sorted the other way, as a feed is for `_change_ordinal DESC`, DataFusion runs
//! them backwards. It then merges partial results against keys that it has not turned round:
//! <https://github.com/apache/datafusion/pull/22597>. Over a window it never turns the result round.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::functions_aggregate::array_agg::array_agg_udaf;
use datafusion::functions_aggregate::string_agg::string_agg_udaf;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, LogicalPlan, Signature,
    WindowFunctionDefinition,
};
use datafusion::optimizer::OptimizerConfig;

pub(super) fn keep_direction(
    plan: LogicalPlan,
    _: &dyn OptimizerConfig,
) -> Result<Transformed<LogicalPlan>> {
    if !matches!(plan, LogicalPlan::Aggregate(_) | LogicalPlan::Window(_)) {
        return Ok(Transformed::no(plan));
    }
    let replace = |mut expr: Expr| {
        let function = match &mut expr {
            Expr::AggregateFunction(call) if !call.params.order_by.is_empty() => &mut call.func,
            Expr::WindowFunction(call) if !call.params.order_by.is_empty() => match &mut call.fun {
                WindowFunctionDefinition::AggregateUDF(function) => function,
                WindowFunctionDefinition::WindowUDF(_) => return Ok(Transformed::no(expr)),
            },
            _ => return Ok(Transformed::no(expr)),
        };
        // A session may have a function of its own by that name.
        let Some(own) = Irreversible::named(function.name()).filter(|own| own.0 == *function)
        else {
            return Ok(Transformed::no(expr));
        };
        *function = Arc::new(own.into());
        Ok(Transformed::yes(expr))
    };
    plan.map_expressions(|expr| expr.transform_up(replace))
}

/// One of the two functions, without the offer to run backwards. It sorts each group's values itself.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Irreversible(Arc<AggregateUDF>);

impl Irreversible {
    pub fn named(name: &str) -> Option<Self> {
        [array_agg_udaf(), string_agg_udaf()].into_iter().find(|own| own.name() == name).map(Self)
    }
}

impl AggregateUDFImpl for Irreversible {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.0.return_type(arguments)
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.0.state_fields(call)
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.0.accumulator(call)
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Beneficial
    }

    fn with_beneficial_ordering(
        self: Arc<Self>,
        _: bool,
    ) -> Result<Option<Arc<dyn AggregateUDFImpl>>> {
        Ok(Some(self))
    }
}
