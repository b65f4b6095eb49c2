//! Bytes by location: stores, moved tables and caches.

mod backend;
mod cache;
mod cloud;
mod files;
mod location;
mod object;
mod relocation;

pub(crate) use backend::Backend;
#[cfg(feature = "lake-catalog")]
pub(crate) use backend::ScopedStores;
pub(crate) use cache::Cache;
pub use cache::{CacheBudgets, Caches};
pub use cloud::LakeStores;
#[cfg(feature = "lake-catalog")]
pub(crate) use cloud::Properties;
pub(crate) use files::Files;
pub(crate) use location::absolute_location;
pub(crate) use object::{Listed, Stamp, causes};
pub(crate) use relocation::Relocation;
