//! Lets timestamps be compared beyond the years 1677 to 2262.
//!
//! DataFusion reads a time in SQL as nanoseconds, and may cast the column to match. Iceberg's
//! microseconds reach the year 9999, which tables use for "no end".

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::{Cast, Expr, ExprSchemable, TryCast, cast};

/// `expr`, which is coerced, with each comparison in microseconds that loses no digit by it.
pub(crate) fn in_microseconds(expr: Expr, columns: &DFSchema) -> Result<Transformed<Expr>> {
    expr.transform_up(|expr| {
        let compares = match &expr {
            Expr::BinaryExpr(binary) => binary.op.negate().is_some(),
            other => matches!(other, Expr::Between(_) | Expr::InList(_)),
        };
        let mut casts_to_time = false;
        if compares {
            expr.apply_children(|operand| {
                casts_to_time |= matches!(operand, Expr::Cast(cast)
                    if matches!(cast.field.data_type(), DataType::Timestamp(..)));
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        if !casts_to_time {
            return Ok(Transformed::no(expr));
        }
        let mut is_lossless = true;
        let narrowed = expr.clone().map_children(|operand| {
            let narrowed = narrow(&operand, columns);
            is_lossless &= narrowed.is_some();
            Ok(narrowed.map_or(Transformed::no(operand), Transformed::yes))
        })?;
        Ok(if is_lossless { narrowed } else { Transformed::no(expr) })
    })
}

/// Whether `expr` casts a constant to nanoseconds that only microseconds can hold.
pub(crate) fn has_far_time(expr: &Expr) -> Result<bool> {
    expr.exists(|expr| Ok(is_far_time(expr)))
}

fn is_far_time(expr: &Expr) -> bool {
    fn constant(expr: &Expr) -> Option<ScalarValue> {
        match expr {
            Expr::Cast(cast) => constant(&cast.expr)?.cast_to(cast.field.data_type()).ok(),
            other => other.as_literal().cloned(),
        }
    }
    let (Expr::Cast(Cast { expr, field }) | Expr::TryCast(TryCast { expr, field })) = expr else {
        return false;
    };
    let nanos @ DataType::Timestamp(TimeUnit::Nanosecond, zone) = field.data_type() else {
        return false;
    };
    let micros = DataType::Timestamp(TimeUnit::Microsecond, zone.clone());
    constant(expr).is_some_and(|time| time.cast_to(nanos).is_err() && time.cast_to(&micros).is_ok())
}

/// `expr` with microseconds for `now()`, and for each cast that loses no digit by it. It must be
/// coerced again.
pub(crate) fn all_in_microseconds(expr: Expr, columns: &DFSchema) -> Result<Transformed<Expr>> {
    let is_nanos = |kind: &DataType| matches!(kind, DataType::Timestamp(TimeUnit::Nanosecond, _));
    expr.transform_up(|expr| {
        let narrowed = match &expr {
            Expr::Cast(time) if is_nanos(time.field.data_type()) => narrow(&expr, columns),
            // It would be NULL.
            Expr::TryCast(time) if is_far_time(&expr) => {
                narrow(&cast(*time.expr.clone(), time.field.data_type().clone()), columns)
            }
            Expr::ScalarFunction(call)
                if call.name() == "now"
                    && let DataType::Timestamp(_, zone) = expr.get_type(columns)? =>
            {
                Some(cast(expr.clone(), DataType::Timestamp(TimeUnit::Microsecond, zone)))
            }
            _ => None,
        };
        Ok(narrowed.map_or(Transformed::no(expr), Transformed::yes))
    })
}

/// A timestamp in microseconds, with the zone that it has, unless it may need nanoseconds.
fn narrow(time: &Expr, columns: &DFSchema) -> Option<Expr> {
    use TimeUnit::{Microsecond, Nanosecond};
    let DataType::Timestamp(unit @ (Microsecond | Nanosecond), zone) =
        time.get_type(columns).ok()?
    else {
        return None;
    };
    let micros = DataType::Timestamp(Microsecond, zone);
    let source = match time {
        Expr::Cast(cast) => match cast.expr.get_type(columns).ok()? {
            DataType::Timestamp(Nanosecond, _) => narrow(&cast.expr, columns),
            DataType::Timestamp(..) | DataType::Date32 | DataType::Null => Some(*cast.expr.clone()),
            _ => cast.expr.as_literal().filter(|text| fits(text)).map(|_| *cast.expr.clone()),
        },
        Expr::Literal(ScalarValue::TimestampNanosecond(nanos, _), _) => {
            nanos.is_none_or(|nanos| nanos % 1000 == 0).then(|| time.clone())
        }
        _ => None,
    };
    match source {
        Some(source) if source.get_type(columns).ok()? == micros => Some(source),
        Some(source) => Some(cast(source, micros)),
        None => (unit == Microsecond).then(|| time.clone()),
    }
}

/// Whether `value` is text whose seconds have at most six decimals that count.
fn fits(value: &ScalarValue) -> bool {
    let Some(Some(text)) = value.try_as_str() else { return false };
    let decimals = text.split_once('.').map_or("", |(_, decimals)| decimals);
    decimals.chars().take_while(char::is_ascii_digit).skip(6).all(|digit| digit == '0')
}
