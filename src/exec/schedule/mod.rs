//! Deals a plan's files out to partitions. Partitions share nothing, so each can run anywhere.

mod assign;
mod file_group;
mod step_work;

pub(super) use assign::{Schedule, schedule};
pub(super) use file_group::FileGroup;
pub(super) use step_work::{FilePart, Partitions, StepWork};
