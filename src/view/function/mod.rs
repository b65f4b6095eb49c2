//! Functions whose results do not depend on the order of rows. No session registers them.

mod exact_sum;
mod in_order;
mod least;
mod least_groups;
mod least_rows;
mod ranks;
mod scalar;
mod totals;

pub(super) use exact_sum::exact_sum;
pub(super) use in_order::in_order;
pub(super) use least::Least;
pub(super) use least_rows::{Depth, Supply};
pub(super) use scalar::Helper;
