//! The rules that a feed needs in DataFusion's analyzer and optimizers.

mod apply_order;
mod keep_deletes;
mod ready_query;

pub(crate) use apply_order::MatchApplyOrder;
pub(crate) use keep_deletes::{KeepDeletes, NAME};
pub(crate) use ready_query::ReadyQuery;
