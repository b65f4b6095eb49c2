//! Small tables beside a database, and an application's constraints on their replicas.

use iceberg::spec::PrimitiveType::{Long, String as Text};
use itertools::Itertools;
use serde_json::Value;

use super::db::{Db, state};
use crate::live::command::{Done, Running};
use crate::support::{TestTable, primitive_schema};

impl Db {
    /// The table `./NAME`, with the columns `id`, `parent` and `email`.
    pub fn table(&self, name: &str, rows: Value) -> TestTable {
        let schema = primitive_schema([("id", Long), ("parent", Long), ("email", Text)]);
        let mut table = TestTable::create_in(self.home.path(name), 2, schema);
        set(&mut table, rows);
        table
    }

    /// Runs `sync ARGUMENTS URL`.
    pub fn sync_all(&self, arguments: &[&str]) -> Done {
        self.home.run(&[&["sync"], arguments, &[&self.url]].concat())
    }

    pub fn follow_all(&self, arguments: &[&str]) -> Running {
        let follow = [&self.url, "-f", "--poll-interval=10ms"];
        Running::start(&mut self.home.command(&[&["sync"], arguments, &follow].concat()))
    }

    /// Whether the replica of a [`table`](Self::table) has its rows.
    pub fn equals(&self, table: &TestTable) -> bool {
        let name = table.path().rsplit('/').next().unwrap();
        self.try_sql(&format!("SELECT id, parent, email FROM {name}"))
            .is_ok_and(|rows| rows == state(table))
    }

    /// Syncs with no warning, and asserts that the replicas then equal the tables.
    #[track_caller]
    pub fn catch_up_all(&self, tables: &[&TestTable], flags: &[&str]) {
        let done = self
            .sync_all(&[&tables.iter().map(|table| table.path()).collect_vec(), flags].concat());
        done.text();
        assert!(!done.stderr.contains("WARN"), "{}", done.stderr);
        assert!(tables.iter().all(|table| self.equals(table)));
    }

    /// SQLite has no `ALTER TABLE` for it.
    pub fn constrain(&self, table: &str, constraint: &str) {
        if self.is_postgres() {
            self.sql(&format!("ALTER TABLE {table} ADD {constraint}"));
            return;
        }
        let version: u32 = self.sql("PRAGMA schema_version")[0].parse().unwrap();
        self.sql(&format!(
            "PRAGMA writable_schema = ON; \
             UPDATE sqlite_schema SET sql = replace(sql, 'CONSTRAINT _iceberg', '{constraint}, CONSTRAINT _iceberg') \
             WHERE name = '{table}'; PRAGMA schema_version = {}",
            version + 1
        ));
    }

    /// A trigger `name` for each row, at `when`, which runs `body` and then lets the row pass or not.
    pub fn trigger(&self, name: &str, when: &str, body: &str, passes: bool) {
        self.sql(&if self.is_postgres() {
            let row = if passes { "coalesce(NEW, OLD)" } else { "NULL" };
            format!(
                "CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body} RETURN {row}; END $$; \
                 CREATE TRIGGER {name} {when} FOR EACH ROW EXECUTE FUNCTION {name}()"
            )
        } else {
            let end = if passes { "" } else { "SELECT RAISE(IGNORE);" };
            format!("CREATE TRIGGER {name} {when} BEGIN {body} {end} END")
        });
    }

    /// From now on, the table `audit` gets a row for each write to `table`.
    pub fn audit(&self, table: &str) {
        self.sql("CREATE TABLE IF NOT EXISTS audit (event text)");
        for event in ["DELETE", "INSERT", "UPDATE"] {
            let (name, log) = (
                format!("audit_{table}_{event}"),
                format!("INSERT INTO audit VALUES ('{event}');"),
            );
            self.trigger(&name, &format!("AFTER {event} ON {table}"), &log, true);
        }
    }

    /// The writes since the last call.
    pub fn audited(&self) -> Vec<String> {
        self.sql("DELETE FROM audit RETURNING event")
    }
}

/// Replaces all the rows in one commit.
pub fn set(table: &mut TestTable, rows: Value) -> i64 {
    let rows = table.batch(rows);
    table.commit(|commit| {
        commit.remove_files(|_| true);
        if rows.num_rows() > 0 {
            commit.add(&rows);
        }
    })
}
