//! Statements that the crate's `sql` function runs or checks itself.

mod endless;
mod show_tables;

pub(crate) use endless::check_finishes;
pub(crate) use show_tables::{show_tables, tables_to_show};
