//! Resolves a run's equality deletes to rows: one table of their keys, and one scan of each data
//! file's key columns. The earliest delete that hits a row decides its step.

mod deaths;
mod delete_set;
mod key_range;
mod lookup;
mod probe;
mod search;

pub(super) use lookup::Lookup;
