//! The feed as DataFusion's execution plans.

mod changes;
mod dynamic_filters;
mod estimate;
mod exec_spec;
mod explain;
mod ordering;
mod output_stream;
mod planned_feed;
mod shuffle;
mod shuffled_rows;

pub(crate) use changes::{ChangesExec, Ordered};
pub(crate) use dynamic_filters::Replan;
#[cfg(feature = "proto")]
pub(crate) use exec_spec::ExecSpec;
pub(crate) use ordering::{apply_order, as_phase_key};
pub(crate) use planned_feed::PlannedFeed;
#[cfg(feature = "proto")]
pub(crate) use shuffle::DifferenceExec;
