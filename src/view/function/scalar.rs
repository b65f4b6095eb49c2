//! The scalar functions that derived plans call.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, Float64Array, LargeBinaryArray};
use arrow::datatypes::{DataType, Int64Type};
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::exact_sum::LongSum;
use crate::exec::row_bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::view) enum Helper {
    /// An exact sum as a double.
    Rounded,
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
            Helper::Rounded => DataType::Float64,
            Helper::Bytes => DataType::LargeBinary,
            Helper::Single => arguments[0].clone(),
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let values = call.args[0].to_array(call.number_rows)?;
        let rounded = |bytes: &[u8]| {
            let mut sum = LongSum::default();
            sum.add_bytes(bytes, 1).map(|()| sum.rounded())
        };
        Ok(ColumnarValue::Array(match self {
            Helper::Rounded => {
                let sums = values.as_binary::<i32>().iter().map(|sum| sum.map(rounded).transpose());
                Arc::new(sums.collect::<Result<Float64Array>>()?)
            }
            Helper::Bytes => sort_bytes(&values)?,
            Helper::Single => {
                let counts = call.args[1].to_array(call.number_rows)?;
                if counts.as_primitive::<Int64Type>().values().iter().any(|count| *count > 1) {
                    return exec_err!("a scalar subquery has more than one row");
                }
                values
            }
        }))
    }
}
