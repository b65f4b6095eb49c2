//! A feed bound to a table: its window of steps, its filters, and how far down they can go.

mod bound_feed;
mod bounds;
mod coercion;
mod deleted_row;
mod expressions;
mod filters;
mod history;
mod key_set;
mod limits;
mod predicate;
mod pushdown;
mod query;
mod relative_time;
mod replaced;
mod timestamps;
mod uuids;
mod window;

pub(crate) use bound_feed::BoundFeed;
pub(crate) use coercion::before_coercion;
pub(crate) use deleted_row::with_stand_in;
pub(crate) use expressions::parse_filter;
pub(crate) use expressions::{
    advice_to_quote, fields_read, has_parameter, is_self_contained, prepare, rename_columns,
    substitute, unqualified,
};
#[cfg(feature = "proto")]
pub(crate) use filters::Filters;
pub(crate) use filters::{Conjunct, Rule, column_names, deleted_fields};
pub(crate) use key_set::KeySet;
pub(crate) use limits::{ChainPlanner, make_shallow, parse_within_limits, parser_dialect, shallow};
pub(crate) use predicate::{Predicate, kept};
pub(crate) use pushdown::{Pushdown, cannot_fail};
pub(crate) use query::Query;
pub(crate) use timestamps::{all_in_microseconds, has_far_time, in_microseconds};
pub(crate) use uuids::{as_uuid, uuid_functions};
pub use window::snapshot_at;
pub(crate) use window::{Bounds, Commit, Window};
