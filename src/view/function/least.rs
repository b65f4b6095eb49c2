//! The least row of a group as a total that rows can leave: `min`, `max` and the first row in an order.

use std::sync::{Arc, LazyLock};

use arrow::array::{AsArray, Int8Array, StructArray, UInt32Array};
use arrow::compute::{SortOptions, take_arrays};
use arrow::datatypes::{DataType, Field, Fields};
use datafusion::error::Result;
use datafusion::functions::core::expr_fn::get_field;
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, ColumnarValue, Expr, GroupsAccumulator,
    ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
use itertools::Itertools;

use super::least_groups::{Groups, converter, read, written};
use super::least_rows::{LeastRows, Supply};
use super::totals::Accumulated;

static ANY: LazyLock<Signature> = LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));

/// The aggregate that gives a group's [`LeastRows`] as bytes. A row is its arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::view) struct Least {
    /// The type and the order of each argument.
    pub columns: Vec<(DataType, SortOptions)>,
    /// Whether it leaves out a row whose first argument is NULL.
    pub skips_nulls: bool,
}

impl Least {
    /// Whether values of this type have one order, and come back as they were from the row format.
    pub fn takes(kind: &DataType) -> bool {
        use DataType as D;
        let is_binary =
            matches!(kind, D::Binary | D::LargeBinary | D::BinaryView | D::FixedSizeBinary(1..));
        let is_number = kind.is_primitive() && !matches!(kind, D::Interval(_));
        is_number || kind.is_string() || is_binary || *kind == D::Boolean
    }

    pub fn of(&self, arguments: Vec<Expr>) -> Expr {
        AggregateUDF::from(self.clone()).call(arguments)
    }

    /// The least row of `total`, as a struct for [`Self::column`]. Without rows its fields are NULL.
    pub fn row(&self, total: Expr) -> Expr {
        ScalarUDF::from(OfTotals::Row(self.clone())).call(vec![total])
    }

    pub fn column(row: Expr, at: usize) -> Expr {
        get_field(row, at.to_string())
    }

    /// The total `known`, less that of the rows `leaving`, plus that of those `entering`. NULL is no rows.
    pub fn changed([leaving, known, entering]: [Expr; 3]) -> Expr {
        ScalarUDF::from(OfTotals::Changed).call(vec![leaving, known, entering])
    }

    /// Whether `total` has no more rows left than `supply`.
    pub fn is_down_to(total: Expr, supply: Supply) -> Expr {
        ScalarUDF::from(OfTotals::Supply).call(vec![total]).gt_eq(lit(supply as i8))
    }

    fn fields(&self) -> Fields {
        let kinds = self.columns.iter().map(|(kind, _)| kind.clone());
        kinds.zip(0..).map(|(kind, at)| Field::new(format!("{at}"), kind, true)).collect()
    }
}

impl AggregateUDFImpl for Least {
    fn name(&self) -> &str {
        "least_rows"
    }

    fn signature(&self) -> &Signature {
        &ANY
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::LargeBinary)
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Accumulated::of_one_group(Groups::new(&self.columns, self.skips_nulls)?))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Accumulated(Groups::new(&self.columns, self.skips_nulls)?)))
    }
}

/// The scalar functions of such totals.
#[derive(Debug, PartialEq, Eq, Hash)]
enum OfTotals {
    Row(Least),
    Changed,
    Supply,
}

impl ScalarUDFImpl for OfTotals {
    fn name(&self) -> &str {
        match self {
            OfTotals::Row(_) => "least_row",
            OfTotals::Changed => "changed_least_rows",
            OfTotals::Supply => "supply_of_least_rows",
        }
    }

    fn signature(&self) -> &Signature {
        &ANY
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(match self {
            OfTotals::Row(least) => DataType::Struct(least.fields()),
            OfTotals::Changed => DataType::LargeBinary,
            OfTotals::Supply => DataType::Int8,
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arguments = ColumnarValue::values_to_arrays(&call.args)?;
        let totals = |at: usize| arguments[at].as_binary::<i64>().iter();
        Ok(ColumnarValue::Array(match self {
            OfTotals::Row(least) => {
                let firsts: Vec<_> = totals(0)
                    .map(|total| total.map_or(Ok(None), LeastRows::least_in))
                    .try_collect()?;
                let converter = converter(&least.columns)?;
                let parser = converter.parser();
                let rows = firsts.iter().flatten().map(|row| parser.parse(row));
                let mut places = 0..;
                let places = firsts.iter().map(|first| first.and_then(|_| places.next()));
                let places: UInt32Array = places.collect();
                let columns = take_arrays(&converter.convert_rows(rows)?, &places, None)?;
                Arc::new(StructArray::try_new(least.fields(), columns, None)?)
            }
            OfTotals::Changed => {
                let parts = itertools::izip!(totals(0), totals(1), totals(2));
                written(parts.map(|(leaving, known, entering)| {
                    Ok(read(known)?.changed(&read(leaving)?, &read(entering)?))
                }))?
            }
            OfTotals::Supply => {
                let supply = |total: Option<_>| {
                    Ok(total.map_or(Ok(Supply::Ample), LeastRows::supply_in)? as i8)
                };
                Arc::new(Int8Array::from(totals(0).map(supply).collect::<Result<Vec<_>>>()?))
            }
        }))
    }
}
