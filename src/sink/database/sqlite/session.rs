//! Runs statements off the runtime's workers. A batch is inserted while the next one is read.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use itertools::Itertools;
use parking_lot::Mutex;
use rusqlite::functions::FunctionFlags;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode, InterruptHandle, ffi, params_from_iter};

use super::types::{Cells, definitions};
use crate::driver::{DriverError, SqliteFile, bound_statement};
use crate::model::{Error, Result, blocking, spawn};
use crate::sink::database::connection::TextRow;
use crate::sink::database::replica::{Column, Refusal, Rows, duplicate_key, name_list};

/// Tells -0.0 from 0.0, which no function of SQLite's does.
pub(super) const IS_NEGATIVE_ZERO: &str = "_iceberg_changes_is_negative_zero";
/// The log would otherwise stay as large as the largest transaction.
const MOST_IDLE_LOG_BYTES: usize = 4 << 20;
const CELLS_AT_ONCE: usize = 128;

pub(super) struct Session {
    connection: Arc<Mutex<Connection>>,
    interrupt: Interrupt,
    path: PathBuf,
    identity: Option<(u64, u64)>,
    inserting: Option<BoxFuture<'static, Result<()>>>,
    staging_tables: Vec<String>,
}

/// Ends the running statement when it is dropped.
struct Interrupt(InterruptHandle);

impl Drop for Interrupt {
    fn drop(&mut self) {
        self.0.interrupt();
    }
}

impl Session {
    pub async fn connect(file: &SqliteFile, may_create: bool) -> Result<Self> {
        let file = file.clone();
        blocking(move || {
            let cannot = |error| failed_to(&format!("cannot open {}", file.path.display()), error);
            let connection = open(&file, may_create).map_err(cannot)?;
            let path = std::path::absolute(&file.path).unwrap_or(file.path);
            Ok(Session {
                interrupt: Interrupt(connection.get_interrupt_handle()),
                connection: Arc::new(Mutex::new(connection)),
                identity: identity(&path),
                path,
                inserting: None,
                staging_tables: Vec::new(),
            })
        })
        .await
    }

    /// SQLite goes on writing to a file that has been removed or replaced.
    pub fn is_still_named(&self) -> bool {
        identity(&self.path) == self.identity
    }

    pub async fn call<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.flush().await?;
        let connection = self.connection.clone();
        blocking(move || work(&mut connection.lock()).map_err(failed)).await
    }

    /// Returns how many rows the last of the statements changed.
    pub async fn execute(&mut self, statements: &str) -> Result<u64> {
        let statements = statements.to_owned();
        self.call(move |connection| {
            connection.execute_batch(&statements).map(|()| connection.changes())
        })
        .await
    }

    pub async fn query(&mut self, statement: &str, parameters: &[&str]) -> Result<Vec<TextRow>> {
        let statement = statement.to_owned();
        let parameters = parameters.iter().map(ToString::to_string).collect_vec();
        self.call(move |connection| {
            let mut statement = bound_statement(connection, &statement, &parameters)?;
            let width = statement.column_count();
            statement.raw_query().mapped(|row| (0..width).map(|at| row.get(at)).collect()).collect()
        })
        .await
    }

    pub async fn create_staging(&mut self, columns: &[&Column], key: &[&Column]) -> Result<String> {
        let table = self.create_temporary(&format!("({})", definitions(columns))).await?;
        if !key.is_empty() {
            let (name, key) = (table.trim_start_matches("temp."), name_list(key));
            self.execute(&format!("CREATE INDEX {table}_key ON {name} ({key})")).await?;
        }
        Ok(table)
    }

    pub async fn create_temporary(&mut self, definition: &str) -> Result<String> {
        let table = format!("temp._iceberg_changes_{}", self.staging_tables.len());
        self.execute(&format!("CREATE TABLE {table} {definition}")).await?;
        self.staging_tables.push(table.clone());
        Ok(table)
    }

    pub async fn drop_staging(&mut self) -> Result<()> {
        let drops = self
            .staging_tables
            .drain(..)
            .map(|table| format!("DROP TABLE IF EXISTS {table};"))
            .join("");
        self.execute(&drops).await.map(drop)
    }

    pub async fn insert(&mut self, table: &str, rows: Rows) -> Result<()> {
        let (table, cells) = (table.to_owned(), Cells::of_each_column(&rows)?);
        self.flush().await?;
        let connection = self.connection.clone();
        let inserting = blocking(move || insert(&connection.lock(), &table, &rows, &cells));
        self.inserting = Some(spawn(inserting).boxed());
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<()> {
        match self.inserting.take() {
            Some(inserting) => inserting.await,
            None => Ok(()),
        }
    }

    /// Closing may write the log back. A call that is still running closes it when it ends.
    pub async fn close(self) {
        let Session { connection, interrupt, .. } = self;
        if let Some(connection) = Arc::into_inner(connection) {
            blocking(move || Ok(connection.into_inner().close().is_ok())).await.ok();
        }
        drop(interrupt);
    }
}

