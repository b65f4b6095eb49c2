//! Runs a plan. `step.rs` shows a step's way: read, cancel, pair, label.
//!
//! Each of these uses only those before it: `runtime`, `compare`, `schedule`, `source`, `verdict`,
//! `emit`, `step`, `difference`, `operator`, `versions`, `diff`, `join`, `window`.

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
mod window;

#[cfg(feature = "sqlite")]
pub(crate) use compare::Sketch;
pub(crate) use compare::encode as row_bytes;
pub(crate) use diff::{DiffExec, DiffInput};
pub(crate) use difference::Differ;
pub(crate) use operator::{ChangesExec, Ordered, PlannedFeed, Replan, apply_order, as_phase_key};
#[cfg(feature = "proto")]
pub(crate) use operator::{DifferenceExec, ExecSpec};
#[cfg(feature = "command")]
pub(crate) use runtime::parallelism;
pub(crate) use runtime::{SpillBuffer, compacted};
pub(crate) use source::{FollowerCache, LookupCache};
pub(crate) use value_equality::comparable;
pub(crate) use verdict::Verdict;
pub(crate) use versions::VersionsExec;

type Plan = std::sync::Arc<dyn datafusion::physical_plan::ExecutionPlan>;

/// `plan`, whose joins and windows keep to the memory pool. No codec can send the result.
pub(crate) fn with_spilling(plan: Plan) -> datafusion::error::Result<Plan> {
    window::with_chunked_windows(join::with_spilling_joins(plan)?)
}
