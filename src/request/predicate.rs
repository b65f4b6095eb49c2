//! Applies a filter to rows.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int32Array, Int32DictionaryArray, RecordBatch,
    new_null_array,
};
use arrow::compute::{cast, concat, filter_record_batch, take};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use itertools::Itertools;

use super::filters::column_names;
use crate::model::{Error, Keep, Result, batch_of};

/// An expression that is ready to run on any batch that has its columns.
#[derive(Clone, Debug)]
pub(crate) struct Predicate {
    physical: Arc<dyn PhysicalExpr>,
    inputs: SchemaRef,
}

impl Predicate {
    /// `schema` holds the columns of `expr`.
    pub fn compile(expr: &Expr, schema: &Schema, props: &ExecutionProps) -> Result<Self> {
        let fields: Vec<_> = column_names(expr)
            .into_iter()
            .map(|name| schema.field_with_name(name).cloned())
            .try_collect()?;
        let inputs = Arc::new(Schema::new(fields));
        Ok(Self {
            physical: create_physical_expr(expr, &DFSchema::try_from(inputs.clone())?, props)?,
            inputs,
        })
    }

    pub fn reads(&self, column: &str) -> bool {
        self.inputs.column_with_name(column).is_some()
    }

    pub fn reads_only(&self, column: &str) -> bool {
        self.inputs.fields().len() == 1 && self.reads(column)
    }

    /// True, false or NULL for each row. Text may come in a dictionary.
    pub fn verdicts(&self, batch: &RecordBatch) -> Result<BooleanArray> {
        let columns = self.inputs.fields().iter().map(|field| batch.column_by_name(field.name()));
        let columns: Vec<_> = columns
            .collect::<Option<_>>()
            .ok_or_else(|| Error::bug("a filter's column was not read"))?;
        // A value that no row has must not fail the query.
        if let [column] = columns[..]
            && let Some(packed) = column.as_dictionary_opt()
            && packed.values().len() < packed.len()
            && let Ok(verdicts) = self.of_dictionary(packed)
        {
            return Ok(verdicts);
        }
        let plain = |column: &ArrayRef| match column.data_type() {
            DataType::Dictionary(_, values) => cast(column, values),
            _ => Ok(column.clone()),
        };
        self.evaluate(columns.into_iter().map(plain).try_collect()?, batch.num_rows())
    }

    /// Judges each value once, and then NULL if a row has that.
    fn of_dictionary(&self, column: &Int32DictionaryArray) -> Result<BooleanArray> {
        let (mut values, mut keys) = (column.values().clone(), column.keys().clone());
        if keys.null_count() > 0 {
            let null = values.len() as i32;
            keys = Int32Array::from_iter_values(keys.iter().map(|key| key.unwrap_or(null)));
            values = concat(&[&values, &new_null_array(values.data_type(), 1)])?;
        }
        let count = values.len();
        Ok(take(&self.evaluate(vec![values], count)?, &keys, None)?.as_boolean().clone())
    }

    fn evaluate(&self, columns: Vec<ArrayRef>, rows: usize) -> Result<BooleanArray> {
        let verdicts = self.physical.evaluate(&batch_of(&self.inputs, columns, rows)?)?;
        Ok(cast(&verdicts.into_array(rows)?, &DataType::Boolean)?.as_boolean().clone())
    }

    pub fn filter(&self, batch: &RecordBatch, keep: Keep) -> Result<RecordBatch> {
        Ok(filter_record_batch(batch, &kept(&self.verdicts(batch)?, keep))?)
    }
}

/// The rows that `verdicts` keep.
pub(crate) fn kept(verdicts: &BooleanArray, keep: Keep) -> BooleanArray {
    let kept = match (verdicts.nulls(), keep) {
        (None, _) => verdicts.values().clone(),
        (Some(nulls), Keep::IfTrue) => verdicts.values() & nulls.inner(),
        (Some(nulls), Keep::UnlessFalse) => verdicts.values() | &!nulls.inner(),
    };
    BooleanArray::new(kept, None)
}
