//! Lets a uuid meet text: the text is read as a uuid, and a cast gives the text that we print.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, FixedSizeBinaryArray, StringArray};
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::expr::{InSubquery, SetComparison};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlanBuilder, Operator, ScalarUDF, Volatility,
    create_udf, lit,
};
use itertools::Itertools;
use uuid::Uuid;

use crate::model::{Error, printable};

const UUID: DataType = DataType::FixedSizeBinary(16);

static FROM_TEXT: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| {
    function("iceberg_changes_uuid", DataType::Utf8, UUID, |texts| {
        let texts = texts.as_string::<i32>().iter();
        let uuids: Vec<_> = texts.map(|text| text.map(parse).transpose()).try_collect()?;
        Ok(Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(uuids.into_iter(), 16)?))
    })
});

static TO_TEXT: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| {
    function("iceberg_changes_uuid_text", UUID, DataType::Utf8, |uuids| {
        let text = |bytes: Option<&[u8]>| Some(Uuid::from_slice(bytes?).ok()?.to_string());
        Ok(Arc::new(uuids.as_fixed_size_binary().iter().map(text).collect::<StringArray>()))
    })
});

/// What the rewritten expressions call.
pub(crate) fn uuid_functions() -> [Arc<ScalarUDF>; 2] {
    [FROM_TEXT.clone(), TO_TEXT.clone()]
}

fn function(
    name: &str,
    from: DataType,
    to: DataType,
    convert: fn(&ArrayRef) -> Result<ArrayRef>,
) -> Arc<ScalarUDF> {
    let call = move |arguments: &[ColumnarValue]| {
        let [values] = &ColumnarValue::values_to_arrays(arguments)?[..] else {
            return Err(Error::bug("a uuid's conversion has one argument").into());
        };
        convert(values).map(ColumnarValue::Array)
    };
    Arc::new(create_udf(name, vec![from], to, Volatility::Immutable, Arc::new(call)))
}

fn parse(text: &str) -> Result<Uuid> {
    Uuid::try_parse(text).map_err(|_| {
        let shown = printable(&text.chars().take(50).collect::<String>());
        Error::invalid(format!("'{shown}' is compared with a uuid, and is none")).into()
    })
}

/// `expr` as a uuid, if it is text. A literal is read at once, so that it can rule out files.
pub(crate) fn as_uuid(expr: Expr, columns: &DFSchema) -> Result<Transformed<Expr>> {
    if let Some(text) = expr.as_literal().and_then(ScalarValue::try_as_str) {
        let bytes = text.map(parse).transpose()?.map(|uuid| uuid.as_bytes().to_vec());
        return Ok(Transformed::yes(lit(ScalarValue::FixedSizeBinary(16, bytes))));
    }
    if expr.get_type(columns).is_ok_and(|kind| kind.is_string()) {
        return Ok(Transformed::yes(FROM_TEXT.call(vec![expr])));
    }
    Ok(Transformed::no(expr))
}

/// Rewrites the top of `expr` only.
pub(super) fn with_uuid_text(mut expr: Expr, columns: &DFSchema) -> Result<Transformed<Expr>> {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    let is_uuid = |expr: &Expr| expr.get_type(columns).is_ok_and(|kind| kind == UUID);
    let to_text = |uuid: &mut Box<Expr>| **uuid = TO_TEXT.call(vec![std::mem::take(uuid)]);
    match &mut expr {
        Expr::BinaryExpr(binary)
            if matches!(
                binary.op,
                Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom
            ) => {}
        Expr::Between(_) | Expr::InList(_) => {}
        Expr::ScalarFunction(call) if matches!(call.name(), "coalesce" | "nvl" | "nullif") => {}
        Expr::Cast(cast) if cast.field.data_type().is_string() && is_uuid(&cast.expr) => {
            to_text(&mut cast.expr);
            return Ok(Transformed::yes(expr));
        }
        Expr::Like(like) if is_uuid(&like.expr) => {
            to_text(&mut like.expr);
            return Ok(Transformed::yes(expr));
        }
        Expr::Case(case) if case.expr.as_deref().is_some_and(is_uuid) => {
            for (when, _) in &mut case.when_then_expr {
                **when = as_uuid(std::mem::take(when), columns)?.data;
            }
            return Ok(Transformed::yes(expr));
        }
        Expr::InSubquery(InSubquery { expr: value, subquery, .. })
        | Expr::SetComparison(SetComparison { expr: value, subquery, .. }) => {
            let rows = subquery.subquery.clone();
            match rows.schema().iter().next() {
                Some((_, field)) if *field.data_type() == UUID => {
                    return expr.map_children(|value| as_uuid(value, columns));
                }
                Some((table, field)) if field.data_type().is_string() && is_uuid(value) => {
                    let uuids = FROM_TEXT.call(vec![Expr::Column(Column::from((table, field)))]);
                    let uuids = LogicalPlanBuilder::from(rows.clone()).project([uuids])?;
                    subquery.subquery = Arc::new(uuids.build()?);
                    return Ok(Transformed::yes(expr));
                }
                _ => return Ok(Transformed::no(expr)),
            }
        }
        _ => return Ok(Transformed::no(expr)),
    }
    let mut has_uuid = false;
    expr.apply_children(|operand| {
        has_uuid |= is_uuid(operand);
        Ok(TreeNodeRecursion::Continue)
    })?;
    if !has_uuid {
        return Ok(Transformed::no(expr));
    }
    expr.map_children(|operand| as_uuid(operand, columns))
}
