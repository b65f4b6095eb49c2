//! Cloud stores, configured by the properties that PyIceberg and Iceberg Java use.
//!
//! Nothing connects until a file is read, and no secret reaches an error or `Debug` output.

#[cfg(feature = "aws")]
pub(super) mod aws;
#[cfg(feature = "azure")]
mod azure;
#[cfg(feature = "gcs")]
mod gcs;
#[cfg(feature = "hdfs")]
mod hdfs;
#[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
mod http;
#[cfg(any(feature = "aws", feature = "gcs"))]
#[cfg_attr(not(feature = "lakes"), allow(dead_code))]
pub(super) mod login;
mod properties;
#[cfg(feature = "s3")]
mod s3;
#[cfg(any(feature = "s3", feature = "gcs"))]
mod signed_store;
pub(super) mod signer;
mod stores;

pub(crate) use properties::Properties;
pub use stores::LakeStores;
