//! PostgreSQL. Rows go in by binary `COPY`, which runs as a task while the next ones are encoded.

use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use itertools::Itertools;
use sqlx::postgres::{PgConnectOptions, PgConnection, PgDatabaseError};
use sqlx::{ConnectOptions, Connection, Executor, Row};
use tokio::sync::mpsc;
use uuid::Uuid;

use super::binary_copy::{HEADER, TRAILER, encode};
use super::engine::{Engine, MARK_NAME, Occupant, POSITION_COLUMNS, TextRow, mark};
use super::layout::{Column, Layout, ValueKind};
use super::migration::Migration;
use super::rows::{KEY_REMEDY, Rows};
use super::target::{POSITIONS, Target, TargetName, check_no_nul, name_list, quoted};
use crate::catalog::{DatabaseKind, is_lasting};
use crate::model::{Error, Result, spawn};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const MOST_LOCK_WAIT: Duration = Duration::from_secs(3);
/// PostgreSQL cuts a longer name without an error.
const LONGEST_NAME: usize = 63;
const QUEUED_BATCHES: usize = 2;

pub(super) struct Postgres {
    /// Away while a copy runs, and after one that failed.
    connection: Option<PgConnection>,
    copy: Option<RunningCopy>,
    /// The table that this transaction made.
    created: Option<String>,
}

struct RunningCopy {
    table: String,
    batches: mpsc::Sender<Vec<u8>>,
    done: BoxFuture<'static, Result<PgConnection>>,
}

impl Postgres {
    pub async fn connect(options: &PgConnectOptions) -> Result<Self> {
        let mut options = options.clone().disable_statement_logging();
        if options.get_application_name().is_none() {
            options = options.application_name("iceberg-changes");
        }
        let server = format!("{}:{}", options.get_host(), options.get_port());
        let connection = tokio::time::timeout(CONNECT_TIMEOUT, options.connect()).await;
        let connection = connection
            .map_err(|_| Error::unavailable(format!("PostgreSQL at {server} does not answer")))?
            .map_err(|error| {
                failed_to(&format!("cannot connect to PostgreSQL at {server}"), error)
            })?;
        Ok(Postgres { connection: Some(connection), copy: None, created: None })
    }

    async fn connection(&mut self) -> Result<&mut PgConnection> {
        self.flush().await?;
        self.connection.as_mut().ok_or_else(|| Error::bug("a failed connection was used"))
    }

    async fn start_copy(&mut self, table: &str, columns: String) -> Result<()> {
        self.flush().await?;
        let connection = self.connection.take();
        let mut connection =
            connection.ok_or_else(|| Error::bug("a failed connection was used"))?;
        // A reader whose snapshot is older than a new table would find it empty, unless it is frozen.
        let freeze = self.created.take_if(|created| created == table).is_some();
        let statement =
            format!("COPY {table} ({columns}) FROM STDIN (FORMAT binary, FREEZE {freeze})");
        let (batches, mut queue) = mpsc::channel::<Vec<u8>>(QUEUED_BATCHES);
        let done = spawn(async move {
            let mut copy = connection.copy_in_raw(&statement).await.map_err(failed)?;
            copy.send(HEADER).await.map_err(failed)?;
            while let Some(batch) = queue.recv().await {
                copy.send(batch).await.map_err(failed)?;
            }
            copy.send(TRAILER).await.map_err(failed)?;
            copy.finish().await.map_err(failed)?;
            Ok(connection)
        });
        self.copy = Some(RunningCopy { table: table.to_owned(), batches, done: done.boxed() });
        Ok(())
    }

    async fn lock(&mut self, target: &Target) -> Result<()> {
        const LOCK: &str =
            "SELECT pg_advisory_xact_lock(hashtext('iceberg-changes'), hashtext($1))::text";
        self.execute("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
        self.query(LOCK, &[&target.sql()]).await.map(drop)
    }

    /// In a transaction of its own, so that first loads do not wait for each other.
    async fn create_positions(&mut self, schema: &str) -> Result<()> {
        const SCHEMA: &str = "SELECT nspname::text FROM pg_namespace WHERE nspname = $1";
        let positions = Target::positions_in(schema);
        self.lock(&positions).await?;
        if self.query(SCHEMA, &[schema]).await?.is_empty() {
            self.execute(&format!("CREATE SCHEMA {}", quoted(schema))).await?;
        }
        let table = positions.sql();
        self.execute(&format!("CREATE TABLE IF NOT EXISTS {table} {POSITION_COLUMNS}")).await?;
        self.commit().await
    }

    async fn key_drops(&mut self, table: &str, old: &Layout) -> Result<Vec<String>> {
        const PRIMARY_KEY: &str = "SELECT conname::text FROM pg_constraint \
            WHERE conrelid = $1::regclass AND contype = 'p'";
        let names = self.query(PRIMARY_KEY, &[table]).await?.concat();
        let constraints = names.iter().map(|name| format!("DROP CONSTRAINT {}", quoted(name)));
        let columns = old.identity().into_iter().map(|column| quoted(&column.name));
        let columns = columns.map(|name| format!("ALTER COLUMN {name} DROP NOT NULL"));
        Ok(constraints
            .chain(columns)
            .map(|action| format!("ALTER TABLE {table} {action}"))
            .collect())
    }
}

#[async_trait]
impl Engine for Postgres {
    fn row_address(&self) -> &'static str {
        "ctid"
    }

