//! ORC files.
//!
//! `footer` reads a file's tail, and `columns` its schema. `open` chooses stripes by their
//! `statistics`, and each `stripe` is fetched whole, for the chosen columns, and decoded in batches.
//! `orc-rust` does the decoding, and sees only what `library` shows it, after some `checks`.

mod checks;
mod columns;
mod footer;
mod library;
mod open;
mod statistics;
mod stripe;

pub(super) use open::open;
