//! Parquet files.
//!
//! `open` chooses the rows, by the footer's `statistics` and `bloom` filters. `fetch` brings their
//! pages' bytes, each `chunk` gives its pages to `unpack`, and `decode` turns them into batches of a size
//! that fits in memory.

mod bloom;
mod chunk;
mod decode;
mod equal_pages;
mod fetch;
mod footer;
mod open;
mod page_contents;
mod page_queue;
mod statistics;
mod thrift;
mod unpack;
mod writers;

pub(crate) use equal_pages::SharedValues;
pub(super) use equal_pages::shared_values;
pub(super) use footer::SMALL_REMOTE_FILE;
pub(super) use open::{fetch_footer, open};
