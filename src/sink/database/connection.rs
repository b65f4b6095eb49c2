//! What differs between databases, behind one connection.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use async_trait::async_trait;
use futures::stream::BoxStream;
use itertools::Itertools;
use uuid::Uuid;

use super::replica::{Column, Migration, ReplicaSchema, Rows, Target, TargetName, ValueKind};
use crate::model::{Error, Result};

/// The name of the constraint that marks a table as a replica. It outlasts a dump and a restore.
pub(super) const MARK_NAME: &str = "_iceberg_changes_replica";

pub(super) const POSITION_COLUMNS: &str = "(target text PRIMARY KEY, version integer NOT NULL, \
    source text NOT NULL, snapshot_id bigint, state text NOT NULL)";

/// What to do about something of the user's that stands in the way of a schema change.
pub(super) const MAKE_WAY: &str = "drop that, sync again, and then create it anew";

/// What a database has under a name.
#[derive(Debug, PartialEq)]
pub(super) enum Occupant {
    /// Its position has the same id, which tells it from a replica that once had its name.
    Replica {
        id: Uuid,
    },
    Other,
}

impl Occupant {
    /// A table whose mark is `check`, which is empty if it has none.
    pub fn marked(check: &str) -> Self {
        let id = check.split('\'').nth(1).and_then(|id| id.parse().ok());
        id.map_or(Occupant::Other, |id| Occupant::Replica { id })
    }
}

pub(super) fn mark(id: Uuid) -> String {
    format!("CONSTRAINT {MARK_NAME} CHECK ('{id}' <> '')")
}

/// How a database spells what the shared statements need.
pub(super) struct SqlDialect {
    /// The hidden column that tells equal rows apart.
    pub row_address: &'static str,
    /// The function that writes any value as a literal.
    pub literal_function: &'static str,
    /// A value in a form that is equal only to itself, where `=` takes 0.0 for -0.0.
    pub exact: fn(&ValueKind, String) -> String,
    /// Whether values of a kind are text, which can be made longer.
    pub is_text: fn(&ValueKind) -> bool,
    /// What lets an `INSERT` set an identity column.
    pub overriding: &'static str,
    /// What keeps others from changing the rows of `t` that a query reads.
    pub for_update: &'static str,
    /// Whether `ON DELETE` acts as each row goes, and not at the end of the statement.
    pub acts_at_once: bool,
}

/// What the user has attached to a replica.
#[derive(Clone, Default)]
pub(super) struct Attachments {
    /// The names of the triggers and rules, which can skip or change a row.
    pub triggers: Vec<String>,
    pub may_have_foreign_keys: bool,
}

pub(super) struct ForeignKey {
    /// Empty in SQLite.
    pub name: String,
    pub child: Target,
    pub columns: Vec<String>,
    pub parent: Target,
    pub parent_columns: Vec<String>,
    pub on_delete: Action,
    pub on_update: Action,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Nothing,
    Restrict,
    Cascade,
    /// To NULL or to the default.
    Set,
}

impl ForeignKey {
    /// From a row for each pair of columns: an id, the key's name, the schema, table and column of
    /// each side, and the first letter of each action.
    pub fn from_rows(rows: Vec<TextRow>) -> Vec<Self> {
        let action = |letter: String| match letter.as_str() {
            "N" => Action::Nothing,
            "R" => Action::Restrict,
            "C" => Action::Cascade,
            _ => Action::Set,
        };
        let mut keys = BTreeMap::new();
        for row in rows.into_iter().flatten().tuples() {
            let (
                id,
                name,
                schema,
                table,
                column,
                parent_schema,
                parent,
                referenced,
                delete,
                update,
            ) = row;
            let child = Target { schema, table };
            let key = keys.entry((child.clone(), id)).or_insert_with(|| ForeignKey {
                name,
                child,
                columns: Vec::new(),
                parent: Target { schema: parent_schema, table: parent },
                parent_columns: Vec::new(),
                on_delete: action(delete),
                on_update: action(update),
            });
            key.columns.push(column);
            key.parent_columns.push(referenced);
        }
        keys.into_values().collect()
    }
}

impl fmt::Display for ForeignKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = if self.name.is_empty() { String::new() } else { format!(" `{}`", self.name) };
        write!(f, "the foreign key{name} from `{}` to `{}`", self.child, self.parent)
    }
}

impl Action {
    /// Whether it changes the rows that refer to the parent.
    pub fn writes(self) -> bool {
        matches!(self, Action::Cascade | Action::Set)
    }
}

/// A column as the database has it, be it ours or the user's.
pub(super) struct StoredColumn {
    pub name: String,
    pub is_nullable: bool,
    pub is_generated: bool,
    /// Whether a unique index other than the primary key depends on it.
    pub is_unique: bool,
}

impl StoredColumn {
    /// From its name, and a word of 0s and 1s for the rest.
    pub fn from_row((name, flags): (String, String)) -> Self {
        let flag = |at: usize| flags.as_bytes().get(at) == Some(&b'1');
        StoredColumn { name, is_nullable: flag(0), is_generated: flag(1), is_unique: flag(2) }
    }
}

