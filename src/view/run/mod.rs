//! Derives one step of a view, as a series of DataFusion plans.
//!
//! Each plan is built from the rows of those before it: a change that turns out to be empty ends
//! the work above it, and the keys of any other go down to the files.

mod change;
mod derivation;
mod known_groups;
mod lookup;
mod rows;
mod scans;
mod stages;
mod state;
mod step;
mod summary;
mod top;

pub(crate) use state::State;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) use state::{StateEntry, StateReader, damaged};
pub(crate) use step::{PlannedStep, StepRows};
