//! What a database's error says, and whether a retry is worth it.

use std::error::Error as _;
use std::io;

use itertools::Itertools;
use rusqlite::ErrorCode;
use tokio_postgres::error::DbError;

/// A lost connection; a deadlock; a lack of resources; a lock or object in use; a cancelled
/// statement or a restart; a timeout of the transaction; and a failing disk.
const PASSING_IN_POSTGRES: [&str; 9] =
    ["08", "40", "53", "55P03", "55006", "57", "25P03", "25P04", "58"];

#[derive(Debug, thiserror::Error)]
pub(crate) enum DriverError {
    /// A setting, or a file that it names, cannot be used.
    #[error("{0}")]
    Settings(String),
    #[error("it does not answer")]
    Timeout,
    #[error("{}", postgres_message(.0))]
    Postgres(#[from] tokio_postgres::Error),
    #[error("{}", sqlite_message(.0))]
    Sqlite(#[from] rusqlite::Error),
}

impl DriverError {
    /// What a PostgreSQL server said, if the error is its own.
    pub fn report(&self) -> Option<&DbError> {
        match self {
            DriverError::Postgres(error) => error.as_db_error(),
            _ => None,
        }
    }

    /// Whether the same call would fail again.
    pub fn is_lasting(&self) -> bool {
        match self {
            DriverError::Settings(_) => true,
            DriverError::Timeout => false,
            DriverError::Postgres(error) => match error.as_db_error() {
                // A pooler has one code for all of its errors.
                Some(report) if report.code().code() == "08P01" => {
                    ["authentication", "unsupported", "no such"]
                        .iter()
                        .any(|words| report.message().contains(words))
                }
                Some(report) => {
                    !PASSING_IN_POSTGRES.iter().any(|code| report.code().code().starts_with(code))
                }
                None => match error.source().and_then(|cause| cause.downcast_ref::<io::Error>()) {
                    // This is how a certificate is refused.
                    Some(cause) => cause.kind() == io::ErrorKind::InvalidData,
                    None => error.source().is_some(),
                },
            },
            DriverError::Sqlite(error) => !matches!(
                error.sqlite_error_code(),
                Some(
                    ErrorCode::DatabaseBusy
                        | ErrorCode::DatabaseLocked
                        | ErrorCode::OutOfMemory
                        | ErrorCode::OperationInterrupted
                        | ErrorCode::SystemIoFailure
                        | ErrorCode::DiskFull
                        | ErrorCode::FileLockingProtocolFailed
                        | ErrorCode::SchemaChanged
                )
            ),
        }
    }
}

/// With the server's detail, which shows a key or a view, and its hint.
fn postgres_message(error: &tokio_postgres::Error) -> String {
    let Some(report) = error.as_db_error() else {
        return std::iter::successors(Some(error as &dyn std::error::Error), |error| {
            (*error).source()
        })
        .join(": ");
    };
    // `CASCADE` would drop what the user has built on a replica.
    let hint = report.hint().filter(|hint| !hint.contains("CASCADE"));
    let parts = [Some(report.message()), report.detail(), report.where_(), hint];
    parts
        .into_iter()
        .flatten()
        .map(|part| part.trim_end_matches('.'))
        .join("; ")
        .replace('\n', "; ")
}

/// Without the statement, which may be very long.
fn sqlite_message(error: &rusqlite::Error) -> String {
    match error {
        rusqlite::Error::SqlInputError { msg, .. } => msg.clone(),
        error => error.to_string(),
    }
}
