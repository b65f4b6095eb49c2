//! What an engine installs: the functions, rules and planners, as values.

mod changes_extension;
mod rebuild;

pub use changes_extension::{ChangesExtension, register};
