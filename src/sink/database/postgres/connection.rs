//! PostgreSQL as a [`Connection`].

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use itertools::Itertools;
use tokio::sync::Mutex;
use uuid::Uuid;

use super::freeze::freeze;
use super::inspect;
use super::migrate::migrate;
use super::session::Session;
use super::types::{check_column_name, check_name, definitions, literal};
use crate::driver::PostgresServer;
use crate::model::{Error, Result};
use crate::sink::database::connection::{
    Attachments, Connection, ForeignKey, Occupant, POSITION_COLUMNS, RowWrites, SqlDialect,
    StoredColumn, TextRow, mark, number,
};
use crate::sink::database::replica::{
    Column, Migration, ReplicaSchema, Rows, Target, TargetName, ValueKind, name_list, quoted,
};

const DIALECT: SqlDialect = SqlDialect {
    row_address: "ctid",
    literal_function: "quote_nullable",
    exact: |kind, value| {
        if kind.is_float() || kind.is_json() { format!("CAST({value} AS text)") } else { value }
    },
    is_text: |kind| *kind == ValueKind::String,
    overriding: "OVERRIDING SYSTEM VALUE",
    for_update: "FOR UPDATE OF t",
    acts_at_once: false,
};

pub(crate) struct Postgres {
    session: Session,
    default_schema: Option<String>,
    /// The tables that this transaction made. A reader with an older snapshot would find them
    /// empty, unless their rows are frozen.
    created: Vec<String>,
    to_freeze: Vec<Target>,
}

impl Postgres {
    pub async fn connect(server: &PostgresServer, lookout: Arc<Mutex<()>>) -> Result<Self> {
        let session = Session::connect(server, lookout).await?;
        Ok(Postgres { session, default_schema: None, created: Vec::new(), to_freeze: Vec::new() })
    }

    async fn default_schema(&mut self) -> Result<String> {
        const DEFAULT: &str = "SELECT current_schema()::text WHERE current_schema() IS NOT NULL";
        if self.default_schema.is_none() {
            self.default_schema = self.query(DEFAULT, &[]).await?.concat().pop();
        }
        self.default_schema.clone().ok_or_else(|| {
            Error::invalid("the search path has no schema; name the replica as SCHEMA.NAME")
        })
    }
}

