//! Runs a plan: reads the changed rows, cancels equal ones, pairs updates, and labels them.

mod align;
mod buckets;
mod difference;
mod explain;
mod filters;
mod group;
mod job;
mod key_search;
mod keys;
mod label;
mod lookup;
mod operator;
mod partition;
mod pushdown;
mod resources;
mod rewrite;
mod rows;
mod schedule;
mod shelves;
mod shuffle;

pub(crate) use filters::{Conjunct, Filters, Rule};
#[cfg(feature = "proto")]
pub(crate) use job::Job;
pub(crate) use job::{Operators, Query};
pub(crate) use operator::{ChangesExec, Ordered};
#[cfg(feature = "proto")]
pub(crate) use shuffle::DifferenceExec;