/// What has happened to a table's rows, by whatever statement, trigger or foreign key.
#[derive(Clone, Copy, Default)]
pub(super) struct RowWrites {
    /// Those inserted, less those deleted.
    pub growth: i64,
    pub updates: i64,
}

/// A row of a query whose columns are all text, and never NULL.
pub(super) type TextRow = Vec<String>;

/// `$first` and those after it.
pub(super) fn placeholders(first: usize, count: usize) -> String {
    (first..first + count).map(|number| format!("${number}")).join(", ")
}

pub(super) fn number<T: std::str::FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| Error::bug("a count is no number"))
}

/// A connection. Dropping it rolls back.
///
/// A transaction that writes is `begin`, `lock`, `finish` and `commit`. Rows may be staged before
/// the lock. After an error, only a rollback to a savepoint makes it usable again.
#[async_trait]
pub(super) trait Connection: Send {
    fn dialect(&self) -> &'static SqlDialect;

    /// False once it is known to lead nowhere.
    fn is_usable(&self) -> bool;

    fn check_names(&self, schema: &ReplicaSchema) -> Result<()>;

    async fn resolve(&mut self, name: &TargetName) -> Result<Target>;

    /// What has each of the names, of which there is at least one, if anything does.
    async fn occupants(
        &mut self,
        schema: &str,
        names: &[&str],
    ) -> Result<HashMap<String, Occupant>>;

    /// Each with whether the user may read the positions.
    async fn schemas_with_positions(&mut self) -> Result<Vec<(String, bool)>>;

    /// At least those that lead to or from a replica.
    async fn foreign_keys(&mut self) -> Result<Vec<ForeignKey>>;

    async fn columns(&mut self, target: &Target) -> Result<Vec<StoredColumn>>;

    /// Makes the schema and its table of positions, outside a transaction.
    async fn create_positions(&mut self, schema: &str) -> Result<()>;

    /// `targets` are for the log.
    async fn begin(&mut self, targets: &[&Target]) -> Result<()>;

    /// Waits until no other sync writes `targets`, and sees all that they committed.
    async fn lock(&mut self, targets: &[&Target]) -> Result<()>;

    /// Starts a transaction that sees one state throughout, and writes only temporary tables.
    /// It fails if some rows of `target` would be hidden.
    async fn begin_reading(&mut self, target: &Target) -> Result<()>;

    /// The answer holds until the commit. It fails if some rows of `target` would be hidden.
    async fn attachments(&mut self, target: &Target) -> Result<Attachments>;

    /// Running totals for at least the replicas that were written since the transaction first asked.
    /// `None` if the database does not count.
    async fn row_writes(&mut self) -> Result<Option<HashMap<Target, RowWrites>>>;

    /// Runs the checks and triggers that were deferred, if that can be done before the commit.
    async fn run_deferred(&mut self) -> Result<()>;

    /// Does all of the commit that may take long.
    async fn finish(&mut self) -> Result<()>;

    async fn commit(&mut self) -> Result<()>;

    /// Returns how many rows the statement changed.
    async fn execute(&mut self, statement: &str) -> Result<u64>;

    /// Runs statements that each change rows, in order, and returns how many.
    /// If they `are_tied`, foreign keys are checked only after the last.
    async fn execute_all(&mut self, statements: &[String], are_tied: bool) -> Result<Vec<u64>>;

    async fn query(&mut self, statement: &str, parameters: &[&str]) -> Result<Vec<TextRow>>;

    /// How many rows `SELECT … FROM {source}` has.
    async fn count(&mut self, source: &str) -> Result<u64> {
        let rows = self.query(&format!("SELECT CAST(count(*) AS text) FROM {source}"), &[]).await?;
        number(&rows.concat().concat())
    }

    /// Whether the `columns` of `target` hold just `rows`, if there is a way to tell without a copy.
    async fn surely_holds(
        &mut self,
        _target: &Target,
        _columns: &[&Column],
        _rows: BoxStream<'_, Result<Rows>>,
    ) -> Result<bool> {
        Ok(false)
    }

    async fn create(&mut self, target: &Target, schema: &ReplicaSchema, id: Uuid) -> Result<()>;

    /// Changes the columns, gives them their defaults, and [empties](Migration::empties) the table.
    async fn migrate(&mut self, target: &Target, migration: &Migration<'_>) -> Result<()>;

    /// Follows the first rows of a new table or a new key, since building an index is faster then.
    async fn index(&mut self, target: &Target, schema: &ReplicaSchema) -> Result<()>;

    /// Makes an empty table for this transaction, to be joined on `key`, and returns its SQL name.
    async fn create_staging(&mut self, columns: &[&Column], key: &[&Column]) -> Result<String>;

    /// Makes a table of the rows of `select` for this transaction, and returns its SQL name.
    async fn stage_query(&mut self, select: &str) -> Result<String>;

    /// Tells the planner what some columns of a staging table hold.
    async fn analyze_staging(&mut self, table: &str, columns: &[&Column]) -> Result<()>;

    /// It may return before the rows are in, and fail in a later call.
    async fn insert(&mut self, table: &str, rows: Rows) -> Result<()>;

    /// Waits until all inserted rows are in.
    async fn flush(&mut self) -> Result<()>;

    /// Also ends a statement whose call was dropped.
    async fn close(self: Box<Self>);
}
