//! Parquet files.

mod footer;
mod pages;
mod scan;
mod statistics;

pub(crate) use scan::{Batches, FileReader, Selection};
