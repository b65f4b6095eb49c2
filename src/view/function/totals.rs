//! One kind of total, as both of DataFusion's kinds of accumulator.

use std::fmt::Debug;

use arrow::array::{Array, ArrayRef, BooleanArray};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};

/// The totals of numbered groups. A partial total has the type of a final one.
pub(super) trait Totals: Debug + Send + Sync + 'static {
    fn resize(&mut self, groups: usize);

    /// Adds the rows of `arguments` that pass the filter.
    fn add(
        &mut self,
        arguments: &[ArrayRef],
        group_of: impl Fn(usize) -> usize,
        filter: Option<&BooleanArray>,
    ) -> Result<()>;

    fn merge(&mut self, totals: &ArrayRef, group_of: impl Fn(usize) -> usize) -> Result<()>;

    /// Gives the totals of some groups, and drops them.
    fn take(&mut self, groups: EmitTo) -> Result<ArrayRef>;

    fn bytes(&self) -> usize;
}

pub(super) fn passes(filter: Option<&BooleanArray>, row: usize) -> bool {
    filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row))
}

#[derive(Debug)]
pub(super) struct Accumulated<T>(pub T);

impl<T: Totals> Accumulated<T> {
    pub fn of_one_group(mut totals: T) -> Box<dyn Accumulator> {
        totals.resize(1);
        Box::new(Self(totals))
    }
}

impl<T: Totals> GroupsAccumulator for Accumulated<T> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.0.resize(count);
        self.0.add(values, |row| groups[row], filter)
    }

    fn merge_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        _: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.0.resize(count);
        self.0.merge(&values[0], |row| groups[row])
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        self.0.take(emit_to)
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![self.0.take(emit_to)?])
    }

    fn size(&self) -> usize {
        self.0.bytes()
    }
}

impl<T: Totals> Accumulator for Accumulated<T> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.0.add(values, |_| 0, None)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.0.merge(&states[0], |_| 0)
    }

    /// DataFusion may ask again after more rows, so the total is put back.
    fn evaluate(&mut self) -> Result<ScalarValue> {
        let total = self.0.take(EmitTo::All)?;
        self.0.resize(1);
        self.0.merge(&total, |_| 0)?;
        ScalarValue::try_from_array(&total, 0)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![Accumulator::evaluate(self)?])
    }

    fn size(&self) -> usize {
        self.0.bytes()
    }
}
