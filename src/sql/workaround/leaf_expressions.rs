//! The two rules that move a struct's fields, such as `after.id`, towards the scans, are turned off.
//!
//! They fail queries that rename columns, <https://github.com/apache/datafusion/issues/25446>, or
//! that join on a field, <https://github.com/apache/datafusion/issues/22895>. A feed gains nothing
//! from them, since it reads whole columns.

pub(super) const RULES: [&str; 2] = ["extract_leaf_expressions", "push_down_leaf_projections"];
