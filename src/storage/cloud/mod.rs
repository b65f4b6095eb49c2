//! Cloud stores, configured by the properties that PyIceberg and Iceberg Java use.
//!
//! Nothing connects until a file is read, and no secret reaches an error or `Debug` output.

#[cfg(feature = "azure")]
mod azure;
#[cfg(feature = "gcs")]
mod gcs;
#[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
mod http;
mod properties;
#[cfg(feature = "s3")]
mod s3;
mod stores;

pub(crate) use properties::Properties;
pub use stores::LakeStores;