#[async_trait]
impl Connection for Postgres {
    fn dialect(&self) -> &'static SqlDialect {
        &DIALECT
    }

    fn is_usable(&self) -> bool {
        self.session.client().is_ok_and(|client| !client.is_closed())
    }

    fn check_names(&self, schema: &ReplicaSchema) -> Result<()> {
        schema.columns.iter().try_for_each(|column| check_column_name(&column.name))
    }

    async fn resolve(&mut self, name: &TargetName) -> Result<Target> {
        let schema = match &name.schema {
            Some(schema) => schema.clone(),
            None => self.default_schema().await?,
        };
        check_name(&schema).and(check_name(&name.table))?;
        Ok(Target { schema, table: name.table.clone() })
    }

    async fn occupants(
        &mut self,
        schema: &str,
        names: &[&str],
    ) -> Result<HashMap<String, Occupant>> {
        inspect::occupants(&mut self.session, schema, names).await
    }

    async fn schemas_with_positions(&mut self) -> Result<Vec<(String, bool)>> {
        inspect::schemas_with_positions(&mut self.session).await
    }

    async fn foreign_keys(&mut self) -> Result<Vec<ForeignKey>> {
        inspect::foreign_keys(&mut self.session).await
    }

    async fn columns(&mut self, target: &Target) -> Result<Vec<StoredColumn>> {
        inspect::columns(&mut self.session, target).await
    }

    /// In a transaction of its own, so that first loads do not wait for each other.
    async fn create_positions(&mut self, schema: &str) -> Result<()> {
        const SCHEMA: &str = "SELECT nspname::text FROM pg_namespace WHERE nspname = $1";
        let positions = Target::positions_in(schema);
        if !self.occupants(schema, &[&positions.table]).await?.is_empty() {
            return Ok(());
        }
        self.begin(&[&positions]).await?;
        self.lock(&[&positions]).await?;
        if self.query(SCHEMA, &[schema]).await?.is_empty() {
            self.execute(&format!("CREATE SCHEMA {}", quoted(schema))).await?;
        }
        let table = positions.sql();
        self.execute(&format!("CREATE TABLE IF NOT EXISTS {table} {POSITION_COLUMNS}")).await?;
        self.commit().await
    }

    async fn begin(&mut self, targets: &[&Target]) -> Result<()> {
        let more = if targets.len() > 3 { ", …" } else { "" };
        let names = targets.iter().take(3).map(|target| format!("`{target}`")).join(", ");
        self.session.set_subject(format!("the transaction of {names}{more}"));
        self.session.begin("BEGIN ISOLATION LEVEL READ COMMITTED").await
    }

    async fn lock(&mut self, targets: &[&Target]) -> Result<()> {
        // In one order, so that two syncs do not deadlock.
        let mut locks = targets.iter().sorted().map(|target| {
            let name = literal(&target.sql());
            format!("SELECT pg_advisory_xact_lock(hashtext('iceberg-changes'), hashtext({name}))")
        });
        self.execute(&locks.join("; ")).await.map(drop)
    }

    async fn begin_reading(&mut self, target: &Target) -> Result<()> {
        // Only a transaction that has run a query can say what it waits for.
        self.begin(&[target]).await?;
        let lock = format!("LOCK TABLE {} IN ACCESS SHARE MODE", target.sql());
        self.execute(&format!("{lock}; COMMIT")).await?;
        // The lock must come before the snapshot, which the first query takes.
        self.session.begin(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {lock}")).await?;
        inspect::attachments(&mut self.session, target, "ACCESS SHARE").await.map(drop)
    }

    async fn attachments(&mut self, target: &Target) -> Result<Attachments> {
        inspect::attachments(&mut self.session, target, "ROW EXCLUSIVE").await
    }

    async fn row_writes(&mut self) -> Result<Option<HashMap<Target, RowWrites>>> {
        inspect::row_writes(&mut self.session).await
    }

    async fn run_deferred(&mut self) -> Result<()> {
        self.execute("SET CONSTRAINTS ALL IMMEDIATE").await.map(drop)
    }

    async fn finish(&mut self) -> Result<()> {
        for target in std::mem::take(&mut self.to_freeze) {
            freeze(&mut self.session, &target).await?;
        }
        self.flush().await
    }

    async fn commit(&mut self) -> Result<()> {
        self.created.clear();
        self.session.commit().await
    }

    async fn execute(&mut self, statement: &str) -> Result<u64> {
        Ok(self.session.run(statement).await?.counts.pop().unwrap_or(0))
    }

    /// A foreign key that is not deferred is checked at the end of a statement, so tied ones become
    /// one. Each part runs to its end when its count is first needed.
    async fn execute_all(&mut self, statements: &[String], are_tied: bool) -> Result<Vec<u64>> {
        if !are_tied || statements.len() < 2 {
            return Ok(self.session.run(&statements.join("; ")).await?.counts);
        }
        let parts = statements.iter().enumerate();
        let parts = parts.map(|(at, part)| format!("part_{at} AS ({part} RETURNING 1)")).join(", ");
        let counts =
            (0..statements.len()).map(|at| format!("(SELECT count(*) FROM part_{at})")).join(", ");
        let answer =
            self.session.run(&format!("WITH {parts} SELECT unnest(ARRAY[{counts}])")).await?;
        answer.rows.concat().iter().map(|count| number(count)).collect()
    }

    async fn query(&mut self, statement: &str, parameters: &[&str]) -> Result<Vec<TextRow>> {
        self.session.query(statement, parameters).await
    }

    async fn create(&mut self, target: &Target, schema: &ReplicaSchema, id: Uuid) -> Result<()> {
        let (table, columns) = (target.sql(), definitions(&schema.all()));
        self.execute(&format!("CREATE TABLE {table} ({columns}, {})", mark(id))).await?;
        self.created.push(table);
        Ok(())
    }

    async fn migrate(&mut self, target: &Target, migration: &Migration<'_>) -> Result<()> {
        if migrate(&mut self.session, target, migration).await? {
            self.to_freeze.push(target.clone());
        }
        Ok(())
    }

    async fn index(&mut self, target: &Target, schema: &ReplicaSchema) -> Result<()> {
        let (table, columns) = (target.sql(), name_list(&schema.identity()));
        let statement = if schema.has_key() {
            format!("ALTER TABLE {table} ADD PRIMARY KEY ({columns})")
        } else {
            format!(
                "CREATE INDEX ON {table} ({columns}); ALTER TABLE {table} REPLICA IDENTITY FULL"
            )
        };
        // Until autovacuum comes by, the next commits would be planned blind.
        self.execute(&format!("{statement}; ANALYZE {table} ({columns})")).await.map(drop)
    }

    async fn create_staging(&mut self, columns: &[&Column], _key: &[&Column]) -> Result<String> {
        self.session.create_staging(columns).await
    }

    async fn stage_query(&mut self, select: &str) -> Result<String> {
        self.session.create_temporary(&format!("ON COMMIT DROP AS {select}")).await
    }

    async fn analyze_staging(&mut self, table: &str, columns: &[&Column]) -> Result<()> {
        self.execute(&format!("ANALYZE {table} ({})", name_list(columns))).await.map(drop)
    }

    async fn insert(&mut self, table: &str, rows: Rows) -> Result<()> {
        let is_new = self.created.iter().any(|created| created == table);
        self.session.insert(table, &rows, is_new).await
    }

    async fn flush(&mut self) -> Result<()> {
        self.session.flush().await
    }

    async fn close(self: Box<Self>) {
        self.session.close().await;
    }
}
