//! Decodes one manifest, data file or delete file, by field id.

mod avro;
mod columns;
mod content_file;
mod footer;
mod manifest;
mod manifest_list;
mod pages;
mod positions;
mod scan;
mod statistics;

pub(crate) use columns::{position_field, row_id_field};
use content_file::DELETE_PATH_ID;
pub(crate) use content_file::Partition;
pub use content_file::{Content, ContentFile};
pub(crate) use manifest::{Manifest, read_manifest};
pub(crate) use manifest_list::{ManifestFile, ManifestList, read_manifest_list};
pub(crate) use scan::{Batches, Layouts, Reader, Selection};
