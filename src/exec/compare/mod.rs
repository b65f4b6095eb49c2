//! Finds what differs between the rows that a step lost and those that it gained.
//!
//! Lost {a, a, b} and gained {a, c}: delete a and b, insert c. Equal rows count separately.
//! `align` and `difference_sketch` discard most equal rows cheaply; `cancel` settles the rest, and
//! `pair` makes updates of what is left. Nothing here knows of files.

mod align;
mod bloom_filter;
mod buckets;
mod cancel;
mod difference_sketch;
mod fingerprint;
mod grace_hash;
mod key_table;
mod keys;
mod pair;
#[cfg(test)]
mod test_rows;

pub(super) use align::{Aligner, equal_rows};
pub(super) use bloom_filter::BloomFilter;
pub(super) use buckets::Buckets;
pub(super) use cancel::cancel;
pub(super) use difference_sketch::Imbalance;
pub(crate) use difference_sketch::Sketch;
pub(super) use fingerprint::Fingerprint;
pub(super) use grace_hash::{Built, Matching, Sets, Table, build, match_all};
pub(super) use key_table::KeyTable;
pub(crate) use keys::encode;
pub(super) use keys::{ComparedColumns, Key};
pub(super) use pair::{Changes, pair};
