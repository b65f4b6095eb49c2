//! The scalar functions that derived plans call.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, Float64Array, LargeBinaryArray};
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use itertools::izip;

use super::exact_sum::LongSum;
use crate::exec::row_bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::view) enum Helper {
    /// An exact sum as a double.
    Rounded,
    /// Of an exact sum, the exact sum of squares and the count: the variance times that count squared.
    Spread,
    /// A double's square root. The session need not have `sqrt`.
    Root,
    /// Bytes by which a value of any type can be sorted.
    Bytes,
    /// The value of a scalar subquery, given its count of rows.
    Single,
}

impl Helper {
    pub fn of(self, arguments: impl Into<Vec<Expr>>) -> Expr {
        ScalarUDF::from(self).call(arguments.into())
    }
}

pub(super) fn sort_bytes(values: &ArrayRef) -> Result<ArrayRef> {
    let rows = row_bytes(std::slice::from_ref(values))?;
    Ok(Arc::new(LargeBinaryArray::from_iter_values(rows.iter().map(|row| row.data()))))
}

impl ScalarUDFImpl for Helper {
    fn name(&self) -> &str {
        match self {
            Helper::Rounded => "rounded_sum",
            Helper::Spread => "spread",
            Helper::Root => "square_root",
            Helper::Bytes => "sort_bytes",
            Helper::Single => "single_value",
        }
    }

    fn signature(&self) -> &Signature {
        static ANY: LazyLock<Signature> =
            LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));
        &ANY
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(match self {
            Helper::Rounded | Helper::Spread | Helper::Root => DataType::Float64,
            Helper::Bytes => DataType::LargeBinary,
            Helper::Single => arguments[0].clone(),
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let argument = |at: usize| call.args[at].to_array(call.number_rows);
        let values = argument(0)?;
        let rounded = |bytes| LongSum::from_bytes(bytes).map(LongSum::rounded);
        Ok(ColumnarValue::Array(match self {
            Helper::Rounded => {
                let sums = values.as_binary::<i32>().iter().map(|sum| sum.map(rounded).transpose());
                Arc::new(sums.collect::<Result<Float64Array>>()?)
            }
            Helper::Spread => {
                let (squares, counts) = (argument(1)?, argument(2)?);
                let (sums, squares) = (values.as_binary::<i32>(), squares.as_binary::<i32>());
                let spread = |((sum, squares), count)| {
                    Ok(LongSum::spread(
                        count,
                        LongSum::from_bytes(sum)?,
                        LongSum::from_bytes(squares)?,
                    ))
                };
                let spreads = izip!(sums, squares, counts.as_primitive::<Int64Type>()).map(
                    |(sum, squares, count)| sum.zip(squares).zip(count).map(spread).transpose(),
                );
                Arc::new(spreads.collect::<Result<Float64Array>>()?)
            }
            Helper::Root => {
                Arc::new(values.as_primitive::<Float64Type>().unary::<_, Float64Type>(f64::sqrt))
            }
            Helper::Bytes => sort_bytes(&values)?,
            Helper::Single => {
                let counts = argument(1)?;
                if counts.as_primitive::<Int64Type>().values().iter().any(|count| *count > 1) {
                    return exec_err!("a scalar subquery has more than one row");
                }
                values
            }
        }))
    }
}
