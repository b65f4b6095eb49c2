//! Output formats over `Write`.

mod csv;
mod diff;
mod failure;
mod field_ids;
mod json;
mod lines;
mod output_format;
mod parquet;
mod scalars;
mod table;
mod worker;
mod writer;

pub(crate) use failure::cannot_write;
pub use field_ids::schema_with_field_ids;
pub use output_format::{OutputFormat, OutputStyle};
pub use writer::BatchWriter;
