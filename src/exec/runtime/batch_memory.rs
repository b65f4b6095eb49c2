//! How much memory a batch holds, and a copy that holds no more than it needs.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, make_array};
use datafusion::common::scalar::copy_array_data;
use datafusion::common::utils::memory::get_record_batch_memory_size;
use itertools::Itertools;

use crate::model::{Result, batch_of};

/// The memory that `batch` holds. Read from a spill, all its columns share one buffer, which Arrow
/// would count for each.
pub(crate) fn memory_of(batch: &RecordBatch) -> usize {
    const COLUMN_BYTES: usize = 128;
    get_record_batch_memory_size(batch) + COLUMN_BYTES * batch.num_columns() + size_of_val(batch)
}

/// An aggregate gives slices of one large batch, and each would count as all of it.
pub(crate) fn compacted(batch: &RecordBatch) -> Result<RecordBatch> {
    let columns = batch.columns().iter().map(compacted_column).try_collect()?;
    batch_of(batch.schema_ref(), columns, batch.num_rows())
}

fn compacted_column(column: &ArrayRef) -> Result<ArrayRef> {
    if let Some(views) = column.as_string_view_opt() {
        return Ok(Arc::new(views.gc()));
    }
    if let Some(views) = column.as_binary_view_opt() {
        return Ok(Arc::new(views.gc()));
    }
    let data = column.to_data();
    let is_slice = column.get_buffer_memory_size() > 2 * data.get_slice_memory_size()? + 1024;
    Ok(if is_slice { make_array(copy_array_data(&data)) } else { column.clone() })
}