    fn literal_function(&self) -> &'static str {
        "quote_nullable"
    }

    fn check_names(&self, layout: &Layout) -> Result<()> {
        layout.columns.iter().try_for_each(|column| check_name(&column.name))
    }

    async fn resolve(&mut self, name: &TargetName) -> Result<Target> {
        const DEFAULT: &str = "SELECT current_schema()::text WHERE current_schema() IS NOT NULL";
        let schema = match &name.schema {
            Some(schema) => schema.clone(),
            None => self.query(DEFAULT, &[]).await?.concat().pop().ok_or_else(|| {
                Error::invalid("the search path has no schema; name the replica as SCHEMA.NAME")
            })?,
        };
        check_name(&schema).and(check_name(&name.table))?;
        Ok(Target { schema, table: name.table.clone() })
    }

    async fn occupant(&mut self, target: &Target) -> Result<Occupant> {
        const MARK: &str = "SELECT coalesce((SELECT pg_get_constraintdef(oid) FROM pg_constraint \
                WHERE conrelid = c.oid AND conname = $3::name), '') \
            FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
            WHERE nspname = $1::name AND relname = $2::name";
        let found = self.query(MARK, &[&target.schema, &target.table, MARK_NAME]).await?;
        Ok(found.concat().pop().map_or(Occupant::Nothing, |check| Occupant::marked(&check)))
    }

    async fn schemas_with_positions(&mut self) -> Result<Vec<String>> {
        const READABLE: &str = "SELECT nspname::text \
            FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
            WHERE relname = $1::name AND has_schema_privilege(n.oid, 'USAGE') \
                AND has_table_privilege(c.oid, 'SELECT') ORDER BY 1";
        Ok(self.query(READABLE, &[POSITIONS]).await?.concat())
    }

    async fn begin_writing(&mut self, target: &Target, is_first: bool) -> Result<()> {
        if is_first {
            self.create_positions(&target.schema).await?;
        }
        self.lock(target).await
    }

    async fn begin_reading(&mut self) -> Result<()> {
        self.execute("BEGIN ISOLATION LEVEL REPEATABLE READ").await.map(drop)
    }

    async fn commit(&mut self) -> Result<()> {
        self.created = None;
        self.execute("COMMIT").await.map(drop)
    }

    async fn execute(&mut self, statement: &str) -> Result<u64> {
        Ok(self.connection().await?.execute(statement).await.map_err(failed)?.rows_affected())
    }

    async fn query(&mut self, statement: &str, parameters: &[&str]) -> Result<Vec<TextRow>> {
        let query = parameters.iter().fold(sqlx::query(statement), |query, text| query.bind(*text));
        let rows = self.connection().await?.fetch_all(query).await.map_err(failed)?;
        let texts = rows.iter().map(|row| (0..row.len()).map(|at| row.try_get(at)).collect());
        texts.collect::<sqlx::Result<Vec<TextRow>>>().map_err(failed)
    }

    async fn create(&mut self, target: &Target, layout: &Layout, id: Uuid) -> Result<()> {
        let (table, columns) = (target.sql(), definitions(&layout.all()));
        self.execute(&format!("CREATE TABLE {table} ({columns}, {})", mark(id))).await?;
        self.created = Some(table);
        Ok(())
    }

    async fn migrate(&mut self, target: &Target, migration: &Migration<'_>) -> Result<()> {
        let (table, mut statements) = (target.sql(), Vec::new());
        if migration.changes_key() && migration.old.has_key() {
            statements = self.key_drops(&table, migration.old).await?;
        }
        statements.extend(migration.drops(&table));
        statements.extend(migration.renames(&table));
        for kept in &migration.kept {
            let (name, kind) = (quoted(&kept.new.name), sql_type(&kept.new.kind));
            if kind != sql_type(&kept.old.kind) {
                let cast = if kept.old.kind.widens_to(&kept.new.kind) { "" } else { " USING NULL" };
                statements
                    .push(format!("ALTER TABLE {table} ALTER COLUMN {name} TYPE {kind}{cast}"));
            }
        }
        statements.extend(migration.additions(&table, definitions));
        if statements.is_empty() {
            return Ok(());
        }
        // While it waits for a long reader, every new one waits for it.
        self.execute(&format!("SET LOCAL lock_timeout = {}", MOST_LOCK_WAIT.as_millis())).await?;
        for statement in statements {
            self.execute(&statement).await?;
        }
        self.execute("SET LOCAL lock_timeout = DEFAULT").await.map(drop)
    }

    async fn index(&mut self, target: &Target, layout: &Layout) -> Result<()> {
        let (table, columns) = (target.sql(), name_list(&layout.identity()));
        let statement = if layout.has_key() {
            format!("ALTER TABLE {table} ADD PRIMARY KEY ({columns})")
        } else {
            format!("CREATE INDEX ON {table} ({columns})")
        };
        self.execute(&statement).await?;
        // Until autovacuum comes by, the next commits would be planned blind.
        self.execute(&format!("ANALYZE {table} ({columns})")).await.map(drop)
    }

    async fn create_staging(
        &mut self,
        name: &str,
        columns: &[&Column],
        _key: &[&Column],
    ) -> Result<String> {
        let (table, columns) = (format!("pg_temp.{name}"), definitions(columns));
        let create = format!("CREATE TEMPORARY TABLE {name} ({columns}) ON COMMIT DROP");
        self.execute(&format!("DROP TABLE IF EXISTS {table}; {create}")).await?;
        Ok(table)
    }

    async fn analyze_staging(&mut self, table: &str, key: &[&Column]) -> Result<()> {
        self.execute(&format!("ANALYZE {table} ({})", name_list(key))).await.map(drop)
    }

    async fn clear_staging(&mut self, table: &str) -> Result<()> {
        self.execute(&format!("TRUNCATE {table}")).await.map(drop)
    }

    async fn insert(&mut self, table: &str, rows: &Rows) -> Result<()> {
        let batch = encode(rows)?;
        if self.copy.as_ref().is_none_or(|copy| copy.table != table) {
            self.start_copy(table, name_list(&rows.column_list())).await?;
        }
        let queue = self.copy.as_ref().map(|copy| copy.batches.clone());
        if queue.ok_or_else(|| Error::bug("no copy runs"))?.send(batch).await.is_err() {
            self.flush().await?;
            return Err(Error::bug("a copy ended before its rows did"));
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        if let Some(RunningCopy { batches, done, .. }) = self.copy.take() {
            drop(batches);
            self.connection = Some(done.await?);
        }
        Ok(())
    }

    async fn close(self: Box<Self>) {
        if let Some(connection) = self.connection {
            connection.close().await.ok();
        }
    }
}

