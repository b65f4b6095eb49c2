//! A query's cores and memory, and rows that spill to disk when memory is short.

mod resources;
mod scatter;
mod spill;

pub(super) use resources::{Cores, Resources, memory_limit, parallelism};
pub(super) use scatter::Scatter;
pub(crate) use spill::SpillBuffer;
pub(super) use spill::{SpillBuffers, memory_of};
