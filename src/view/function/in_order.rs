//! Makes any aggregate repeatable, by giving it each group's rows sorted and in one batch.
//!
//! It holds the arguments of all of a group's rows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array, new_empty_array};
use arrow::compute::{SortColumn, SortOptions, concat, lexsort_to_indices, take_arrays};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::ScalarValue;
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::error::Result;
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, Signature, SortExpr, Volatility,
};
use datafusion::physical_expr::PhysicalSortExpr;
use itertools::Itertools;

use super::scalar::sort_bytes;
use crate::exec::comparable;
use crate::model::Error;

/// `call` on rows in the order of its `ORDER BY`, then of `ties`, and then of its arguments.
pub(in crate::view) fn in_order(call: AggregateFunction, ties: &[SortExpr]) -> Expr {
    let AggregateFunction { func: inner, params } = call;
    let order = params.order_by.iter().chain(ties).collect_vec();
    let options = |key: &&SortExpr| SortOptions::new(!key.asc, key.nulls_first);
    let function = InOrder {
        inner,
        signature: Signature::variadic_any(Volatility::Immutable),
        order: order.iter().map(options).collect(),
        is_distinct: params.distinct,
        ignores_nulls: params.null_treatment == Some(NullTreatment::IgnoreNulls),
    };
    let arguments = params.args.iter().chain(order.iter().map(|key| &key.expr)).cloned().collect();
    let (function, filter) = (Arc::new(function.into()), params.filter.clone());
    let call = AggregateFunction::new_udf(function, arguments, false, filter, vec![], None);
    Expr::AggregateFunction(call)
}

/// Its arguments are those of `inner`, and then one for each of `order`.
#[derive(Debug, PartialEq, Eq, Hash)]
struct InOrder {
    inner: Arc<AggregateUDF>,
    signature: Signature,
    order: Vec<SortOptions>,
    is_distinct: bool,
    ignores_nulls: bool,
}

impl InOrder {
    fn own<'a, T>(&self, arguments: &'a [T]) -> &'a [T] {
        &arguments[..arguments.len() - self.order.len()]
    }
}

impl AggregateUDFImpl for InOrder {
    fn name(&self) -> &str {
        "in_order"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.inner.return_type(self.own(arguments))
    }

    fn return_field(&self, arguments: &[FieldRef]) -> Result<FieldRef> {
        self.inner.return_field(self.own(arguments))
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let list = |(at, field): (usize, &FieldRef)| {
            let kind = DataType::new_list(field.data_type().clone(), true);
            Arc::new(Field::new(format!("{}[{at}]", call.name), kind, true))
        };
        Ok(call.input_fields.iter().enumerate().map(list).collect())
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        // A percentile takes its direction from `WITHIN GROUP`.
        let direction = self.order.first().filter(|_| self.inner.supports_within_group_clause());
        let within =
            direction.map(|options| PhysicalSortExpr::new(call.exprs[0].clone(), *options));
        let inner = self.inner.accumulator(AccumulatorArgs {
            ignore_nulls: self.ignores_nulls,
            order_bys: within.as_slice(),
            exprs: self.own(call.exprs),
            expr_fields: self.own(call.expr_fields),
            ..call.clone()
        })?;
        let columns = call.expr_fields.iter().map(|field| vec![new_empty_array(field.data_type())]);
        let (order, is_distinct) = (self.order.clone(), self.is_distinct);
        Ok(Box::new(Rows { inner, order, is_distinct, columns: columns.collect(), bytes: 0 }))
    }
}

#[derive(Debug)]
struct Rows {
    inner: Box<dyn Accumulator>,
    order: Vec<SortOptions>,
    is_distinct: bool,
    /// The pieces of each argument.
    columns: Vec<Vec<ArrayRef>>,
    bytes: usize,
}

impl Rows {
    fn push(&mut self, column: usize, piece: ArrayRef) -> Result<()> {
        self.bytes += piece.to_data().get_slice_memory_size()? + 4 * size_of::<ArrayRef>();
        self.columns[column].push(piece);
        Ok(())
    }

    fn joined(&self) -> Result<Vec<ArrayRef>> {
        let join = |pieces: &Vec<ArrayRef>| {
            // The first piece only stands in for no rows.
            let pieces = &pieces[usize::from(pieces.len() > 1)..];
            Ok(concat(&pieces.iter().map(AsRef::as_ref).collect_vec())?)
        };
        self.columns.iter().map(join).collect()
    }
}

impl Accumulator for Rows {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        values.iter().enumerate().try_for_each(|(at, piece)| self.push(at, piece.clone()))
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        for (at, lists) in states.iter().enumerate() {
            let lists =
                lists.as_list_opt::<i32>().ok_or_else(|| Error::bug("a state is no list"))?;
            lists.iter().flatten().try_for_each(|piece| self.push(at, piece))?;
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let list = |values| SingleRowListArrayBuilder::new(values).build_list_scalar();
        Ok(self.joined()?.into_iter().map(list).collect())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let columns = self.joined()?;
        let (arguments, keys) = columns.split_at(columns.len() - self.order.len());
        if columns.iter().all(|column| column.is_empty()) {
            return self.inner.evaluate();
        }
        let keys = keys.iter().zip(self.order.iter().copied().map(Some));
        let keys = keys.map(|(values, options)| Ok(SortColumn { values: values.clone(), options }));
        let ties = arguments.iter().map(|values| {
            let is_plain = !values.data_type().is_nested() && !values.data_type().is_null();
            let values = if is_plain { values.clone() } else { sort_bytes(values)? };
            Ok(SortColumn { values, options: None })
        });
        let mut order = lexsort_to_indices(&keys.chain(ties).collect::<Result<Vec<_>>>()?, None)?;
        if self.is_distinct {
            let rows = comparable(arguments)?;
            let firsts = order.values().iter().copied().unique_by(|row| rows.row(*row as usize));
            order = UInt32Array::from_iter_values(firsts);
        }
        self.inner.update_batch(&take_arrays(arguments, &order, None)?)?;
        self.inner.evaluate()
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.bytes + self.inner.size()
    }
}
