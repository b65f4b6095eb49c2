//! The ends of a window, as a caller names them.

use std::fmt;

use chrono::{DateTime, SecondsFormat, Utc};
use serde::{Deserialize, Serialize};

/// One end of a window. `from` is exclusive and `to` inclusive.
///
/// ```
/// use datafusion_iceberg_changes::Bound;
///
/// assert_eq!(Bound::from("4120983"), Bound::Snapshot(4120983));
/// assert_eq!(Bound::from("main~1"), Bound::Named("main~1".into()));
/// assert_eq!(Bound::from(None::<i64>), Bound::Open);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Bound {
    /// SQL's NULL: the empty table as `from`, the current snapshot as `to`.
    #[default]
    Open,
    /// A snapshot id, the only bound that is safe to keep as a cursor.
    Snapshot(i64),
    /// A branch or tag; else an ancestor of any bound (`main~1`, `4120983~1`), a common ancestor (`main...audit`), a sequence
    /// number (`seq:41`) or a time (`2024-01-31 12:00`, `2 hours ago`, `yesterday`).
    Named(String),
    /// The snapshot with this sequence number on `main`.
    Sequence(i64),
    /// The snapshot that was current at this time.
    Time(DateTime<Utc>),
    /// Spark's time: the newest ancestor of `main` that was committed by then. It differs from
    /// [`Time`](Self::Time) after a fast-forward or a rollback.
    CommittedBy(DateTime<Utc>),
    /// Spark's version: a sequence number up to the table's last, else a snapshot id.
    Version(i64),
    /// The parent of another bound. As `from`, it makes that bound inclusive.
    ParentOf(Box<Bound>),
}

impl From<i64> for Bound {
    fn from(snapshot_id: i64) -> Self {
        Bound::Snapshot(snapshot_id)
    }
}

impl From<&str> for Bound {
    fn from(text: &str) -> Self {
        text.trim().parse().map_or_else(|_| Bound::Named(text.to_owned()), Bound::Snapshot)
    }
}

impl From<DateTime<Utc>> for Bound {
    fn from(time: DateTime<Utc>) -> Self {
        Bound::Time(time)
    }
}

impl<T: Into<Bound>> From<Option<T>> for Bound {
    fn from(bound: Option<T>) -> Self {
        bound.map_or(Bound::Open, Into::into)
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Bound::Open => f.write_str("NULL"),
            Bound::Snapshot(id) => write!(f, "{id}"),
            Bound::Named(name) => write!(f, "'{}'", name.escape_debug()),
            Bound::Sequence(number) => write!(f, "'seq:{number}'"),
            Bound::Time(time) | Bound::CommittedBy(time) => {
                write!(f, "'{}'", time.to_rfc3339_opts(SecondsFormat::AutoSi, true))
            }
            Bound::Version(version) => write!(f, "version {version}"),
            Bound::ParentOf(child) => write!(f, "the parent of {child}"),
        }
    }
}
