//! The stream API: steps in apply order, following a branch, and the cursor.

mod change_feed;
mod cursor;
mod cursor_file;
mod reader;
mod resume;

pub use change_feed::{ChangeFeed, FeedEvent, FeedStep};
pub use cursor::Cursor;
pub use cursor_file::CursorFile;
