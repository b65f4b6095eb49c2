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

pub use accept_schema::AcceptSchema;
pub use change_feed::ChangeFeed;
pub(crate) use change_feed::Reloads;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) use cursor::is_of_table;
pub use cursor::{Cursor, CursorFile, Lag, StoredCursor};
pub use event::{FeedEvent, FeedStep};
pub use replica_feed::ReplicaFeed;
