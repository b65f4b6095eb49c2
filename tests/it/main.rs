//! The one integration-test binary.

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod caches;
mod catalogs;
mod cluster;
mod codecs;
mod diff;
mod embedding;
mod fixtures;
mod fuzz;
mod harness;
mod history;
mod layout;
mod live;
mod live_joins;
mod memory;
mod properties;
mod pushdown;
mod queries;
mod quirks;
mod rewrites;
mod slt;
mod sources;
mod spilling;
mod statistics;
mod sync;
mod types;
mod views;
mod workarounds;
mod writer;
