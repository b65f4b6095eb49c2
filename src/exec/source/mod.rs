//! Reads the rows that a step changed in its files.

mod equal_pages;
mod equality;
mod file_id;
mod follower_cache;
mod footers;
mod key_deletes;
mod narrow;
mod position_deletes;
mod positions;
mod read_spec;
mod row_source;
mod side_by_side;
mod step_source;
mod unmatched_rows;

pub(crate) use follower_cache::{FollowerCache, LookupCache};
pub(super) use footers::fetch_footers_ahead;
pub(super) use key_deletes::read_key_deletes;
pub(super) use position_deletes::positions_cache;
pub(super) use row_source::{RowSource, file_reader};
pub(super) use step_source::StepSource;
pub(super) use unmatched_rows::Candidates;
