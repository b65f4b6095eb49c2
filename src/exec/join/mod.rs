//! Lets DataFusion's joins spill.
//!
//! DataFusion still does all the joining. A build side that does not fit is dealt into buckets with
//! its probe side, and each pair of buckets is joined alone.

mod buckets;
mod build_side;
mod hashed;
mod operator;
mod rows;

pub(super) use operator::with_spilling_joins;
