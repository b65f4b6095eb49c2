//! Runs a plan. `step.rs` shows a step's way: read, cancel, pair, label.
//!
//! Each of these uses only those before it: `runtime`, `compare`, `schedule`, `source`, `emit`,
//! `step`, `operator`.

mod compare;
mod emit;
mod operator;
mod runtime;
mod schedule;
mod source;
mod step;

#[cfg(feature = "proto")]
pub(crate) use operator::{ChangesExec, DifferenceExec, ExecSpec};
pub(crate) use operator::{Ordered, PlannedFeed};
pub(crate) use source::FollowerCache;
