//! SQLite as a [`Connection`].

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use itertools::Itertools;
use parking_lot::Mutex;
use rusqlite::config::DbConfig;
use rusqlite::hooks::{Action, AuthAction, AuthContext, Authorization};
use uuid::Uuid;

use super::session::{IS_NEGATIVE_ZERO, Session};
use super::types::sql_type;
use super::{compare, inspect, migrate};
use crate::driver::SqliteFile;
use crate::model::{Error, Result};
use crate::sink::database::connection::{
    Attachments, Connection, ForeignKey, Occupant, POSITION_COLUMNS, RowWrites, SqlDialect,
    StoredColumn, TextRow,
};
use crate::sink::database::replica::{
    Column, Migration, POSITIONS, Refusal, ReplicaSchema, Rows, Target, TargetName, check_no_nul,
};

const SCHEMA: &str = "main";
/// For writing: a changed page that does not fit goes to the log, and again at its next change.
/// Reading is faster with SQLite's own small cache, whose memory is used again.
const CACHE_KIB: usize = 24 << 10;

const DIALECT: SqlDialect = SqlDialect {
    row_address: "_rowid_",
    literal_function: "quote",
    exact: |kind, value| {
        if kind.is_float() {
            format!("iif({IS_NEGATIVE_ZERO}({value}), '-0.0', {value})")
        } else {
            value
        }
    },
    is_text: |kind| sql_type(kind) == "TEXT",
    overriding: "",
    for_update: "",
    acts_at_once: true,
};

type Counters = Arc<Mutex<HashMap<String, RowWrites>>>;

pub(crate) struct Sqlite {
    session: Session,
    /// The replicas of the open transaction.
    locked: Vec<Target>,
    /// Whether its foreign keys are off, and so must be checked in full.
    checks_keys_late: bool,
    counters: Option<Counters>,
}

impl Sqlite {
    pub async fn connect(file: &SqliteFile, may_create: bool) -> Result<Self> {
        let session = Session::connect(file, may_create).await?;
        Ok(Sqlite { session, locked: Vec::new(), checks_keys_late: false, counters: None })
    }

    /// Unlike the pragma, it works within a transaction.
    async fn enforce_foreign_keys(&mut self, is_on: bool) -> Result<()> {
        self.checks_keys_late = !is_on;
        let setting = DbConfig::SQLITE_DBCONFIG_ENABLE_FKEY;
        self.session
            .call(move |connection| connection.set_db_config(setting, is_on))
            .await
            .map(drop)
    }

    async fn start_counting(&mut self) -> Result<Counters> {
        let counters = self.counters.insert(Counters::default()).clone();
        let counted = counters.clone();
        let count = move |action, schema: &str, table: &str, _| {
            if schema == SCHEMA {
                let mut counted = counted.lock();
                let writes = counted.entry(table.to_owned()).or_default();
                match action {
                    Action::SQLITE_INSERT => writes.growth += 1,
                    Action::SQLITE_DELETE => writes.growth -= 1,
                    _ => writes.updates += 1,
                }
            }
        };
        // A `DELETE` without a condition would otherwise empty its table at a stroke, uncounted.
        let row_by_row = |asked: AuthContext| match asked.action {
            AuthAction::Delete { .. } if asked.accessor.is_some() => Authorization::Ignore,
            _ => Authorization::Allow,
        };
        let hook = move |connection: &mut rusqlite::Connection| {
            connection.update_hook(Some(count)).and(connection.authorizer(Some(row_by_row)))
        };
        self.session.call(hook).await?;
        Ok(counters)
    }
}

