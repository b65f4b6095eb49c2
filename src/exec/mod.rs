//! Runs a plan: reads the changed rows, cancels equal ones, pairs updates, and labels them.

mod align;
mod buckets;
mod difference;
mod explain;
mod group;
mod key_search;
mod keys;
mod label;
mod lookup;
mod operator;
mod partition;
mod resources;
mod rewrite;
mod rows;
mod schedule;
mod shelves;
mod shuffle;
mod spec;

pub(crate) use operator::{ChangesExec, Ordered};
#[cfg(feature = "proto")]
pub(crate) use shuffle::DifferenceExec;
#[cfg(feature = "proto")]
pub(crate) use spec::ExecSpec;
pub(crate) use spec::PlannedFeed;
