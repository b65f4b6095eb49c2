//! The name of a replica, and names in SQL.

use std::fmt;

use itertools::Itertools;

use super::schema::Column;
use crate::model::{Error, Result};

/// The table of positions, in each schema that has a replica.
pub(crate) const POSITIONS: &str = "_iceberg_changes";

/// A replica's name as it was asked for.
#[derive(Clone, Debug)]
pub(crate) struct TargetName {
    pub schema: Option<String>,
    pub table: String,
}

impl TargetName {
    /// Reads `[SCHEMA.]NAME`, where double quotes enclose a part that holds a dot.
    pub fn parse(text: &str) -> Result<Self> {
        let mut is_quoted = false;
        let parts = text.split(|character| {
            is_quoted ^= character == '"';
            character == '.' && !is_quoted
        });
        let unquoted = |part: &str| match part.strip_prefix('"').and_then(|p| p.strip_suffix('"')) {
            Some(inner) => inner.replace("\"\"", "\""),
            None => part.to_owned(),
        };
        let parts = parts.map(unquoted).collect_vec();
        match parts.as_slice() {
            _ if is_quoted || parts.contains(&String::new()) => None,
            [table] => Some(TargetName { schema: None, table: table.clone() }),
            [schema, table] => {
                Some(TargetName { schema: Some(schema.clone()), table: table.clone() })
            }
            _ => None,
        }
        .ok_or_else(|| Error::invalid(format!("`{text}` is not like NAME or SCHEMA.NAME")))
    }
}

/// A table of a database.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Target {
    pub schema: String,
    pub table: String,
}

impl Target {
    pub fn new(schema: &str, table: &str) -> Self {
        Target { schema: schema.to_owned(), table: table.to_owned() }
    }

    pub fn positions_in(schema: &str) -> Self {
        Target::new(schema, POSITIONS)
    }

    pub fn sql(&self) -> String {
        format!("{}.{}", quoted(&self.schema), quoted(&self.table))
    }
}

/// Without the schema that each database has by default.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.schema.as_str() {
            "public" | "main" => f.write_str(&self.table),
            schema => write!(f, "{schema}.{}", self.table),
        }
    }
}

pub(crate) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub(crate) fn name_list(columns: &[&Column]) -> String {
    columns.iter().map(|column| quoted(&column.name)).join(", ")
}

/// No statement can hold it.
pub(crate) fn check_no_nul(name: &str) -> Result<()> {
    if name.contains('\0') {
        return Err(Error::invalid(format!("the name `{name}` has a NUL character; rename it")));
    }
    Ok(())
}