#[async_trait]
impl Connection for Sqlite {
    fn dialect(&self) -> &'static SqlDialect {
        &DIALECT
    }

    fn is_usable(&self) -> bool {
        self.session.is_still_named()
    }

    fn check_names(&self, schema: &ReplicaSchema) -> Result<()> {
        let names = schema.columns.iter().map(|column| column.name.as_str());
        let hidden = (!schema.has_key()).then_some(DIALECT.row_address);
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
        Ok(Target::new(SCHEMA, existing.as_ref().unwrap_or(&name.table)))
    }

    async fn occupants(
        &mut self,
        _schema: &str,
        names: &[&str],
    ) -> Result<HashMap<String, Occupant>> {
        inspect::occupants(&mut self.session, names).await
    }

    async fn schemas_with_positions(&mut self) -> Result<Vec<(String, bool)>> {
        let found = self.occupants(SCHEMA, &[POSITIONS]).await?;
        Ok(found.keys().map(|_| (SCHEMA.to_owned(), true)).collect())
    }

    async fn foreign_keys(&mut self) -> Result<Vec<ForeignKey>> {
        inspect::foreign_keys(&mut self.session).await
    }

    async fn columns(&mut self, target: &Target) -> Result<Vec<StoredColumn>> {
        inspect::columns(&mut self.session, target).await
    }

    async fn create_positions(&mut self, schema: &str) -> Result<()> {
        // In the other journal modes, readers and the writer lock each other out.
        self.query("PRAGMA journal_mode = WAL", &[]).await?;
        let table = Target::positions_in(schema).sql();
        self.execute(&format!("CREATE TABLE IF NOT EXISTS {table} {POSITION_COLUMNS}"))
            .await
            .map(drop)
    }

    async fn begin(&mut self, _targets: &[&Target]) -> Result<()> {
        self.execute("PRAGMA foreign_keys = ON; BEGIN DEFERRED").await?;
        self.checks_keys_late = false;
        Ok(())
    }

    /// What was staged so far is kept, and no other connection can see it.
    async fn lock(&mut self, targets: &[&Target]) -> Result<()> {
        self.locked = targets.iter().copied().cloned().collect();
        let lock = "COMMIT; BEGIN IMMEDIATE; PRAGMA defer_foreign_keys = ON";
        self.execute(&format!("{lock}; PRAGMA cache_size = -{CACHE_KIB}")).await.map(drop)
    }

    async fn begin_reading(&mut self, _target: &Target) -> Result<()> {
        self.begin(&[]).await
    }

    async fn attachments(&mut self, target: &Target) -> Result<Attachments> {
        inspect::attachments(&mut self.session, target).await
    }

    async fn row_writes(&mut self) -> Result<Option<HashMap<Target, RowWrites>>> {
        let counters = match self.counters.clone() {
            Some(counters) => counters,
            None => self.start_counting().await?,
        };
        let written = counters.lock().clone();
        let names = written.keys().map(String::as_str).chain([POSITIONS]).collect_vec();
        let occupants = self.occupants(SCHEMA, &names).await?;
        let replicas = written
            .iter()
            .filter(|(table, _)| matches!(occupants.get(*table), Some(Occupant::Replica { .. })));
        Ok(Some(replicas.map(|(table, writes)| (Target::new(SCHEMA, table), *writes)).collect()))
    }

    async fn run_deferred(&mut self) -> Result<()> {
        Ok(())
    }

    async fn finish(&mut self) -> Result<()> {
        if self.checks_keys_late {
            inspect::check_foreign_keys(&mut self.session, &self.locked).await?;
        }
        if self.counters.take().is_some() {
            let no_hook = None::<fn(Action, &str, &str, i64)>;
            self.session.call(move |connection| connection.update_hook(no_hook)).await?;
        }
        self.flush().await
    }

    async fn commit(&mut self) -> Result<()> {
        self.session.drop_staging().await?;
        if let Err(error) = self.execute("COMMIT").await {
            // SQLite does not say which foreign key is broken, but the transaction is still open.
            if Refusal::of(&error).is_some() {
                inspect::check_foreign_keys(&mut self.session, &self.locked).await?;
            }
            return Err(error);
        }
        if !self.session.is_still_named() {
            return Err(Error::unavailable("the SQLite file was removed while it was written"));
        }
        Ok(())
    }

    async fn execute(&mut self, statement: &str) -> Result<u64> {
        self.session.execute(statement).await
    }

    /// Every foreign key is deferred.
    async fn execute_all(&mut self, statements: &[String], _are_tied: bool) -> Result<Vec<u64>> {
        let mut counts = Vec::new();
        for statement in statements {
            counts.push(self.execute(statement).await?);
        }
        Ok(counts)
    }

    async fn query(&mut self, statement: &str, parameters: &[&str]) -> Result<Vec<TextRow>> {
        self.session.query(statement, parameters).await
    }

    async fn surely_holds(
        &mut self,
        target: &Target,
        columns: &[&Column],
        rows: BoxStream<'_, Result<Rows>>,
    ) -> Result<bool> {
        compare::holds(&mut self.session, target, columns, rows).await
    }

    async fn create(&mut self, target: &Target, schema: &ReplicaSchema, id: Uuid) -> Result<()> {
        self.execute(&migrate::create_table(target, schema, id)).await.map(drop)
    }

    async fn migrate(&mut self, target: &Target, migration: &Migration<'_>) -> Result<()> {
        // Emptying the table would delete the rows that refer to it.
        if migration.empties() {
            self.enforce_foreign_keys(false).await?;
        }
        migrate::migrate(&mut self.session, target, migration).await
    }

    async fn index(&mut self, target: &Target, schema: &ReplicaSchema) -> Result<()> {
        migrate::index(&mut self.session, target, schema).await
    }

    async fn create_staging(&mut self, columns: &[&Column], key: &[&Column]) -> Result<String> {
        self.session.create_staging(columns, key).await
    }

    async fn stage_query(&mut self, select: &str) -> Result<String> {
        self.session.create_temporary(&format!("AS {select}")).await
    }

    async fn analyze_staging(&mut self, _table: &str, _columns: &[&Column]) -> Result<()> {
        Ok(())
    }

    async fn insert(&mut self, table: &str, rows: Rows) -> Result<()> {
        self.session.insert(table, rows).await
    }

    async fn flush(&mut self) -> Result<()> {
        self.session.flush().await
    }

    async fn close(self: Box<Self>) {
        self.session.close().await;
    }
}
