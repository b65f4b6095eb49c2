//! The one integration-test binary.

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod caches;
mod catalogs;
mod cluster;
mod codecs;
mod fixtures;
mod fuzz;
mod harness;
mod history;
mod live;
mod memory;
mod properties;
mod pushdown;
mod quirks;
mod slt;
mod sources;
mod types;
mod writer;
