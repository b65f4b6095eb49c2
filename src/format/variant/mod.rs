//! Variants, shredded or not, in one encoding.

mod canonical;
mod tree;

pub(crate) use canonical::canonical_variants;
