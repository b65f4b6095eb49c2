//! Queries that follow a table: the unbounded operator, and what must hold above it.

mod exec;
mod unbuffered;

pub(crate) use exec::LiveChangesExec;
pub use unbuffered::is_live;
pub(crate) use unbuffered::{Unbuffer, never_finishes};
