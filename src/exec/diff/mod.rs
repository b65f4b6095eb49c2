//! The changes that turn one whole table or view into another.

mod input;
mod operator;
mod suspects;

pub(crate) use input::DiffInput;
pub(crate) use operator::DiffExec;
