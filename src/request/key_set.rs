//! `column IN (…)` for more values than an expression should spell out.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, BooleanArray, BooleanBufferBuilder, RecordBatch};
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

use crate::model::Value;

/// A test of one column that statistics can judge.
#[derive(Clone, Debug)]
pub(crate) struct KeySet {
    /// Not NULL.
    pub values: ArrayRef,
    /// A hint lets files and pages be skipped, and passes all rows of the others.
    pub is_hint: bool,
    /// `values` in order, if a table's column can have their type.
    pub(super) literals: Option<Arc<[Value]>>,
    test: Arc<InListExpr>,
    bitmap: Option<Arc<Bitmap>>,
    schema: SchemaRef,
}

impl KeySet {
    pub fn new(values: ArrayRef) -> Result<Self> {
        let schema =
            Arc::new(Schema::new([Arc::new(Field::new("key", values.data_type().clone(), true))]));
        let test = InListExpr::try_new_from_array(
            Arc::new(Column::new("key", 0)),
            values.clone(),
            false,
            &schema,
        )?;
        let literal = |row| Value::from_scalar(&ScalarValue::try_from_array(&values, row).ok()?);
        let literals = (0..values.len()).map(literal).collect::<Option<Vec<_>>>();
        let literals = literals.map(|literals| literals.into_iter().sorted_unstable().collect());
        let bitmap = Bitmap::of(&values).map(Arc::new);
        Ok(Self { values, is_hint: false, literals, test: Arc::new(test), bitmap, schema })
    }

    /// The set that `test` asks, and the name of its column.
    pub fn of_test(test: &Expr) -> Option<(&Self, &str)> {
        let Expr::ScalarFunction(call) = test else { return None };
        Some((call.func.inner().downcast_ref()?, &call.args.first()?.try_as_col()?.name))
    }

    /// Whether each of `column` is among its values.
    pub fn judge(&self, column: ArrayRef) -> Result<BooleanArray> {
        if let Some((bitmap, values)) =
            self.bitmap.as_ref().and_then(|bitmap| Some((bitmap, integers(&column)?)))
        {
            let found = BooleanBuffer::collect_bool(values.len(), |row| bitmap.has(values[row]));
            return Ok(BooleanArray::new(found, column.nulls().cloned()));
        }
        let batch = RecordBatch::try_new(self.schema.clone(), vec![column])?;
        Ok(self.test.evaluate(&batch)?.into_array(batch.num_rows())?.as_boolean().clone())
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
    bits: BooleanBuffer,
}

impl Bitmap {
    const MOST_BITS: usize = 1 << 25;

    fn of(values: &ArrayRef) -> Option<Self> {
        let values = integers(values)?;
        let (least, greatest) = values.iter().copied().minmax().into_option()?;
        let last = usize::try_from(greatest.abs_diff(least))
            .ok()
            .filter(|last| *last < Self::MOST_BITS)?;
        let mut bits = BooleanBufferBuilder::new(last + 1);
        bits.append_n(last + 1, false);
        values.iter().for_each(|value| bits.set_bit(value.abs_diff(least) as usize, true));
        Some(Self { least, bits: bits.finish() })
    }

    fn has(&self, value: i64) -> bool {
        let at = value.wrapping_sub(self.least).cast_unsigned();
        at < self.bits.len() as u64 && self.bits.value(at as usize)
    }
}

fn integers(values: &ArrayRef) -> Option<ScalarBuffer<i64>> {
    let longs =
        values.data_type().is_signed_integer().then(|| cast(values, &DataType::Int64))?.ok()?;
    Some(longs.as_primitive::<Int64Type>().values().clone())
}
