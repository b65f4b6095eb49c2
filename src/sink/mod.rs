//! Delivers a feed to a destination that owns its cursor.

mod command;
mod cursor_store;
mod delivery;
mod destination;
mod stdout;

pub use command::CommandSink;
pub use delivery::{CommitReport, Delivery, Ending};
pub use destination::{Sink, SinkCursor};
pub use stdout::{StdoutSink, unbuffered_stdout};
