//! Which errors of a database are worth a retry.

#[derive(Clone, Copy)]
pub(crate) enum DatabaseKind {
    Postgres,
    Sqlite,
}

/// The classes of an unsupported feature; a wrong value; a violated constraint; a wrong login; a
/// dependent object; a wrong database, schema, table or privilege; a limit; and a trigger's error.
const POSTGRES_CLASSES: [&str; 10] = ["0A", "22", "23", "28", "2B", "3D", "3F", "42", "54", "P0"];
/// A wrong statement; a file that is forbidden, read-only, corrupt, missing or no database; and a
/// value that is too large or of the wrong type.
const SQLITE_CODES: [i32; 9] = [1, 3, 8, 1544, 11, 14, 26, 18, 20];
const SQLITE_CONSTRAINT: i32 = 19;

/// Whether the same call would fail again.
pub(crate) fn is_lasting(kind: DatabaseKind, error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Configuration(_) | sqlx::Error::Tls(_) => true,
        sqlx::Error::Io(error) => error.kind() == std::io::ErrorKind::InvalidData,
        sqlx::Error::Database(error) => error.code().is_some_and(|code| match kind {
            DatabaseKind::Postgres => POSTGRES_CLASSES.iter().any(|class| code.starts_with(class)),
            DatabaseKind::Sqlite => code.parse().is_ok_and(|code: i32| {
                SQLITE_CODES.contains(&code) || code & 0xff == SQLITE_CONSTRAINT
            }),
        }),
        _ => false,
    }
}