fn check_name(name: &str) -> Result<()> {
    if name.len() > LONGEST_NAME {
        return Err(Error::invalid(format!(
            "the name `{name}` is longer than PostgreSQL's limit of {LONGEST_NAME} bytes; \
             use a shorter one, or leave such a column out with `columns`"
        )));
    }
    check_no_nul(name)
}

fn definitions(columns: &[&Column]) -> String {
    let define = |column: &&Column| format!("{} {}", quoted(&column.name), sql_type(&column.kind));
    columns.iter().map(define).join(", ")
}

fn sql_type(kind: &ValueKind) -> String {
    let name = match kind {
        ValueKind::Decimal { precision, scale } => return format!("numeric({precision}, {scale})"),
        ValueKind::Boolean => "boolean",
        ValueKind::Int => "integer",
        ValueKind::Long => "bigint",
        ValueKind::Float => "real",
        ValueKind::Double => "double precision",
        ValueKind::Date => "date",
        ValueKind::Time => "time",
        ValueKind::Timestamp => "timestamp",
        ValueKind::Timestamptz => "timestamptz",
        // PostgreSQL's timestamps would round them to microseconds.
        ValueKind::TimestampNs | ValueKind::TimestamptzNs => "text",
        ValueKind::String | ValueKind::Unknown => "text",
        ValueKind::Uuid => "uuid",
        ValueKind::Binary => "bytea",
        ValueKind::Json { .. } => "jsonb",
    };
    name.to_owned()
}

fn failed(error: sqlx::Error) -> Error {
    failed_to("PostgreSQL", error)
}

/// With the server's detail, which shows a key or a view. Its hint would advise `CASCADE`.
fn failed_to(action: &str, error: sqlx::Error) -> Error {
    let server = error.as_database_error().and_then(|e| e.try_downcast_ref::<PgDatabaseError>());
    let problem = server.map_or_else(
        || error.to_string(),
        |server| {
            let remedy = match server.code() {
                "23505" if server.constraint().is_none_or(|name| name.contains("_pkey")) => {
                    Some(KEY_REMEDY)
                }
                "55P03" => Some("another transaction is using the replica"),
                "2BP01" | "0A000" if server.detail().is_some() => {
                    Some("drop that, sync again, and then create it anew")
                }
                _ => None,
            };
            let detail = server.detail().map(|detail| detail.trim_end_matches('.'));
            let parts = [Some(server.message()), detail, server.r#where(), remedy];
            parts.into_iter().flatten().join("; ").replace('\n', "; ")
        },
    );
    let message = format!("{action}: {problem}");
    if is_lasting(DatabaseKind::Postgres, &error) {
        Error::destination(message).caused_by(error)
    } else {
        Error::unavailable(message).caused_by(error)
    }
}
