//! Chosen rows and columns of one data or delete file, by field id.
//!
//! A file format is a folder with one function, which takes a [`scan::Scan`] and gives a
//! [`scan::Decoding`], a `FileFormat`, and one arm in `reader.rs`. It decodes columns as the file
//! stores them. Finding them by id, promoting them and filling in missing ones is shared.

mod avro;
mod constants;
mod convert;
mod field_ids;
mod matching;
#[cfg(feature = "orc")]
mod orc;
mod packed_text;
mod parquet;
mod position_deletes;
mod reader;
mod reserved;
mod row_set;
mod scan;
mod selection;
mod stored;
mod variant;

pub(crate) use packed_text::unpacked;
pub(crate) use parquet::SharedValues;
pub(crate) use reader::FileReader;
pub(crate) use reserved::{position_field, row_id_field};
pub(crate) use row_set::RowSet;
pub(crate) use scan::Batches;
pub(crate) use selection::{Selection, viewed_if};
pub(crate) use variant::canonical_variants;
