//! The least rows of a group as a total that rows can leave: `min`, `max` and the first rows in an order.

use std::fmt;
use std::sync::{Arc, LazyLock};

use arrow::array::{
    ArrayRef, AsArray, Int8Array, LargeBinaryArray, ListArray, StructArray, UInt32Array,
    UInt64Array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{SortOptions, take_arrays};
use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use datafusion::common::exec_err;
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
use super::least_rows::{Depth, LeastRows, Supply};
use super::totals::Accumulated;

static ANY: LazyLock<Signature> = LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));

/// The aggregate that gives a group's [`LeastRows`] as bytes. A row is its arguments.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(in crate::view) struct Least {
    /// The type and the order of each argument.
    pub columns: Vec<(DataType, SortOptions)>,
    /// Whether it leaves out a row whose first argument is NULL.
    pub skips_nulls: bool,
    pub depth: Depth,
}

/// These words go into the checksum that names a view's stored state.
impl fmt::Debug for Least {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words = f.debug_struct("Least");
        words.field("columns", &self.columns).field("skips_nulls", &self.skips_nulls);
        if self.depth != Depth::ONE {
            words.field("depth", &self.depth);
        }
        words.finish()
    }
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
    /// With a greater depth it is a list of such structs, whose last field numbers them from 1.
    pub fn shown(&self, total: Expr) -> Expr {
        let function = if self.depth == Depth::ONE { OfTotals::Row } else { OfTotals::Rows };
        ScalarUDF::from(function(self.clone())).call(vec![total])
    }

    pub fn column(row: Expr, at: usize) -> Expr {
        get_field(row, at.to_string())
    }

    /// The total `known`, less that of the rows `leaving`, plus that of those `entering`. NULL is no rows.
    pub fn changed(&self, [leaving, known, entering]: [Expr; 3]) -> Expr {
        ScalarUDF::from(OfTotals::Changed(self.depth)).call(vec![leaving, known, entering])
    }

    /// Whether `total` has no more rows left than `supply`.
    pub fn is_down_to(&self, total: Expr, supply: Supply) -> Expr {
        ScalarUDF::from(OfTotals::Supply(self.depth)).call(vec![total]).gt_eq(lit(supply as i8))
    }

    fn groups(&self) -> Result<Groups> {
        Groups::new(&self.columns, self.skips_nulls, self.depth)
    }

    fn fields(&self) -> Fields {
        let kinds = self.columns.iter().map(|(kind, _)| kind.clone());
        let kinds = kinds.chain((self.depth != Depth::ONE).then_some(DataType::UInt64));
        kinds.zip(0..).map(|(kind, at)| Field::new(format!("{at}"), kind, true)).collect()
    }

    fn list_item(&self) -> FieldRef {
        Field::new_list_field(DataType::Struct(self.fields()), true).into()
    }

    fn decoded<'a>(&self, rows: impl Iterator<Item = &'a [u8]>) -> Result<Vec<ArrayRef>> {
        let (converter, rows) = (converter(&self.columns)?, rows.collect_vec());
        // Arrow's decoder panics when the offsets of text overflow.
        if i32::try_from(rows.iter().map(|row| row.len()).sum::<usize>()).is_err() {
            return exec_err!(
                "the first rows of one batch of groups take over 2 GiB. Lower datafusion.execution.batch_size"
            );
        }
        let parser = converter.parser();
        Ok(converter.convert_rows(rows.into_iter().map(|row| parser.parse(row)))?)
    }

    fn row_of_each(&self, totals: &LargeBinaryArray) -> Result<StructArray> {
        let firsts: Vec<_> =
            totals.iter().map(|total| total.map_or(Ok(None), LeastRows::least_in)).try_collect()?;
        let mut places = 0..;
        let places: UInt32Array =
            firsts.iter().map(|first| first.and_then(|_| places.next())).collect();
        let columns = take_arrays(&self.decoded(firsts.into_iter().flatten())?, &places, None)?;
        Ok(StructArray::try_new(self.fields(), columns, None)?)
    }

    fn rows_of_each(&self, totals: &LargeBinaryArray) -> Result<ListArray> {
        let totals: Vec<_> = totals.iter().map(read).try_collect()?;
        let counts = totals.iter().map(|total| total.shown(self.depth).count()).collect_vec();
        let mut columns = self.decoded(totals.iter().flat_map(|total| total.shown(self.depth)))?;
        let numbers = counts.iter().flat_map(|count| 1..=*count as u64);
        columns.push(Arc::new(UInt64Array::from_iter_values(numbers)));
        let rows = Arc::new(StructArray::try_new(self.fields(), columns, None)?);
        Ok(ListArray::try_new(self.list_item(), OffsetBuffer::from_lengths(counts), rows, None)?)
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
        Ok(Accumulated::of_one_group(self.groups()?))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Accumulated(self.groups()?)))
    }
}

/// The scalar functions of such totals.
#[derive(Debug, PartialEq, Eq, Hash)]
enum OfTotals {
    Row(Least),
    Rows(Least),
    Changed(Depth),
    Supply(Depth),
}

impl ScalarUDFImpl for OfTotals {
    fn name(&self) -> &str {
        match self {
            OfTotals::Row(_) => "least_row",
            OfTotals::Rows(_) => "listed_least_rows",
            OfTotals::Changed(_) => "changed_least_rows",
            OfTotals::Supply(_) => "supply_of_least_rows",
        }
    }

    fn signature(&self) -> &Signature {
        &ANY
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(match self {
            OfTotals::Row(least) => DataType::Struct(least.fields()),
            OfTotals::Rows(least) => DataType::List(least.list_item()),
            OfTotals::Changed(_) => DataType::LargeBinary,
            OfTotals::Supply(_) => DataType::Int8,
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arguments = ColumnarValue::values_to_arrays(&call.args)?;
        let totals = |at: usize| arguments[at].as_binary::<i64>();
        Ok(ColumnarValue::Array(match self {
            OfTotals::Row(least) => Arc::new(least.row_of_each(totals(0))?),
            OfTotals::Rows(least) => Arc::new(least.rows_of_each(totals(0))?),
            OfTotals::Changed(depth) => {
                let parts = itertools::izip!(totals(0), totals(1), totals(2));
                written(parts.map(|(leaving, known, entering)| {
                    Ok(read(known)?.changed(&read(leaving)?, &read(entering)?, *depth))
                }))?
            }
            OfTotals::Supply(depth) => {
                let supply = |total: Option<_>| match total {
                    Some(total) => Ok(LeastRows::supply_in(total, *depth)? as i8),
                    None => Ok(Supply::Ample as i8),
                };
                Arc::new(Int8Array::from(totals(0).iter().map(supply).collect::<Result<Vec<_>>>()?))
            }
        }))
    }
}
