//! Amazon S3 and stores that speak its protocol.

mod bucket;
mod region;
mod signing;

pub(super) use bucket::build;
