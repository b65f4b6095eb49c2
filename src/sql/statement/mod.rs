//! Parses, loads and runs a statement without blocking a thread.

mod endless;
mod run;
mod show_tables;

pub use run::{load_tables, parse_sql, sql, sql_with_options};
