//! `column IN (…)` for more values than an expression should spell out.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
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
        Ok(Self { values, is_hint: false, literals, test: Arc::new(test), schema })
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
        self.test.evaluate(&RecordBatch::try_new(self.schema.clone(), vec![column])?)
    }
}
