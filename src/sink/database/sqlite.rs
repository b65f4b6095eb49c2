//! SQLite. A file has one writer at a time, so the replicas of one process take turns.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use async_trait::async_trait;
use itertools::Itertools;
use sqlx::sqlite::{SqliteConnectOptions, SqliteConnection};
use sqlx::{ConnectOptions, Connection, Executor, Row};
use tokio::sync::{Mutex, OwnedMutexGuard};
use uuid::Uuid;

use super::engine::{Engine, MARK_NAME, Occupant, POSITION_COLUMNS, TextRow, mark};
use super::layout::{Column, Layout, ValueKind};
use super::migration::{Migration, rename};
use super::rows::{ColumnValues, Rows, duplicate_key};
use super::target::{Target, TargetName, check_no_nul, name_list, quoted};
use super::text::as_text;
use crate::catalog::{DatabaseKind, is_lasting};
use crate::model::{Error, Result};

const SCHEMA: &str = "main";
const ROW_ADDRESS: &str = "_rowid_";
const MOST_PARAMETERS: usize = 32_766;
const ROWS_PER_STATEMENT: usize = 512;
const PRIMARY_KEY_VIOLATED: &str = "1555";

pub(super) struct Sqlite {
    connection: SqliteConnection,
    turns: Arc<Mutex<()>>,
    turn: Option<OwnedMutexGuard<()>>,
}

/// A value in one of SQLite's storage classes.
enum Cell {
    Null,
    Integer(i64),
    Real(f64),
    Text(String),
    Blob(Vec<u8>),
}

impl Sqlite {
    pub async fn connect(
        options: &SqliteConnectOptions,
        turns: Arc<Mutex<()>>,
        may_create: bool,
    ) -> Result<Self> {
        // With foreign keys on, making a table anew would delete the rows that refer to it.
        let options = options.clone().read_only(false).foreign_keys(false);
        let options = options.create_if_missing(may_create).disable_statement_logging();
        let connection = options.connect().await.map_err(|error| {
            failed_to(&format!("cannot open {}", options.get_filename().display()), error)
        })?;
        Ok(Sqlite { connection, turns, turn: None })
    }

    async fn insert_range(
        &mut self,
        insert: &str,
        columns: &[Vec<Cell>],
        rows: Range<usize>,
    ) -> sqlx::Result<()> {
        let tuple = format!("({})", vec!["?"; columns.len()].join(","));
        let statement = format!("{insert} {}", vec![tuple.as_str(); rows.len()].join(","));
        let mut query = sqlx::query(&statement);
        for row in rows {
            for column in columns {
                query = match &column[row] {
                    Cell::Null => query.bind(None::<i64>),
                    Cell::Integer(number) => query.bind(*number),
                    Cell::Real(number) => query.bind(*number),
                    Cell::Text(text) => query.bind(text.as_str()),
                    Cell::Blob(bytes) => query.bind(bytes.as_slice()),
                };
            }
        }
        self.connection.execute(query).await.map(drop)
    }

    /// No `ALTER TABLE` changes a key or a type. The table is empty.
    async fn create_again(&mut self, target: &Target, migration: &Migration<'_>) -> Result<()> {
        const DEPENDENTS: &str = "SELECT sql FROM main.sqlite_schema WHERE tbl_name = $1 \
            AND type IN ('index', 'trigger') AND sql IS NOT NULL AND name != $2";
        const COLUMNS: &str = "SELECT name, type || iif(\"notnull\", ' NOT NULL', '') \
            || coalesce(' DEFAULT (' || dflt_value || ')', ''), CAST(hidden AS text) \
            FROM pragma_table_xinfo($1)";
        let table = target.sql();
        let Occupant::Replica { id } = self.occupant(target).await? else {
            return Err(Error::bug("a locked replica lost its mark"));
        };
        let mut of_user = self.query(COLUMNS, &[&target.table]).await?;
        of_user.retain(|row| migration.old.all().iter().all(|column| column.name != row[0]));
        if let Some(generated) = of_user.iter().find(|row| row[2] != "0") {
            return Err(Error::destination(format!(
                "SQLite: a new key or type would lose the generated column `{}`; \
                 drop that, sync again, and then create it anew",
                generated[0]
            )));
        }
        self.set_aside(target, &migration.dropped).await?;
        // Renames reach the text of indexes, triggers and views.
        for statement in migration.renames(&table) {
            self.execute(&statement).await?;
        }
        let dependents = self.query(DEPENDENTS, &[&target.table, &hash_index(target)]).await?;
        self.execute(&format!("DROP TABLE {table}")).await?;
        self.create(target, migration.new, id).await?;
        for column in of_user {
            let definition = format!("{} {}", quoted(&column[0]), column[1]);
            self.execute(&format!("ALTER TABLE {table} ADD COLUMN {definition}")).await?;
        }
        self.index(target, migration.new).await?;
        for statement in dependents.concat() {
            self.execute(&statement).await?;
        }
        Ok(())
    }

