//! The labels on a feed's rows, in both dialects.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Error, Result, Side, one_of};

/// What happened to a row: the value of `_change_type`.
///
/// ```
/// use datafusion_iceberg_changes::ChangeType;
///
/// assert_eq!("update_preimage".parse::<ChangeType>()?, ChangeType::UpdateBefore);
/// assert!(ChangeType::try_from(None).is_err());
/// # Ok::<(), datafusion_iceberg_changes::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ChangeType {
    /// The row left the table.
    Delete,
    /// The old version of an updated row.
    UpdateBefore,
    /// The row entered the table.
    Insert,
    /// The new version of an updated row.
    UpdateAfter,
}

impl ChangeType {
    const ALL: [ChangeType; 4] =
        [Self::Delete, Self::UpdateBefore, Self::Insert, Self::UpdateAfter];

    /// The label in `dialect`.
    pub fn name(self, dialect: Dialect) -> &'static str {
        match (dialect, self) {
            (Dialect::Iceberg, Self::Delete) => "DELETE",
            (Dialect::Iceberg, Self::UpdateBefore) => "UPDATE_BEFORE",
            (Dialect::Iceberg, Self::Insert) => "INSERT",
            (Dialect::Iceberg, Self::UpdateAfter) => "UPDATE_AFTER",
            (Dialect::Spark, Self::Delete) => "delete",
            (Dialect::Spark, Self::UpdateBefore) => "update_preimage",
            (Dialect::Spark, Self::Insert) => "insert",
            (Dialect::Spark, Self::UpdateAfter) => "update_postimage",
        }
    }

    /// Whether a replica must remove the row, rather than add it.
    pub fn is_removal(self) -> bool {
        matches!(self, Self::Delete | Self::UpdateBefore)
    }

    pub(crate) fn of(side: Side, paired: bool) -> Self {
        match (side, paired) {
            (Side::Delete, false) => Self::Delete,
            (Side::Delete, true) => Self::UpdateBefore,
            (Side::Insert, false) => Self::Insert,
            (Side::Insert, true) => Self::UpdateAfter,
        }
    }
}

impl fmt::Display for ChangeType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name(Dialect::Iceberg))
    }
}

impl FromStr for ChangeType {
    type Err = Error;

    /// Accepts both dialects, in any letter case.
    fn from_str(text: &str) -> Result<Self> {
        let labels = [Dialect::Iceberg, Dialect::Spark]
            .into_iter()
            .flat_map(|dialect| Self::ALL.map(|change| (change.name(dialect), change)));
        choose("change type", text, labels)
    }
}

impl TryFrom<Option<&str>> for ChangeType {
    type Error = Error;

    /// Parses a value of a `_change_type` column. NULL is an error, never a skipped row.
    fn try_from(text: Option<&str>) -> Result<Self> {
        text.ok_or_else(|| Error::invalid("a change type cannot be NULL"))?.parse()
    }
}

/// Whose names the change columns and labels follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    /// Iceberg's changelog: `INSERT`, `_change_ordinal`, `_commit_snapshot_id`.
    #[default]
    Iceberg,
    /// Spark 4.2 and Delta: `insert`, `_commit_version`.
    Spark,
}

impl FromStr for Dialect {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        choose("`dialect`", text, [("iceberg", Self::Iceberg), ("spark", Self::Spark)])
    }
}

/// The choice that `text` names, in any letter case.
pub(super) fn choose<T: Copy>(
    what: &str,
    text: &str,
    choices: impl IntoIterator<Item = (&'static str, T)>,
) -> Result<T> {
    let choices: Vec<_> = choices.into_iter().collect();
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    chosen.map(|(_, choice)| *choice).ok_or_else(|| {
        let valid = one_of(text, choices.iter().map(|(name, _)| name));
        Error::invalid(format!("unknown {what} '{text}'; {valid}"))
    })
}
