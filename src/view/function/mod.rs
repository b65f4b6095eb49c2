//! Functions whose results do not depend on the order of rows. No session registers them.

mod exact_sum;
mod in_order;
mod scalar;

pub(super) use exact_sum::exact_sum;
pub(super) use in_order::in_order;
pub(super) use scalar::Helper;
