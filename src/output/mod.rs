//! Output formats over `Write`.

mod csv;
mod debezium;
mod diff;
mod failure;
mod field_ids;
mod json;
mod lines;
mod nested_column;
mod output_format;
mod parquet;
mod scalars;
mod table;
mod worker;
mod writer;
#[cfg(feature = "command")]
mod xlsx;

pub(crate) use failure::cannot_write;
pub use field_ids::schema_with_field_ids;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) use json::{Flavour, encoder_in};
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) use nested_column::nested_column;
pub use output_format::{OutputFormat, OutputStyle};
pub use writer::BatchWriter;
