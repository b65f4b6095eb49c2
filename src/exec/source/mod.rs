//! Reads the rows that a step changed in its files.

mod equality;
mod file_id;
mod footers;
mod kept;
mod key_deletes;
mod position_deletes;
mod read_spec;
mod rewrite;
mod rows;
mod step_source;
mod twins;
mod unmatched;

pub(super) use footers::fetch_footers_ahead;
pub(crate) use kept::FollowerCache;
pub(super) use key_deletes::read_key_deletes;
pub(super) use position_deletes::positions_cache;
pub(super) use rows::{RowSource, file_reader};
pub(super) use step_source::StepSource;
pub(super) use unmatched::Candidates;
