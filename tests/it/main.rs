//! The one integration-test binary.

#[path = "../support/mod.rs"]
mod support;

mod live;
mod writer;
