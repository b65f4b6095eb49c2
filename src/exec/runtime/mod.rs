//! A query's cores and memory, and rows that spill to disk when memory is short.

mod batch_memory;
mod resources;
mod scatter;
mod spill;
mod stand_in;

pub(crate) use batch_memory::compacted;
pub(super) use batch_memory::memory_of;
pub(crate) use resources::parallelism;
pub(super) use resources::{Cores, Resources, memory_limit};
pub(super) use scatter::Scatter;
pub(crate) use spill::SpillBuffer;
pub(super) use spill::SpillBuffers;
pub(super) use stand_in::StandIn;
