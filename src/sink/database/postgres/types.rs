//! The names and types that PostgreSQL has for a replica's columns.

use itertools::Itertools;

use crate::model::{Error, Result};
use crate::sink::database::replica::{Column, ValueKind, check_no_nul, quoted};

/// PostgreSQL cuts a longer name without an error.
const LONGEST_NAME: usize = 63;
const SYSTEM_COLUMNS: [&str; 6] = ["tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"];

pub(super) fn check_name(name: &str) -> Result<()> {
    if name.len() > LONGEST_NAME {
        return Err(Error::invalid(format!(
            "the name `{name}` is longer than PostgreSQL's limit of {LONGEST_NAME} bytes; \
             use a shorter one, or leave such a column out with `columns`"
        )));
    }
    check_no_nul(name)
}

pub(super) fn check_column_name(name: &str) -> Result<()> {
    if SYSTEM_COLUMNS.contains(&name) {
        return Err(Error::invalid(format!(
            "every table in PostgreSQL has a system column `{name}`; \
             rename the table's column, or leave it out with `columns`"
        )));
    }
    check_name(name)
}

/// A text as a literal, whatever `standard_conforming_strings` is.
pub(super) fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', r"\\").replace('\'', "''"))
}

pub(super) fn definitions(columns: &[&Column]) -> String {
    let define = |column: &&Column| format!("{} {}", quoted(&column.name), sql_type(&column.kind));
    columns.iter().map(define).join(", ")
}

pub(super) fn sql_type(kind: &ValueKind) -> String {
    let name = match kind {
        ValueKind::Decimal { precision, scale } => return format!("numeric({precision}, {scale})"),
        ValueKind::Boolean => "boolean",
        ValueKind::Int => "integer",
        ValueKind::Long => "bigint",
        ValueKind::Float => "real",
        ValueKind::Double => "double precision",
        ValueKind::Date => "date",
        ValueKind::Time => "time",
        ValueKind::Timestamp => "timestamp",
        ValueKind::Timestamptz => "timestamptz",
        // PostgreSQL's timestamps would round them to microseconds.
        ValueKind::TimestampNs | ValueKind::TimestamptzNs => "text",
        ValueKind::String | ValueKind::Unknown => "text",
        ValueKind::Uuid => "uuid",
        ValueKind::Binary => "bytea",
        ValueKind::Json { .. } => "jsonb",
    };
    name.to_owned()
}
