//! Turns DataFusion's optimized plan into a tree of repeatable operators.

mod aggregate;
mod builder;
mod calls;
mod distinct;
mod first_ranks;
mod first_rows;
mod operators;
mod padding;
mod refusal;
mod window;

pub(super) use builder::Builder;
pub(super) use refusal::check_repeatable;
pub(crate) use refusal::refused;