    /// Gives `columns` other names, which it returns, and drops their indexes as PostgreSQL would.
    /// A view that uses one is an error: SQLite would read its quoted name as a string from then on.
    async fn set_aside(&mut self, target: &Target, columns: &[&Column]) -> Result<Vec<String>> {
        const USERS: &str =
            "SELECT type, name FROM main.sqlite_schema WHERE type != 'table' AND instr(sql, $1)";
        let mut names = Vec::new();
        for column in columns {
            let aside = format!("_iceberg_changes_dropped_{}_", names.len());
            self.execute(&rename(&target.sql(), &column.name, &aside)).await?;
            for user in self.query(USERS, &[&aside]).await? {
                let (kind, name) = (&user[0], &user[1]);
                if kind != "index" {
                    return Err(Error::destination(format!(
                        "SQLite: the {kind} `{name}` uses the dropped column `{}`; \
                         drop that, sync again, and then create it anew",
                        column.name
                    )));
                }
                self.execute(&format!("DROP INDEX main.{}", quoted(name))).await?;
            }
            names.push(aside);
        }
        Ok(names)
    }
}

#[async_trait]
impl Engine for Sqlite {
    fn row_address(&self) -> &'static str {
        ROW_ADDRESS
    }

    fn literal_function(&self) -> &'static str {
        "quote"
    }

    fn check_names(&self, layout: &Layout) -> Result<()> {
        let hidden = (!layout.has_key()).then_some(ROW_ADDRESS);
        let names = layout.columns.iter().map(|column| column.name.as_str());
        let names = hidden.into_iter().chain(names).collect_vec();
        if let Some(name) = names.iter().duplicates_by(|name| name.to_ascii_lowercase()).next() {
            let clashing = names.iter().filter(|other| other.eq_ignore_ascii_case(name));
            return Err(Error::invalid(format!(
                "SQLite takes `{}` for one name; rename a column, or leave it out with `columns`",
                clashing.format("` and `")
            )));
        }
        names.into_iter().try_for_each(check_no_nul)
    }

    async fn resolve(&mut self, name: &TargetName) -> Result<Target> {
        const SPELLING: &str = "SELECT name FROM main.sqlite_schema WHERE name = $1 COLLATE NOCASE";
        if let Some(schema) = name.schema.as_ref().filter(|schema| *schema != SCHEMA) {
            return Err(Error::invalid(format!(
                "SQLite has no schema `{schema}`; name the replica without one"
            )));
        }
        check_no_nul(&name.table)?;
        let existing = self.query(SPELLING, &[&name.table]).await?.concat().pop();
        Ok(Target { schema: SCHEMA.to_owned(), table: existing.unwrap_or(name.table.clone()) })
    }

    async fn occupant(&mut self, target: &Target) -> Result<Occupant> {
        const DEFINITION: &str = "SELECT coalesce(sql, '') FROM main.sqlite_schema \
            WHERE name = $1 COLLATE NOCASE AND type != 'trigger'";
        Ok(match self.query(DEFINITION, &[&target.table]).await?.concat().pop() {
            None => Occupant::Nothing,
            Some(definition) => {
                Occupant::marked(definition.rsplit_once(MARK_NAME).map_or("", |(_, check)| check))
            }
        })
    }

    async fn schemas_with_positions(&mut self) -> Result<Vec<String>> {
        let occupant = self.occupant(&Target::positions_in(SCHEMA)).await?;
        Ok(Vec::from_iter((occupant != Occupant::Nothing).then(|| SCHEMA.to_owned())))
    }

    async fn begin_writing(&mut self, _target: &Target, is_first: bool) -> Result<()> {
        self.turn = Some(self.turns.clone().lock_owned().await);
        if is_first {
            // In the other journal modes, readers and the writer lock each other out.
            self.execute("PRAGMA journal_mode = WAL").await?;
        }
        self.execute("BEGIN IMMEDIATE").await?;
        if is_first {
            let table = Target::positions_in(SCHEMA).sql();
            self.execute(&format!("CREATE TABLE IF NOT EXISTS {table} {POSITION_COLUMNS}")).await?;
        }
        Ok(())
    }

    async fn begin_reading(&mut self) -> Result<()> {
        self.execute("BEGIN DEFERRED").await.map(drop)
    }

    async fn commit(&mut self) -> Result<()> {
        self.execute("COMMIT").await?;
        self.turn = None;
        Ok(())
    }

    async fn execute(&mut self, statement: &str) -> Result<u64> {
        let done = self.connection.execute(sqlx::query(statement).persistent(false)).await;
        Ok(done.map_err(failed)?.rows_affected())
    }

    async fn query(&mut self, statement: &str, parameters: &[&str]) -> Result<Vec<TextRow>> {
        let query = parameters.iter().fold(sqlx::query(statement), |query, text| query.bind(*text));
        let rows = self.connection.fetch_all(query).await.map_err(failed)?;
        let texts = rows.iter().map(|row| (0..row.len()).map(|at| row.try_get(at)).collect());
        texts.collect::<sqlx::Result<Vec<TextRow>>>().map_err(failed)
    }

    async fn create(&mut self, target: &Target, layout: &Layout, id: Uuid) -> Result<()> {
        let mut parts = vec![definitions(&layout.all())];
        if layout.has_key() {
            parts.push(format!("PRIMARY KEY ({})", name_list(&layout.identity())));
        }
        let (table, parts) = (target.sql(), parts.join(", "));
        self.execute(&format!("CREATE TABLE {table} ({parts}, {})", mark(id))).await.map(drop)
    }

    async fn migrate(&mut self, target: &Target, migration: &Migration<'_>) -> Result<()> {
        let table = target.sql();
        let changes_type =
            migration.kept.iter().any(|kept| sql_type(&kept.old.kind) != sql_type(&kept.new.kind));
        if migration.changes_key() || changes_type {
            return self.create_again(target, migration).await;
        }
        let dropped = self.set_aside(target, &migration.dropped).await?;
        let drops = dropped.iter().map(|name| format!("ALTER TABLE {table} DROP COLUMN {name}"));
        let additions = migration.additions(&table, definitions);
        for statement in [drops.collect(), migration.renames(&table), additions].concat() {
            self.execute(&statement).await?;
        }
        Ok(())
    }

    async fn index(&mut self, target: &Target, layout: &Layout) -> Result<()> {
        if layout.has_key() {
            return Ok(());
        }
        let (index, table) = (quoted(&hash_index(target)), quoted(&target.table));
        let columns = name_list(&layout.identity());
        let statement = format!("CREATE INDEX IF NOT EXISTS main.{index} ON {table} ({columns})");
        self.execute(&statement).await.map(drop)
    }

    async fn create_staging(
        &mut self,
        name: &str,
        columns: &[&Column],
        key: &[&Column],
    ) -> Result<String> {
        let table = format!("temp.{name}");
        self.execute(&format!("DROP TABLE IF EXISTS {table}")).await?;
        self.execute(&format!("CREATE TABLE {table} ({})", definitions(columns))).await?;
        if !key.is_empty() {
            let key = name_list(key);
            self.execute(&format!("CREATE INDEX {table}_key ON {name} ({key})")).await?;
        }
        Ok(table)
    }

    async fn analyze_staging(&mut self, _table: &str, _key: &[&Column]) -> Result<()> {
        Ok(())
    }

    async fn clear_staging(&mut self, table: &str) -> Result<()> {
        self.execute(&format!("DELETE FROM {table}")).await.map(drop)
    }

    async fn insert(&mut self, table: &str, rows: &Rows) -> Result<()> {
        let columns: Vec<_> =
            rows.columns.iter().map(|column| cells(rows, column)).try_collect()?;
        let insert = format!("INSERT INTO {table} ({}) VALUES", name_list(&rows.column_list()));
        let at_once = (MOST_PARAMETERS / columns.len().max(1)).clamp(1, ROWS_PER_STATEMENT);
        for start in (0..rows.count).step_by(at_once) {
            let range = start..rows.count.min(start + at_once);
            let Err(error) = self.insert_range(&insert, &columns, range.clone()).await else {
                continue;
            };
            // SQLite does not say which row it refused.
            if error.as_database_error().and_then(|e| e.code()).as_deref()
                == Some(PRIMARY_KEY_VIOLATED)
            {
                for row in range {
                    if self.insert_range(&insert, &columns, row..row + 1).await.is_err() {
                        return Err(duplicate_key(&rows.describe(row)).caused_by(error));
                    }
                }
            }
            return Err(failed(error));
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    async fn close(self: Box<Self>) {
        self.connection.close().await.ok();
    }
}

fn cells(rows: &Rows, column: &ColumnValues) -> Result<Vec<Cell>> {
    let values = &column.values;
    Ok(match column.column.kind {
        ValueKind::Boolean | ValueKind::Int | ValueKind::Long => {
            let numbers = cast(values, &DataType::Int64)?;
            let numbers = numbers.as_primitive::<Int64Type>().iter();
            numbers.map(|number| number.map_or(Cell::Null, Cell::Integer)).collect()
        }
        ValueKind::Float | ValueKind::Double => {
            let cell = |number: Option<f64>| match number {
                None => Cell::Null,
                // SQLite would store NULL.
                Some(number) if number.is_nan() => Cell::Text("NaN".to_owned()),
                Some(number) => Cell::Real(number),
            };
            cast(values, &DataType::Float64)?
                .as_primitive::<Float64Type>()
                .iter()
                .map(cell)
                .collect()
        }
        ValueKind::Binary => {
            let blobs = cast(values, &DataType::LargeBinary)?;
            let blobs = blobs.as_binary::<i64>().iter();
            blobs.map(|blob| blob.map_or(Cell::Null, |blob| Cell::Blob(blob.to_vec()))).collect()
        }
        _ => {
            let (mut encode, nulls) = (as_text(column)?, values.logical_nulls());
            let cell = |row| {
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    return Ok(Cell::Null);
                }
                let mut text = Vec::new();
                encode(row, &mut text)
                    .map_err(|what| rows.cannot_hold("SQLite", &column.column, row, what))?;
                String::from_utf8(text).map(Cell::Text).map_err(|_| Error::bug("text is not UTF-8"))
            };
            (0..rows.count).map(cell).try_collect()?
        }
    })
}

fn hash_index(target: &Target) -> String {
    format!("_{}_row_hash", target.table)
}

fn definitions(columns: &[&Column]) -> String {
    let define = |column: &&Column| format!("{} {}", quoted(&column.name), sql_type(&column.kind));
    columns.iter().map(define).join(", ")
}

fn sql_type(kind: &ValueKind) -> &'static str {
    match kind {
        ValueKind::Boolean | ValueKind::Int | ValueKind::Long => "INTEGER",
        // A column that is declared REAL turns -0.0 into 0.0.
        ValueKind::Float | ValueKind::Double => "",
        ValueKind::Binary => "BLOB",
        _ => "TEXT",
    }
}

fn failed(error: sqlx::Error) -> Error {
    failed_to("SQLite", error)
}

fn failed_to(action: &str, error: sqlx::Error) -> Error {
    let problem = error.as_database_error().map_or(error.to_string(), |e| e.message().to_owned());
    let message = format!("{action}: {problem}");
    if is_lasting(DatabaseKind::Sqlite, &error) {
        Error::destination(message).caused_by(error)
    } else {
        Error::unavailable(message).caused_by(error)
    }
}
