//! The `filter` option and `WHERE` conjuncts, and applying them to rows.

use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::compute::{cast, filter_record_batch};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::deleted_row::name_of;
use super::expressions::field_path;
use crate::model::{Error, Keep, Label, Output, Result, Shape, Side, batch_of};

/// How a conjunct treats a delete for which it is NULL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Rule {
    /// Drops it, as SQL does: for what the optimizer derives from join conditions.
    Plain,
    /// Keeps it.
    KeepDeletes,
}

impl Rule {
    pub(crate) fn on(self, side: Side) -> Keep {
        match (self, side) {
            (Rule::KeepDeletes, Side::Delete) => Keep::UnlessFalse,
            _ => Keep::IfTrue,
        }
    }
}

/// One conjunct of a `WHERE` on the feed's output.
#[derive(Clone, Debug)]
pub(crate) struct Conjunct {
    pub expr: Expr,
    pub rule: Rule,
}

/// Every expression has unqualified columns, is coerced, and is not volatile.
#[derive(Clone, Debug, Default)]
pub(crate) struct Filters {
    /// The conjuncts of the `filter` option, on the table's columns.
    pub filter_option: Vec<Expr>,
    pub conjuncts: Vec<Conjunct>,
}

/// The names of the columns that `expr` reads.
pub(crate) fn column_names(expr: &Expr) -> Vec<&str> {
    expr.column_refs().into_iter().map(|column| column.name.as_str()).sorted().collect()
}

/// The ids of the table columns that `expr`, on the output, reads from a deleted row.
pub(crate) fn deleted_fields(expr: &Expr, output: &Output) -> Vec<i32> {
    let before = name_of(Label::Before, output);
    let is_before = |column: &Column| Some(column.name.as_str()) == before;
    let mut ids = Vec::new();
    let walk = expr.apply(|expr| {
        // Whether there is a deleted row depends on none of its columns.
        if let Expr::IsNull(row) | Expr::IsNotNull(row) = expr
            && row.try_as_col().is_some_and(is_before)
        {
            return Ok(TreeNodeRecursion::Jump);
        }
        let Some((column, keys)) = field_path(expr) else { return Ok(TreeNodeRecursion::Continue) };
        let is_read = |field: &&NestedFieldRef| match output.shape {
            Shape::Rows => field.name == column.name,
            Shape::Events => {
                let key = keys.first().and_then(|key| key.try_as_str()?);
                is_before(column) && key.is_none_or(|key| field.name == key)
            }
        };
        ids.extend(output.columns.iter().filter(is_read).map(|field| field.id));
        Ok(TreeNodeRecursion::Jump)
    });
    // The walk cannot fail. If it did, reading every column would keep every key-only delete.
    walk.map_or_else(|_| output.columns.iter().map(|field| field.id).collect(), |_| ids)
}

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

    /// True, false or NULL for each row.
    pub fn verdicts(&self, batch: &RecordBatch) -> Result<BooleanArray> {
        let columns =
            self.inputs.fields().iter().map(|field| batch.column_by_name(field.name()).cloned());
        let columns = columns
            .collect::<Option<_>>()
            .ok_or_else(|| Error::bug("a filter's column was not read"))?;
        let verdicts =
            self.physical.evaluate(&batch_of(&self.inputs, columns, batch.num_rows())?)?;
        Ok(cast(&verdicts.into_array(batch.num_rows())?, &DataType::Boolean)?.as_boolean().clone())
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
