//! An empty database, and the command pointed at it.

use itertools::Itertools;
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::types::ValueRef;
use tokio_postgres::{NoTls, SimpleQueryMessage};

use crate::live::command::{Done, Home, Running};
use crate::support::{TestTable, lines};

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub struct Db {
    pub home: Home,
    pub url: String,
}

pub fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run .ci/checks/sync"))
}

impl Db {
    pub fn sqlite() -> Self {
        Db { home: Home::new(), url: "sqlite:///replica.db".to_owned() }
    }

    pub fn postgres() -> Self {
        let server = Db { home: Home::new(), url: setting("TEST_POSTGRES_URL") };
        let name = format!("t{}", uuid::Uuid::new_v4().simple());
        server.sql(&format!("CREATE DATABASE {name}"));
        Db { url: format!("{}/{name}", server.url.rsplit_once('/').unwrap().0), ..server }
    }

    pub fn is_postgres(&self) -> bool {
        self.url.starts_with("postgres")
    }

    /// A connection that stays open.
    pub fn try_connect(&self) -> Outcome<Client> {
        if !self.is_postgres() {
            return Ok(Client::Sqlite(rusqlite::Connection::open(self.home.path("replica.db"))?));
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (client, socket) = runtime.block_on(tokio_postgres::connect(&self.url, NoTls))?;
        runtime.spawn(socket);
        Ok(Client::Postgres(client, runtime))
    }

    pub fn connect(&self) -> Client {
        self.try_connect().unwrap()
    }

    pub fn try_sql(&self, sql: &str) -> Outcome<Vec<String>> {
        self.try_connect()?.try_sql(sql)
    }

    #[track_caller]
    pub fn sql(&self, sql: &str) -> Vec<String> {
        self.try_sql(sql).unwrap()
    }

    /// Runs `sync TABLE URL --into t`.
    pub fn sync(&self, table: &str, flags: &[&str]) -> Done {
        self.home.run(&[&["sync", table, &self.url, "--into", "t"], flags].concat())
    }

    pub fn follow(&self, table: &str, flags: &[&str]) -> Running {
        let follow = ["sync", table, &self.url, "--into", "t", "-f", "--poll-interval", "10ms"];
        Running::start(&mut self.home.command(&[&follow, flags].concat()))
    }

    /// Syncs with no warning, and asserts that the replica then equals the table.
    #[track_caller]
    pub fn catch_up(&self, table: &TestTable, flags: &[&str]) -> String {
        let done = self.sync(table.path(), flags);
        done.text();
        assert!(!done.stderr.contains("reloading"), "{}", done.stderr);
        self.assert_equals(table);
        done.stderr
    }

    /// Syncs by a reload, whose warning holds `reason`.
    #[track_caller]
    pub fn reload(&self, table: &TestTable, flags: &[&str], reason: &str) {
        let done = self.sync(table.path(), flags);
        done.text();
        let warning = done.stderr.lines().find(|line| line.contains("reloading the whole table"));
        assert!(warning.is_some_and(|line| line.contains(reason)), "{}", done.stderr);
    }

    /// For tables of integers and strings.
    #[track_caller]
    pub fn assert_equals(&self, table: &TestTable) {
        let fields = table.schema().as_struct().fields().iter();
        let names = fields.map(|field| format!("t.\"{}\"", field.name.replace('"', "\"\"")));
        assert_eq!(self.sql(&format!("SELECT {} FROM t", names.format(", "))), state(table));
    }

    /// The names of the columns of `t`, sorted.
    pub fn columns(&self) -> Vec<String> {
        self.sql(if self.is_postgres() {
            "SELECT column_name FROM information_schema.columns WHERE table_name = 't'"
        } else {
            "SELECT name FROM pragma_table_info('t')"
        })
    }
}

pub fn state(table: &TestTable) -> Vec<String> {
    lines(&[table.scan()]).into_iter().sorted().collect()
}

pub enum Client {
    Sqlite(rusqlite::Connection),
    Postgres(tokio_postgres::Client, tokio::runtime::Runtime),
}

impl Client {
    /// A sorted line for each row, with a space between its values.
    pub fn try_sql(&self, sql: &str) -> Outcome<Vec<String>> {
        let mut lines = Vec::new();
        match self {
            Client::Postgres(client, runtime) => {
                for message in runtime.block_on(client.simple_query(sql))? {
                    if let SimpleQueryMessage::Row(row) = message {
                        lines
                            .push((0..row.len()).map(|at| row.get(at).unwrap_or("NULL")).join(" "));
                    }
                }
            }
            Client::Sqlite(connection) => {
                let mut statements = rusqlite::Batch::new(connection, sql);
                while let Some(mut statement) = statements.next()? {
                    let (width, mut rows) = (statement.column_count(), statement.raw_query());
                    while let Some(row) = rows.next()? {
                        lines.push((0..width).map(|at| text(row.get_ref_unwrap(at))).join(" "));
                    }
                }
            }
        }
        lines.sort();
        Ok(lines)
    }

    #[track_caller]
    pub fn sql(&self, sql: &str) -> Vec<String> {
        self.try_sql(sql).unwrap()
    }
}

fn text(value: ValueRef) -> String {
    match value {
        ValueRef::Null => "NULL".to_owned(),
        ValueRef::Integer(number) => number.to_string(),
        ValueRef::Real(number) => number.to_string(),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => String::from_utf8_lossy(bytes).into(),
    }
}

/// Three orders, with the ids 0 to 2.
pub fn three_orders() -> TestTable {
    let mut table = TestTable::new(2, crate::support::orders());
    add(&mut table, 0..3);
    table
}

pub fn add(table: &mut TestTable, ids: std::ops::Range<i64>) -> i64 {
    table.append(&table.generate(ids, &["i", "'Ada'", "'SE'", "i * 10"]))
}
