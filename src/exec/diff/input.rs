//! One side of a diff, read in the columns that both sides share.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::StreamExt;
use itertools::Itertools;

use crate::exec::operator::ChangesExec;
use crate::format::{Batches, viewed_if};
use crate::model::{Error, Result, Shape, batch_of};

#[derive(Clone)]
pub(crate) struct DiffInput {
    /// It gives the same rows each time that it runs.
    pub operator: Arc<dyn ExecutionPlan>,
    /// Whether it has the columns themselves, or one struct of them.
    pub shape: Shape,
    /// The table or view, and the snapshots that are read.
    pub description: String,
}

impl DiffInput {
    pub(super) fn partitions(&self) -> usize {
        self.operator.output_partitioning().partition_count()
    }

    /// Whether a partition's rows also come in the same order each time.
    pub(super) fn keeps_order(&self) -> bool {
        self.operator.is::<ChangesExec>()
    }

    pub(super) fn expected_rows(&self) -> Option<usize> {
        self.operator.partition_statistics(None).ok()?.num_rows.get_value().copied()
    }

    /// The rows of `partition`, with the columns of `schema`, which are found by name. Text that
    /// comes as views stays so, since it has the same fingerprints and most rows are dropped.
    pub(super) fn read(
        &self,
        partition: usize,
        schema: &Schema,
        context: Arc<TaskContext>,
    ) -> Result<Batches> {
        let (given, shape) = (self.operator.schema(), self.shape);
        let own = match (shape, given.fields().first().map(|field| field.data_type())) {
            (Shape::Events, Some(DataType::Struct(fields))) => fields,
            _ => given.fields(),
        };
        let found = schema.fields().iter().map(|field| {
            let (at, own) = own.find(field.name())?;
            Some((at, viewed_if(field, *own.data_type() == DataType::Utf8View)))
        });
        let found = found.collect::<Option<(Vec<_>, Vec<_>)>>();
        let (places, fields) =
            found.ok_or_else(|| Error::bug("a side of a diff lacks a column"))?;
        let schema = Arc::new(Schema::new(fields));
        let batches = self.operator.execute(partition, context)?.map(move |batch| {
            let batch = match (shape, batch?) {
                (Shape::Events, events) => events.column(0).as_struct().into(),
                (Shape::Rows, rows) => rows,
            };
            cast_to(&batch.project(&places)?, &schema)
        });
        Ok(batches.boxed())
    }
}

/// A value that does not fit is an error.
pub(super) fn cast_to(rows: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let strict = CastOptions { safe: false, ..Default::default() };
    let columns = rows.columns().iter().zip(schema.fields());
    let columns =
        columns.map(|(column, field)| cast_with_options(column, field.data_type(), &strict));
    batch_of(schema, columns.try_collect()?, rows.num_rows())
}
