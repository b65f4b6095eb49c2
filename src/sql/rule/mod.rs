//! The rules that a feed needs in DataFusion's analyzer and optimizers.

mod apply_order;
mod group_by_views;
mod keep_deletes;
mod needs_grant;
mod one_plan;
mod shallow_expressions;
mod spilling;

pub(crate) use apply_order::MatchApplyOrder;
pub(crate) use group_by_views::GroupByViews;
pub(crate) use keep_deletes::{KeepDeletes, MarkFilters};
pub(crate) use needs_grant::NeedsGrant;
pub(crate) use one_plan::OnePlan;
pub(crate) use shallow_expressions::ShallowExpressions;
pub(crate) use spilling::Spilling;
