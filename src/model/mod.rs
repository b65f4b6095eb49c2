//! The vocabulary that every other folder shares: requests, labels, values, errors and metrics.

mod bound;
mod change_type;
mod error;
mod options;

pub use bound::Bound;
pub use change_type::{ChangeType, Dialect};
pub use error::{Detail, Error, Result};
pub(crate) use error::{one_of, printable};
pub use options::{ChangesOptions, Deletes, Shape};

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

    pub fn other(self) -> Side {
        match self {
            Side::Delete => Side::Insert,
            Side::Insert => Side::Delete,
        }
    }
}
