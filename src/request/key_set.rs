//! `column IN (…)` for more values than an expression should spell out.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::{BooleanBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, InListExpr};
use itertools::Itertools;

use crate::model::{Error, Value};

/// A test of one column that statistics can judge.
#[derive(Clone, Debug)]
pub(crate) struct KeySet {
    /// Not NULL.
    pub values: ArrayRef,
    /// A hint lets files and pages be skipped, and passes all rows of the others.
    pub is_hint: bool,
    /// `values` in order, if a table's column can have their type.
    pub(super) literals: Option<Arc<[Value]>>,
    test: Arc<Test>,
}

#[derive(Debug)]
enum Test {
    Bitmap(Bitmap),
    /// Of the one column of this schema.
    List(InListExpr, SchemaRef),
}

impl KeySet {
    pub fn new(values: ArrayRef) -> Result<Self> {
        let test = match Bitmap::of(&values) {
            Some(bitmap) => Test::Bitmap(bitmap),
            None => {
                let schema = Schema::new(vec![Field::new("key", values.data_type().clone(), true)]);
                let key = Arc::new(Column::new("key", 0));
                let list = InListExpr::try_new_from_array(key, values.clone(), false, &schema)?;
                Test::List(list, schema.into())
            }
        };
        let literal = |row| Value::from_scalar(&ScalarValue::try_from_array(&values, row).ok()?);
        let literals = (0..values.len()).map(literal).collect::<Option<Vec<_>>>();
        let literals = literals.map(|literals| literals.into_iter().sorted_unstable().collect());
        Ok(Self { values, is_hint: false, literals, test: Arc::new(test) })
    }

    /// The set that `test` asks, and the name of its column.
    pub fn of_test(test: &Expr) -> Option<(&Self, &str)> {
        let Expr::ScalarFunction(call) = test else { return None };
        Some((call.func.inner().downcast_ref()?, &call.args.first()?.try_as_col()?.name))
    }

    /// Whether each of `column` is among its values.
    pub fn judge(&self, column: ArrayRef) -> Result<BooleanArray> {
        match &*self.test {
            Test::Bitmap(bitmap) => {
                let values = integers(&column).ok_or_else(|| Error::bug("a key is no integer"))?;
                Ok(BooleanArray::new(bitmap.has_each(&values), column.nulls().cloned()))
            }
            Test::List(list, schema) => {
                let batch = RecordBatch::try_new(schema.clone(), vec![column])?;
                Ok(list.evaluate(&batch)?.into_array(batch.num_rows())?.as_boolean().clone())
            }
        }
    }

    /// `column` has the type of the values.
    pub fn contains(&self, column: Expr) -> Expr {
        ScalarUDF::from(self.clone()).call(vec![column])
    }
}

impl PartialEq for KeySet {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.test, &other.test) && self.is_hint == other.is_hint
    }
}

impl Eq for KeySet {}

impl Hash for KeySet {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.test).hash(state);
    }
}

impl ScalarUDFImpl for KeySet {
    fn name(&self) -> &str {
        "is_among_keys"
    }

    fn signature(&self) -> &Signature {
        static ANY: LazyLock<Signature> =
            LazyLock::new(|| Signature::any(1, Volatility::Immutable));
        &ANY
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if self.is_hint {
            return Ok(ColumnarValue::Scalar(true.into()));
        }
        let column = call.args[0].to_array(call.number_rows)?;
        Ok(ColumnarValue::Array(Arc::new(self.judge(column)?)))
    }
}

/// Integers that lie close together, as ids do. A bit is found in a fifth of a hash's time.
#[derive(Debug)]
struct Bitmap {
    least: i64,
    /// The last word is zero, and stands for all that lie outside.
    words: Vec<u64>,
}

impl Bitmap {
    const MOST_BITS: usize = 1 << 25;

    fn of(values: &ArrayRef) -> Option<Self> {
        let values = integers(values)?;
        let (least, greatest) = values.iter().copied().minmax().into_option()?;
        let last = usize::try_from(greatest.abs_diff(least))
            .ok()
            .filter(|last| *last < Self::MOST_BITS)?;
        let mut words = vec![0; last / 64 + 2];
        for at in values.iter().map(|value| value.abs_diff(least) as usize) {
            words[at / 64] |= 1 << (at % 64);
        }
        Some(Self { least, words })
    }

    /// It does not branch, since about half of the values may lie outside.
    fn has_each(&self, values: &[i64]) -> BooleanBuffer {
        let (least, words) = (self.least, &self.words[..]);
        let bit = |value: &i64| {
            let at = value.wrapping_sub(least).cast_unsigned();
            (words[(at / 64).min(words.len() as u64 - 1) as usize] >> (at % 64)) & 1
        };
        let word = |values: &[i64]| values.iter().rfold(0, |word, value| (word << 1) | bit(value));
        let found: Vec<u64> = values.chunks(64).map(word).map(u64::to_le).collect();
        BooleanBuffer::new(found.into(), 0, values.len())
    }
}

fn integers(values: &ArrayRef) -> Option<ScalarBuffer<i64>> {
    let longs =
        values.data_type().is_signed_integer().then(|| cast(values, &DataType::Int64))?.ok()?;
    Some(longs.as_primitive::<Int64Type>().values().clone())
}

#[cfg(test)]
mod tests {
    use arrow::array::Int64Array;

    use super::*;

    #[test]
    fn values_of_any_size_are_judged() {
        let column = Int64Array::from_iter((-200..200).chain([i64::MIN, i64::MAX]));
        for keys in [vec![0], vec![-70, -7, 57, 58, 121], vec![i64::MAX], vec![i64::MIN, 3]] {
            let set = KeySet::new(Arc::new(Int64Array::from(keys.clone()))).unwrap();
            let found = set.judge(Arc::new(column.clone())).unwrap();
            let expected = column.values().iter().map(|value| keys.contains(value)).collect_vec();
            assert_eq!(found, expected.into());
        }
    }
}
