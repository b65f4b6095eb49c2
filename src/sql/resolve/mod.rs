//! From a name in SQL to a loaded table, under the engine's access rules.

mod blocking;
mod catalog;
#[cfg(feature = "lake-catalog")]
mod configured;
mod external_table;
mod lists;
mod lookup;
mod statement_catalogs;
mod table;

pub(crate) use blocking::wait_for;
pub(crate) use catalog::LocalFirst;
pub use catalog::register_catalog;
pub(crate) use external_table::IcebergFactory;
pub(crate) use lists::{granted_among, namespaces_of, tables_of};
pub(crate) use lookup::{Found, Lookup, Named, shown};
pub(crate) use statement_catalogs::catalogs_for;
pub use table::register_table;
