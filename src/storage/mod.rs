//! Bytes by location: stores, moved tables and caches.

mod answer;
mod backend;
mod cache;
mod cloud;
mod failure;
mod files;
mod location;
mod object;
#[cfg(any(feature = "aws", feature = "rest-catalog"))]
mod pem;
mod relocation;
mod renewing;
mod scoped;

pub(crate) use answer::causes;
#[cfg(any(feature = "rest-catalog", feature = "glue-catalog"))]
pub(crate) use answer::retry_after;
pub(crate) use backend::Backend;
pub(crate) use cache::Cache;
pub use cache::{CacheBudgets, Caches};
pub use cloud::LakeStores;
pub(crate) use cloud::Properties;
#[cfg(feature = "glue-catalog")]
pub(crate) use cloud::aws::public_endpoint;
#[cfg(feature = "rest-catalog")]
pub(crate) use cloud::signer::{Headers, RemoteSigner, SignedRequest, UnsignedRequest};
#[cfg(any(feature = "glue-catalog", all(feature = "rest-catalog", feature = "aws")))]
pub(crate) use cloud::{aws::AwsIdentity, aws::check_aws_name, login::Login};
pub(crate) use files::Files;
pub(crate) use location::absolute_location;
pub(crate) use object::{Listed, Stamp};
#[cfg(any(feature = "rest-catalog", feature = "glue-catalog"))]
pub(crate) use pem::read_pem;
pub(crate) use relocation::Relocation;
#[cfg(feature = "rest-catalog")]
pub(crate) use renewing::RENEWAL_MARGIN;
#[cfg(feature = "rest-catalog")]
pub(crate) use scoped::Vendor;
pub(crate) use scoped::{ScopedStores, Scopes};
