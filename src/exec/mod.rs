//! Runs a plan. `step.rs` shows a step's way: read, cancel, pair, label.
//!
//! Each of these uses only those before it: `runtime`, `compare`, `schedule`, `source`, `verdict`,
//! `emit`, `step`, `difference`, `operator`, `versions`, `diff`, `join`.

mod compare;
mod diff;
mod difference;
mod emit;
mod join;
mod operator;
mod runtime;
mod schedule;
mod source;
mod step;
mod value_equality;
mod verdict;
mod versions;

#[cfg(feature = "sqlite")]
pub(crate) use compare::Sketch;
pub(crate) use compare::encode as row_bytes;
pub(crate) use diff::{DiffExec, DiffInput};
pub(crate) use difference::Differ;
pub(crate) use join::with_spilling_joins;
pub(crate) use operator::{ChangesExec, Ordered, PlannedFeed, Replan, apply_order, as_phase_key};
#[cfg(feature = "proto")]
pub(crate) use operator::{DifferenceExec, ExecSpec};
pub(crate) use runtime::{SpillBuffer, compacted};
pub(crate) use source::{FollowerCache, LookupCache};
pub(crate) use value_equality::comparable;
pub(crate) use verdict::Verdict;
pub(crate) use versions::VersionsExec;
