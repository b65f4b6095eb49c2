//! Lets a map, or a value with one inside, be the key of a join or a group, and so be in a set
//! operation or a `DISTINCT`.
//!
//! Arrow 58 has no row format for maps, and a join asks for the least and greatest of its keys. No
//! report of either is known. Here the key is the value's bytes under the feed's own equality.

use std::sync::Arc;

use arrow::array::{Array, BinaryArray};
use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::first_value;
use datafusion::logical_expr::{
    Aggregate, ColumnarValue, Expr, ExprSchemable, Join, LogicalPlan, LogicalPlanBuilder,
    ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, ident,
};
use datafusion::optimizer::OptimizerConfig;
use itertools::Itertools;

use crate::exec::comparable;

pub(super) fn encode(
    plan: LogicalPlan,
    _: &dyn OptimizerConfig,
) -> Result<Transformed<LogicalPlan>> {
    match plan {
        LogicalPlan::Join(join)
            if join.on.iter().any(|(key, _)| has_map(key, join.left.schema())) =>
        {
            let encoded = |(left, right)| {
                (as_key(left, join.left.schema()), as_key(right, join.right.schema()))
            };
            let on = join.on.iter().cloned().map(encoded).collect();
            Ok(Transformed::yes(LogicalPlan::Join(Join { on, ..join })))
        }
        LogicalPlan::Aggregate(groups)
            if groups.group_expr.iter().any(|key| has_map(key, groups.input.schema())) =>
        {
            group_by_bytes(groups).map(Transformed::yes)
        }
        other => Ok(Transformed::no(other)),
    }
}

/// Groups by each map's bytes, and gives any one of the group's maps.
fn group_by_bytes(aggregate: Aggregate) -> Result<LogicalPlan> {
    let Aggregate { input, mut group_expr, mut aggr_expr, schema, .. } = aggregate;
    let mut columns = schema.columns().into_iter().map(Expr::Column).collect_vec();
    for (at, key) in group_expr.iter_mut().enumerate() {
        if has_map(key, input.schema()) {
            let (map, name) = (key.clone().unalias(), format!("__iceberg_changes_map_{at}"));
            aggr_expr.push(first_value(map.clone(), vec![]).alias(&name));
            *key = function().call(vec![map]).alias(format!("{name}_bytes"));
            let (table, field) = schema.qualified_field(at);
            columns[at] = ident(name).alias_qualified(table.cloned(), field.name());
        }
    }
    let grouped = LogicalPlan::Aggregate(Aggregate::try_new(input, group_expr, aggr_expr)?);
    LogicalPlanBuilder::from(grouped).project(columns)?.build()
}

/// What DataFusion can hash and sort in place of `expr`.
pub(super) fn as_key(expr: Expr, columns: &DFSchema) -> Expr {
    if has_map(&expr, columns) { function().call(vec![expr]) } else { expr }
}

fn has_map(expr: &Expr, columns: &DFSchema) -> bool {
    fn within(kind: &DataType) -> bool {
        match kind {
            DataType::Map(..) => true,
            DataType::Struct(fields) => fields.iter().any(|field| within(field.data_type())),
            DataType::List(item) => within(item.data_type()),
            _ => false,
        }
    }
    expr.get_type(columns).is_ok_and(|kind| within(&kind))
}

pub(super) fn function() -> Arc<ScalarUDF> {
    Arc::new(MapBytes(Signature::any(1, Volatility::Immutable)).into())
}

/// NULL for NULL, so that a join treats it as it would any other key.
#[derive(Debug, PartialEq, Eq, Hash)]
struct MapBytes(Signature);

impl ScalarUDFImpl for MapBytes {
    fn name(&self) -> &str {
        "iceberg_changes_map_bytes"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Binary)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let values = ColumnarValue::values_to_arrays(&call.args)?;
        let (offsets, bytes, _) = comparable(&values)?.try_into_binary()?.into_parts();
        let nulls = values.first().and_then(|values| values.logical_nulls());
        Ok(ColumnarValue::Array(Arc::new(BinaryArray::try_new(offsets, bytes, nulls)?)))
    }
}
