//! What a table's metadata says: schemas, snapshots, and the manifests that list its files.

pub(crate) mod avro;
mod commits;
mod content_file;
mod file_names;
mod layouts;
mod loaded;
mod manifest;
mod manifest_file;
mod manifest_list;
mod metadata;
mod schema;
mod statistics;
mod versions;

pub use content_file::{Content, ContentFile};
pub(crate) use content_file::{FileFormat, Partition};
pub(crate) use file_names::{SUFFIXES, version_of};
pub(crate) use layouts::Layouts;
pub use loaded::LoadedTable;
pub(crate) use manifest::{Manifest, read_manifest};
pub(crate) use manifest_file::ManifestFile;
pub(crate) use manifest_list::ManifestList;
pub(crate) use metadata::{PartitionField, TableMetadata};
pub use metadata::{Snapshot, SnapshotRef};
pub(crate) use schema::reserved_name;
pub(crate) use versions::{VersionBefore, Versions};
