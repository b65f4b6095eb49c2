//! What a follower keeps from one commit to the next, so that an upsert costs what it changes.
//!
//! For each data file that equality deletes reach, it keeps an index of the live rows' keys in
//! memory, and the keys and rows on local disk. All of it follows from files that never change.
//! Whatever is missing, damaged or over a budget is read from the table again.

mod budget;
mod cache;
mod disk_rows;
mod disk_values;
mod key_index;
mod lookups;

pub(crate) use cache::FollowerCache;
pub(super) use cache::Keeper;
pub(super) use key_index::KeyIndex;
pub(super) use lookups::KeyLookup;
pub(crate) use lookups::LookupCache;
