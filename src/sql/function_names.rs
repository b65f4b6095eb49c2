//! The names of the table functions.

use crate::model::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Function {
    Changes,
    Events,
    Plan,
    Snapshots,
    History,
    TableAt,
    Diff,
}

impl Function {
    pub const ALL: [Function; 7] = [
        Self::Changes,
        Self::Events,
        Self::Plan,
        Self::Snapshots,
        Self::History,
        Self::TableAt,
        Self::Diff,
    ];

    pub fn usage(self) -> &'static str {
        match self {
            Self::Changes => "changes(table, from [, to] [, name => value ...])",
            Self::Events => "change_events(table, from [, to] [, name => value ...])",
            Self::Plan => "change_plan(table, from [, to] [, name => value ...])",
            Self::Snapshots => "snapshots(table)",
            Self::History => "history(table, from [, to] [, name => value ...])",
            Self::TableAt => "table_at(table, bound)",
            Self::Diff => "diff(a, b [, from [, to]] [, name => value ...])",
        }
    }

    /// The names of its first arguments, which are tables.
    pub fn tables(self) -> &'static [&'static str] {
        if self == Self::Diff { &["a", "b"] } else { &["table"] }
    }

    pub fn name(self) -> &'static str {
        self.usage().split('(').next().unwrap_or_default()
    }
}

pub(super) fn snowflake_clause(table: &str) -> Error {
    Error::invalid(format!(
        "Snowflake's CHANGES(...) AT(...) is not supported; use changes('{table}', from, to)"
    ))
}
