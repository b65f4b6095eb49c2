//! The stream API: steps in apply order, following a branch, and the cursor.
//!
//! A `ChangeFeed` or `ReplicaFeed` says what to read. The `reader` turns it into `event`s, and
//! moves a `cursor`.

mod accept_schema;
mod change_feed;
mod cursor;
mod event;
mod reader;
mod replica_feed;
mod view_reader;
mod view_step;

pub use accept_schema::AcceptSchema;
pub use change_feed::ChangeFeed;
pub(crate) use change_feed::Reloads;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) use cursor::is_of_table;
pub use cursor::{Cursor, CursorFile, Lag, StoredCursor, TableCursor, ViewCursor};
pub use event::{FeedEvent, FeedStep};
pub use replica_feed::ReplicaFeed;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) use view_step::{ViewStep, head_of};
