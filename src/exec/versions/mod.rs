//! The versions of a table's rows, each with the commits that began and ended it.
//!
//! The rows at the window's start and its inserts begin versions, and its deletes end them. Of equal
//! rows, the n-th delete ends the n-th version. `operator` streams the rows whose key no delete has,
//! and `ends` matches the few others.

mod ends;
mod operator;

pub(crate) use operator::VersionsExec;
