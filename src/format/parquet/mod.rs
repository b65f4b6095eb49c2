//! Parquet files.
//!
//! `open` chooses the rows, by the footer's `statistics`. `fetch` brings their pages' bytes, each
//! `chunk` unpacks its pages, and `decode` turns them into batches of a size that fits in memory.

mod chunk;
mod decode;
mod fetch;
mod footer;
mod open;
mod page_contents;
mod page_queue;
mod statistics;
mod thrift;

pub(super) use open::open;
