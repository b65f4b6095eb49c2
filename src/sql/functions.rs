//! The names of the table functions.

use crate::model::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Function {
    Changes,
    Events,
    Plan,
    Snapshots,
    /// What Spark's `CHANGES` clause is rewritten to.
    Clause,
}

impl Function {
    pub const ALL: [Function; 5] =
        [Self::Changes, Self::Events, Self::Plan, Self::Snapshots, Self::Clause];

    pub fn usage(self) -> &'static str {
        match self {
            Self::Changes => "changes(table, from [, to] [, name => value ...])",
            Self::Events => "change_events(table, from [, to] [, name => value ...])",
            Self::Plan => "change_plan(table, from [, to] [, name => value ...])",
            Self::Snapshots => "snapshots(table)",
            Self::Clause => {
                "changes_clause(...) only as `table CHANGES FROM VERSION a TO VERSION b`"
            }
        }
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
