//! A reader's place in a table's history: its stored `format`, its `file`, and what it means.

mod belonging;
mod file;
mod format;
mod lag;
mod option_names;
mod view;

pub(crate) use belonging::is_of_table;
pub(super) use belonging::{
    another_table, check_not_ahead, check_version, name_was_reused, options_in_schema,
};
pub use file::{CursorFile, StoredCursor};
pub use format::{Cursor, TableCursor, ViewCursor};
pub use lag::Lag;
