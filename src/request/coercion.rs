//! Settles the types that DataFusion's coercion would choose badly, or not find.

use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::functions::core::coalesce;
use datafusion::functions::core::nvl::NVLFunc;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{Expr, ExprSchemable};

use super::uuids::with_uuid_text;

/// `expr`, which is not yet coerced, with text that stands for a uuid read as one, and with an
/// `ifnull` that keeps the type of its arguments.
pub(crate) fn before_coercion(expr: Expr, columns: &DFSchema) -> Result<Transformed<Expr>> {
    expr.transform_up(|expr| {
        with_uuid_text(expr, columns)?.transform_data(|expr| Ok(exact_ifnull(expr, columns)))
    })
}

/// `ifnull` takes only booleans, integers, floats and text, and casts anything else to one of them.
/// With text among its arguments it is left alone, as in `ifnull(price, 'none')`.
fn exact_ifnull(expr: Expr, columns: &DFSchema) -> Transformed<Expr> {
    let Expr::ScalarFunction(ScalarFunction { func, args }) = &expr else {
        return Transformed::no(expr);
    };
    let is_not_text = |argument: &Expr| argument.get_type(columns).is_ok_and(|t| !t.is_string());
    if !func.inner().is::<NVLFunc>() || !args.iter().all(is_not_text) {
        return Transformed::no(expr);
    }
    let exact = coalesce().call(args.clone());
    if exact.get_type(columns).is_ok() { Transformed::yes(exact) } else { Transformed::no(expr) }
}
