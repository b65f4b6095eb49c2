//! Apply order, as sort keys that DataFusion can match with an `ORDER BY`.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::Schema;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, Literal, in_list, lit};
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr};
use itertools::Itertools;

use crate::model::{ChangeType, Dialect, Label, Output, Pairing, Result, Shape};

const ADDING_EVENTS: [&str; 2] = ["insert", "update"];

fn adding_labels(dialect: Dialect) -> [&'static str; 2] {
    [ChangeType::Insert, ChangeType::UpdateAfter].map(|change| change.name(dialect))
}

/// The keys that rows in apply order are sorted by, as far as `projection` has their columns.
/// `schema` is the projected one, and `versions_grow` says that sequence numbers tell steps apart.
pub(crate) fn apply_order(
    output: &Output,
    projection: &[usize],
    schema: &Schema,
    versions_grow: bool,
) -> Result<Vec<PhysicalSortExpr>> {
    let column = |label| -> Option<Arc<dyn PhysicalExpr>> {
        let at = projection.iter().position(|at| Some(*at) == output.position(label))?;
        Some(Arc::new(Column::new(schema.field(at).name(), at)))
    };
    let step = column(Label::Ordinal).or(column(Label::Version).filter(|_| versions_grow));
    let phase = match column(Label::ChangeType) {
        Some(label) if output.pairing != Pairing::None => {
            let adding = match output.shape {
                Shape::Rows => adding_labels(output.dialect),
                Shape::Events => ADDING_EVENTS,
            };
            Some(in_list(label, adding.map(lit).into(), &false, schema)?)
        }
        label => label,
    };
    let options = SortOptions { descending: false, nulls_first: false };
    let keys = [step, phase].into_iter().while_some();
    Ok(keys.map(|key| PhysicalSortExpr::new(key, options)).collect())
}

/// `key` as [`apply_order`] spells it, if it is `label = 'INSERT' OR label = 'UPDATE_AFTER'`.
///
/// DataFusion turns a short `IN` list into that, and never takes an `OR` of equalities for sorted.
pub(crate) fn as_phase_key(
    key: &Arc<dyn PhysicalExpr>,
    schema: &Schema,
) -> Option<Arc<dyn PhysicalExpr>> {
    fn binary(expr: &Arc<dyn PhysicalExpr>, op: Operator) -> Option<&BinaryExpr> {
        expr.downcast_ref::<BinaryExpr>().filter(|binary| *binary.op() == op)
    }
    fn text(equality: &BinaryExpr) -> Option<&str> {
        equality.right().downcast_ref::<Literal>()?.value().try_as_str()?
    }
    let either = binary(key, Operator::Or)?;
    let (one, other) =
        (binary(either.left(), Operator::Eq)?, binary(either.right(), Operator::Eq)?);
    if one.left().downcast_ref::<Column>()? != other.left().downcast_ref::<Column>()? {
        return None;
    }
    let named = [text(one)?, text(other)?];
    let known = [adding_labels(Dialect::Iceberg), adding_labels(Dialect::Spark), ADDING_EVENTS];
    let adding =
        known.into_iter().find(|labels| labels.iter().all(|label| named.contains(label)))?;
    in_list(one.left().clone(), adding.map(lit).into(), &false, schema).ok()
}
