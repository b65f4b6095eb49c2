//! Opens a SQLite file.

use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::{Connection, OpenFlags, Statement};

use super::failure::DriverError;

#[derive(Clone)]
pub(crate) struct SqliteFile {
    pub path: PathBuf,
    /// Whether a reader may take it that nothing writes the file.
    pub is_immutable: bool,
    /// How long to wait for another connection's lock.
    pub busy_timeout: Duration,
}

impl SqliteFile {
    pub fn open_to_read(&self) -> Result<Connection, DriverError> {
        let path = percent_encode(self.path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
        let uri = format!("file:{path}?immutable={}", self.is_immutable);
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
        self.open(uri.into(), flags)
    }

    pub fn open_to_write(&self, may_create: bool) -> Result<Connection, DriverError> {
        let mut flags = OpenFlags::SQLITE_OPEN_READ_WRITE;
        flags.set(OpenFlags::SQLITE_OPEN_CREATE, may_create);
        self.open(self.path.clone(), flags)
    }

    fn open(&self, name: PathBuf, flags: OpenFlags) -> Result<Connection, DriverError> {
        let opened = Connection::open_with_flags(name, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX);
        let connection = opened.map_err(|error| match error {
            // The driver's message ends in the name as it was encoded.
            rusqlite::Error::SqliteFailure(code, Some(message)) => {
                let problem = message.split(": ").next().map(str::to_owned);
                rusqlite::Error::SqliteFailure(code, problem)
            }
            error => error,
        })?;
        connection.busy_timeout(self.busy_timeout)?;
        Ok(connection)
    }
}

/// Prepares `query`, whose parameters are numbered as in PostgreSQL: `$1`, `$2` and so on.
pub(crate) fn bound_statement<'a>(
    connection: &'a Connection,
    query: &str,
    parameters: &[String],
) -> rusqlite::Result<Statement<'a>> {
    let mut statement = connection.prepare(query)?;
    for (value, number) in parameters.iter().zip(1..) {
        statement.raw_bind_parameter(format!("${number}").as_str(), value)?;
    }
    Ok(statement)
}
