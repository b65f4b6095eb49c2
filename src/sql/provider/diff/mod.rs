//! `diff()`: the changes that turn one table or view into another.
//!
//! It is a feed of one step, whose source holds its two sides. So the keep-deletes rule, the access
//! hook and parameters treat it as they do any feed.

mod columns;
mod comparison;
mod opened;

pub(crate) use comparison::{Comparison, Operand};
pub(super) use opened::OpenedDiff;
