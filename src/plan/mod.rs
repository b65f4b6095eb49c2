//! Turns a window's steps into the files to read. It opens no data file.

mod context;
mod delta_plan;
mod equality;
mod evidence;
mod groups;
mod key_only;
mod live;
mod planner;

pub use delta_plan::{
    CarriedFile, DeltaPlan, EqualityDelete, EqualityRun, Fallback, FileChange, Lifetime, Step,
    Strategy,
};
pub(crate) use equality::EqualityIndex;
pub(crate) use groups::{bounds_of, most_telling};
pub(crate) use planner::plan;
