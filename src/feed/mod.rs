//! The stream API: steps in apply order, following a branch, and the cursor.

mod change_feed;
mod cursor;
mod cursor_file;
mod event;
mod head;
mod lag;
mod open_window;
mod option_names;
mod parts;
mod reader;
mod replica_reading;
mod resume;
mod schema_changes;

pub use change_feed::ChangeFeed;
pub use cursor::Cursor;
pub use cursor_file::{CursorFile, StoredCursor};
pub use event::{FeedEvent, FeedStep};
pub use lag::Lag;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) use resume::is_of_table;
pub use schema_changes::AcceptSchema;
