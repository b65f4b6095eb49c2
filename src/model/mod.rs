//! The vocabulary that every other folder shares: requests, labels, values, errors and metrics.

mod bound;
mod change_type;
mod error;
mod metrics;
mod options;
mod output;
mod possible;
mod types;
mod value;

pub use bound::Bound;
pub use change_type::{ChangeType, Dialect};
pub use error::{Detail, Error, Result};
pub(crate) use error::{one_of, printable};
pub(crate) use metrics::Metrics;
pub use options::{ChangesOptions, Deletes, Shape};
pub(crate) use output::{Label, Output, Pairing};
pub(crate) use possible::{Comparison, Evidence, Keep, Orderings, Summary, Test};
pub(crate) use types::{arrow_field, arrow_schema, arrow_type, batch_of, promotes, variant_fields};
pub(crate) use value::Value;

/// Which of a step's two states a changed row belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    /// In the base only.
    Delete = 0,
    /// In the head only.
    Insert = 1,
}

impl Side {
    /// Both sides, in apply order.
    pub const BOTH: [Side; 2] = [Side::Delete, Side::Insert];
}
