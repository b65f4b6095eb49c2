//! Chosen rows and columns of one data or delete file, by field id.

mod columns;
mod parquet;
mod positions;
mod row_set;

pub(crate) use columns::{position_field, row_id_field};
pub(crate) use parquet::{Batches, FileReader, Selection};
pub(crate) use row_set::RowSet;
