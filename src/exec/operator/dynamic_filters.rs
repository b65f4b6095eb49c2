//! Filters that a join or a top-k works out while the query runs.
//!
//! Each becomes a conjunct like those of a `WHERE`, so it goes no further down than they may, and
//! cannot change which rows are changes. It only saves work: whoever made it still judges each row.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{Expr, Operator, binary_expr, cast, ident, lit};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, DynamicFilterPhysicalExpr, InListExpr, IsNullExpr,
    Literal,
};
use futures::future::BoxFuture;

use super::exec_spec::ExecSpec;
use crate::model::Result;
use crate::request::{Conjunct, Rule};

/// Plans a feed's window again with more conjuncts, for the partitions that the context asks for.
pub(crate) type Replan = Arc<
    dyn Fn(Vec<Conjunct>, Arc<TaskContext>) -> BoxFuture<'static, Result<Arc<ExecSpec>>>
        + Send
        + Sync,
>;

#[derive(Clone)]
pub(super) struct DynamicFilters {
    pub filters: Vec<Arc<dyn PhysicalExpr>>,
    pub replan: Replan,
}

impl DynamicFilters {
    /// What the filters demand now of rows in `schema`.
    pub fn conjuncts(&self, schema: &Schema) -> Vec<Conjunct> {
        let conditions = self.filters.iter().filter_map(|filter| implied(filter, schema));
        // A join may match NULL keys, which its filter leaves out.
        conditions.map(|expr| Conjunct { expr: expr.is_not_false(), rule: Rule::Plain }).collect()
    }
}

impl fmt::Debug for DynamicFilters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.filters).finish()
    }
}

/// A condition that is false only where `filter` is not true. `None` if there is no useful one.
fn implied(filter: &Arc<dyn PhysicalExpr>, schema: &Schema) -> Option<Expr> {
    if let Some(dynamic) = filter.downcast_ref::<DynamicFilterPhysicalExpr>() {
        return implied(&dynamic.current().ok()?, schema);
    }
    if let Some(binary) = filter.downcast_ref::<BinaryExpr>() {
        let (left, right) = (binary.left(), binary.right());
        return match *binary.op() {
            Operator::And => {
                implied(left, schema).into_iter().chain(implied(right, schema)).reduce(Expr::and)
            }
            Operator::Or => Some(implied(left, schema)?.or(implied(right, schema)?)),
            op @ (Operator::Eq | Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq) => {
                Some(binary_expr(column(left, schema)?, op, constant(right)?))
            }
            _ => None,
        };
    }
    if let Some(list) = filter.downcast_ref::<InListExpr>().filter(|list| !list.negated()) {
        let items = list.list().iter().map(constant).collect::<Option<_>>()?;
        return Some(column(list.expr(), schema)?.in_list(items, false));
    }
    // A partitioned join has a branch for each of its partitions.
    if let Some(case) = filter.downcast_ref::<CaseExpr>() {
        let branches = case.when_then_expr().iter().map(|(_, then)| then).chain(case.else_expr());
        let branches = branches.map(|branch| implied(branch, schema)).collect::<Option<Vec<_>>>();
        return branches?.into_iter().reduce(Expr::or);
    }
    if let Some(test) = filter.downcast_ref::<IsNullExpr>() {
        return Some(column(test.arg(), schema)?.is_null());
    }
    constant(filter).filter(|constant| *constant == lit(false))
}

/// A column, or a cast of one that cannot fail. Floats are left out, since DataFusion's bounds and
/// its joins need not agree on NaN and -0.0.
fn column(expr: &Arc<dyn PhysicalExpr>, schema: &Schema) -> Option<Expr> {
    let has_one_order = |kind: &DataType| !kind.is_floating() && !kind.is_nested();
    if !has_one_order(&expr.data_type(schema).ok()?) {
        return None;
    }
    if let Some(widening) = expr.downcast_ref::<CastExpr>() {
        let (from, to) = (widening.expr().data_type(schema).ok()?, widening.cast_type());
        let cannot_fail = widening.is_bigger_cast(&from) || (from.is_string() && to.is_string());
        return Some(cast(column(widening.expr(), schema).filter(|_| cannot_fail)?, to.clone()));
    }
    Some(ident(schema.fields().get(expr.downcast_ref::<Column>()?.index())?.name()))
}

fn constant(expr: &Arc<dyn PhysicalExpr>) -> Option<Expr> {
    let value = expr.downcast_ref::<Literal>()?.value();
    (!value.is_null()).then(|| lit(value.clone()))
}
