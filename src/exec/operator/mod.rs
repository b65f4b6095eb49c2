//! The feed as DataFusion's execution plans.

mod changes;
mod explain;
mod output_stream;
mod planned_feed;
mod shuffle;
mod spec;
mod tagging;

#[cfg(feature = "proto")]
pub(crate) use changes::ChangesExec;
pub(crate) use changes::Ordered;
pub(crate) use planned_feed::PlannedFeed;
#[cfg(feature = "proto")]
pub(crate) use shuffle::DifferenceExec;
#[cfg(feature = "proto")]
pub(crate) use spec::ExecSpec;
