//! From a name in SQL to a loaded table.

mod blocking;
mod catalog;
#[cfg(feature = "lake-catalog")]
mod configured;
mod lookup;

pub(crate) use blocking::{off_runtime, wait_for};
pub use catalog::register_catalog;
pub(crate) use catalog::{LazyCatalog, LocalFirst};
pub(crate) use lookup::{Lookup, shown};