/// A statement takes several rows, since each opens the table and seeks its end anew.
fn insert(connection: &Connection, table: &str, rows: &Rows, cells: &[Cells]) -> Result<()> {
    let names = name_list(&rows.column_list());
    let values = format!("({})", vec!["?"; cells.len()].join(","));
    let mut done = 0;
    for at_once in [(CELLS_AT_ONCE / cells.len().max(1)).max(1), 1] {
        if rows.count - done < at_once {
            continue;
        }
        // Any error ends the transaction. With `OR FAIL`, no journal is kept to undo the statement.
        let all_values = vec![values.as_str(); at_once].join(",");
        let insert = format!("INSERT OR FAIL INTO {table} ({names}) VALUES {all_values}");
        let mut insert = connection.prepare_cached(&insert).map_err(failed)?;
        while rows.count - done >= at_once {
            let values =
                (done..done + at_once).flat_map(|row| cells.iter().map(move |all| all.get(row)));
            let inserted = insert.execute(params_from_iter(values));
            inserted.map_err(|error| match error.sqlite_error() {
                // SQLite does not say which key it refused, but counts the rows before it.
                Some(code) if code.extended_code.get() == ffi::SQLITE_CONSTRAINT_PRIMARYKEY => {
                    let before = (connection.changes() as usize).min(at_once - 1);
                    duplicate_key(&rows.describe(done + before))
                }
                _ => failed(error),
            })?;
            done += at_once;
        }
    }
    Ok(())
}

fn open(file: &SqliteFile, may_create: bool) -> Result<Connection, DriverError> {
    let connection = file.open_to_write(may_create)?;
    connection.pragma_update(None, "journal_size_limit", MOST_IDLE_LOG_BYTES as i64)?;
    connection.create_scalar_function(IS_NEGATIVE_ZERO, 1, FunctionFlags::SQLITE_DETERMINISTIC, |call| {
        Ok(matches!(call.get_raw(0), ValueRef::Real(zero) if zero == 0.0 && zero.is_sign_negative()))
    })?;
    Ok(connection)
}

/// On Windows an open file cannot be removed.
fn identity(path: &Path) -> Option<(u64, u64)> {
    #[cfg(unix)]
    use std::os::unix::fs::MetadataExt;
    #[cfg(unix)]
    return path.metadata().ok().map(|file| (file.dev(), file.ino()));
    #[cfg(not(unix))]
    path.exists().then_some((0, 0))
}

pub(super) fn failed(error: rusqlite::Error) -> Error {
    failed_to("SQLite", error.into())
}

fn failed_to(action: &str, error: DriverError) -> Error {
    let code = match &error {
        DriverError::Sqlite(error) => error.sqlite_error(),
        _ => None,
    };
    let refusal = code.and_then(|code| match code.extended_code.get() {
        ffi::SQLITE_CONSTRAINT_PRIMARYKEY | ffi::SQLITE_CONSTRAINT_UNIQUE => {
            Some(Refusal::Duplicate)
        }
        _ => matches!(code.code, ErrorCode::ConstraintViolation | ErrorCode::TooBig)
            .then_some(Refusal::Other),
    });
    Refusal::or_other_failure(refusal, format!("{action}: {error}"), error)
}
