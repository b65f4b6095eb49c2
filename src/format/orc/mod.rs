//! ORC files.
//!
//! `footer` reads a file's tail, and `columns` its schema. `open` chooses stripes by their
//! `statistics`, and each `stripe` is fetched whole, for the chosen columns, and decoded in batches.
//! `orc-rust` does the decoding, and sees only what `library` shows it, once the `streams` are checked.

mod columns;
mod footer;
mod integers;
mod library;
mod open;
mod statistics;
mod streams;
mod stripe;
mod timestamps;

pub(super) use open::open;
