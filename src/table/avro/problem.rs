//! How decoding fails.

use std::borrow::Cow;

use crate::model::Error;
use crate::storage::Files;

/// Why a file's bytes cannot be decoded. Plain text converts to damage.
#[derive(Debug, PartialEq)]
pub(crate) enum Problem {
    Damage(Cow<'static, str>),
    /// The file may be healthy, and is past a limit or uses something that is not read.
    Unsupported(Cow<'static, str>),
}

pub(crate) type Decoded<T> = Result<T, Problem>;

impl Problem {
    pub fn unsupported(reason: impl Into<Cow<'static, str>>) -> Self {
        Problem::Unsupported(reason.into())
    }

    /// The error for the file at `location`.
    pub fn in_file(self, files: &Files, location: &str) -> Error {
        match self {
            Problem::Damage(problem) => files.corrupt(location, problem),
            Problem::Unsupported(reason) => Error::unsupported(format!(
                "{} cannot be read ({reason}); rewrite it, or choose a window that does not need it",
                files.resolve(location)
            )),
        }
    }
}

impl From<&'static str> for Problem {
    fn from(problem: &'static str) -> Self {
        Problem::Damage(problem.into())
    }
}

impl From<String> for Problem {
    fn from(problem: String) -> Self {
        Problem::Damage(problem.into())
    }
}
