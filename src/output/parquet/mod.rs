//! The `parquet` format.

mod column;
mod constant;
mod properties;
mod writer;

pub(super) use writer::ParquetWriter;
