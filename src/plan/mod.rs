//! Turns a window's steps into the files to read. It opens no data file.

mod compaction;
mod context;
mod delta_plan;
mod equality;
mod evidence;
mod expired_base;
mod key_only;
mod labels;
mod live;
mod planner;
mod position_deletes;
mod transition;

pub(crate) use delta_plan::{CarriedFile, EqualityDelete, EqualityRun, Lifetime, common_prefix};
pub use delta_plan::{DeltaPlan, Fallback, FileChange, Step, Strategy};
pub(crate) use planner::plan;
