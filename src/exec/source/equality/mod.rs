//! Resolves a run's equality deletes to rows: one table of their keys, and one scan of each data
//! file's key columns. The earliest delete that hits a row decides its step.

mod delete_set;
mod deleted_rows;
mod file_search;
mod key_probe;
mod key_range;
mod run_lookup;

pub(super) use run_lookup::Lookup;
