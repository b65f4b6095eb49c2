//! Avro data and delete files.
//!
//! `blocks` fetches a file from front to back, `open` picks the chosen rows from its blocks, and
//! each `column` gathers its values. The encoding itself is read by the code that reads manifests.

mod blocks;
mod column;
mod fields;
mod open;

pub(super) use open::open;
