//! One file for each bug of DataFusion's that would give a query on our tables wrong rows.

mod dynamic_filters;
mod mark_joins;

pub(crate) use dynamic_filters::{VetDynamicFilters, with_rules};
pub(crate) use mark_joins::RefreshMarkJoins;
