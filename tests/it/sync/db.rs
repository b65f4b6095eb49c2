//! An empty database, and the command pointed at it.

use itertools::Itertools;
use sqlx::postgres::PgConnection;
use sqlx::sqlite::{SqliteConnectOptions, SqliteConnection};
use sqlx::{ColumnIndex, ConnectOptions, Connection, Decode, Executor, Row};

use crate::live::command::{Done, Home, Running};
use crate::support::{TestTable, lines};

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

    /// A sorted line for each row, with a space between its values.
    pub fn try_sql(&self, sql: &str) -> sqlx::Result<Vec<String>> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            if self.is_postgres() {
                let mut connection = PgConnection::connect(&self.url).await?;
                let rows = connection.fetch_all(sql).await?;
                connection.close().await?;
                return Ok(rows.iter().map(line).sorted().collect());
            }
            let file = SqliteConnectOptions::new().filename(self.home.path("replica.db"));
            let mut connection: SqliteConnection = file.create_if_missing(true).connect().await?;
            let rows = connection.fetch_all(sql).await?;
            connection.close().await?;
            Ok(rows.iter().map(line).sorted().collect())
        })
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

fn line<R: Row>(row: &R) -> String
where
    usize: ColumnIndex<R>,
    String: for<'r> Decode<'r, R::Database>,
{
    let value = |at| row.try_get_unchecked::<Option<String>, _>(at).unwrap();
    (0..row.len()).map(|at| value(at).unwrap_or("NULL".to_owned())).join(" ")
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
