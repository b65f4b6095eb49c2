//! The feed's equality of values, for SQL functions that must agree with it.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::row::Rows;

use super::compare::Key;
use crate::model::Result;

/// For each row of `columns`, bytes that are equal exactly when the feed takes the rows for equal.
pub(crate) fn comparable(columns: &[ArrayRef]) -> Result<Rows> {
    let batch = RecordBatch::try_from_iter(columns.iter().map(|column| ("", column.clone())))?;
    Key::columns(0..columns.len()).encode(&batch)
}
