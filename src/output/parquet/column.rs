//! Encodes one top-level column of a row group.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::FieldRef;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowColumnWriter, compute_leaves};
use parquet::errors::Result;

use super::constant::ConstantRun;

pub(super) struct ColumnEncoder {
    /// Its place in the schema.
    pub index: usize,
    field: FieldRef,
    leaves: Vec<ArrowColumnWriter>,
    /// All rows so far, for as long as they are equal.
    run: Option<ConstantRun>,
}

/// An encoded leaf of a column.
pub(super) enum Chunk {
    Encoded(Box<ArrowColumnChunk>),
    Constant(Box<ConstantRun>),
}

impl ColumnEncoder {
    /// For the column at `index` of a row group that will start with `first`.
    pub fn new(
        index: usize,
        field: FieldRef,
        leaves: Vec<ArrowColumnWriter>,
        first: &RecordBatch,
    ) -> Result<Self> {
        let run = ConstantRun::new(&field, first.column(index))?;
        Ok(ColumnEncoder { index, field, leaves, run })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let column = batch.column(self.index);
        if self.run.as_mut().is_some_and(|run| run.extend(column)) {
            return Ok(());
        }
        if let Some(run) = self.run.take() {
            run.arrays().try_for_each(|array| self.encode(&array?))?;
        }
        self.encode(column)
    }

    fn encode(&mut self, array: &ArrayRef) -> Result<()> {
        let values = compute_leaves(&self.field, array)?;
        self.leaves.iter_mut().zip(values).try_for_each(|(leaf, values)| leaf.write(&values))
    }

    pub fn encoded_bytes(&self) -> usize {
        self.leaves.iter().map(ArrowColumnWriter::get_estimated_total_bytes).sum()
    }

    pub fn close(self) -> Result<Vec<Chunk>> {
        if let Some(run) = self.run {
            return Ok(vec![Chunk::Constant(run.into())]);
        }
        self.leaves.into_iter().map(|leaf| Ok(Chunk::Encoded(leaf.close()?.into()))).collect()
    }
}
