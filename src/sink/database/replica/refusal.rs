//! Errors that are due to a table's rows, and that a later commit may therefore end.

use crate::driver::DriverError;
use crate::model::Error;

pub(crate) const KEY_REMEDY: &str = "repair the table, choose another key, or sync without one";

/// Why a database does not take the rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Refusal {
    /// By a key, a unique index or an exclusion constraint.
    Duplicate,
    TooLongForIndex,
    Other,
}

/// The source of such an error.
#[derive(Debug, thiserror::Error)]
#[error("the database refuses the rows")]
struct Refused {
    kind: Refusal,
    #[source]
    cause: Option<DriverError>,
}

impl Refusal {
    pub fn of(error: &Error) -> Option<Self> {
        let refused = std::error::Error::source(error)?.downcast_ref::<Refused>()?;
        Some(refused.kind)
    }

    pub fn error(self, message: String) -> Error {
        Error::destination(message).caused_by(Refused { kind: self, cause: None })
    }

    /// The error for any failure of a database, which is a refusal if it has a `kind`.
    pub fn or_other_failure(kind: Option<Self>, message: String, cause: DriverError) -> Error {
        match kind {
            Some(kind) => {
                Error::destination(message).caused_by(Refused { kind, cause: Some(cause) })
            }
            None if cause.is_lasting() => Error::destination(message).caused_by(cause),
            None => Error::unavailable(message).caused_by(cause),
        }
    }
}

pub(crate) fn duplicate_key(key: &str) -> Error {
    Refusal::Other.error(format!("the key {key} is a duplicate; {KEY_REMEDY}"))
}
