//! An exact change feed for Apache Iceberg tables.

mod feed;
mod lake;
mod model;

pub use feed::*;
pub use lake::*;
pub use model::{Bound, ChangeType, ChangesOptions, Deletes, Detail, Dialect, Error, Result, Shape};
