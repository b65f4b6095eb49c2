//! PostgreSQL's own: policies, snapshots, locks, roles and ways to connect. `.ci/checks/sync` runs them.

use std::sync::Arc;
use std::time::Instant;

use iceberg::spec::{Literal, NestedField, PrimitiveType};
use serde_json::json;

use super::db::{Db, add, three_orders};
use super::shop::set;
use crate::live::command::{Home, PATIENCE, Running};
use crate::support::{TestTable, orders};

const KEY: &[&str] = &["--key=id"];

/// The same database, for a new user who may only create tables in it.
fn as_plain_user(db: &Db) -> (Db, String) {
    let user = db.url.rsplit('/').next().unwrap().to_owned();
    db.sql(&format!(
        "CREATE USER {user} PASSWORD 'plain'; GRANT CREATE ON SCHEMA public TO {user}"
    ));
    let url = format!("postgresql://{user}:plain@{}", db.url.split_once('@').unwrap().1);
    (Db { home: Home::new(), url }, user)
}

fn widen_amount(table: &mut TestTable) {
    table.evolve(|fields| *Arc::make_mut(&mut fields[3]).field_type = PrimitiveType::Long.into());
}

#[test]
#[ignore = "needs .ci/checks/sync"]
fn a_policy_that_may_hide_rows_is_refused() {
    let (admin, mut table) = (Db::postgres(), three_orders());
    let (db, user) = as_plain_user(&admin);
    db.catch_up(&table, KEY);
    db.sql("ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; CREATE POLICY few ON t USING (id = 0)");
    add(&mut table, 3..4);
    db.sync(table.path(), KEY).fails(1, "row-level security");
    db.sync(table.path(), &["--verify"]).fails(1, "row-level security");
    admin.sql(&format!("ALTER USER {user} BYPASSRLS"));
    db.catch_up(&table, KEY);
}

#[test]
#[ignore = "needs .ci/checks/sync"]
fn an_older_snapshot_sees_a_state_of_the_table_after_any_schema_change() {
    for flags in [KEY, &[]] {
        let (db, mut table) = (Db::postgres(), TestTable::new(3, orders()));
        add(&mut table, 0..2);
        db.catch_up(&table, flags);
        db.sql("ALTER TABLE t ADD note text DEFAULT 'mine', ADD loud text GENERATED ALWAYS AS (upper(name)) STORED");
        db.sql("CREATE UNIQUE INDEX ON t (id); CREATE TABLE visits (id bigint REFERENCES t (id)); INSERT INTO visits VALUES (1)");
        db.audit("t");
        let older_sees = |table: &TestTable, columns: &str| {
            let reader = db.connect();
            reader.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
            db.sync(table.path(), flags).text();
            reader.sql(&format!("SELECT id, {columns} FROM t"))
        };
        widen_amount(&mut table);
        assert_eq!(older_sees(&table, "amount, note, loud"), ["0 0 mine ADA", "1 10 mine ADA"]);
        assert!(db.audited().is_empty());
        assert!(db.try_sql("DELETE FROM t").is_err(), "the foreign key is gone");

        let currency = NestedField::optional(9, "currency", PrimitiveType::String.into());
        table.evolve(|fields| {
            fields.push(currency.with_initial_default(Literal::string("EUR")).into())
        });
        assert_eq!(older_sees(&table, "currency"), ["0 EUR", "1 EUR"]);
        db.audited();
        add(&mut table, 2..3);
        db.sync(table.path(), flags).text();
        assert_eq!(db.audited(), ["INSERT"]);
        db.sync(table.path(), &["--verify"]).text();
    }
}

#[test]
#[ignore = "needs .ci/checks/sync"]
fn a_widening_that_cannot_be_hidden_stops_with_a_remedy() {
    let (admin, mut table) = (Db::postgres(), three_orders());
    let (db, _) = as_plain_user(&admin);
    db.catch_up(&table, KEY);
    admin.sql("CREATE TABLE visits (id bigint CONSTRAINT theirs REFERENCES t)");
    widen_amount(&mut table);
    db.sync(table.path(), KEY).fails(1, "`theirs` of `visits`, which this user does not own");
    db.sql("ALTER TABLE t ALTER amount TYPE bigint");
    db.catch_up(&table, KEY);
}

#[test]
#[ignore = "needs .ci/checks/sync"]
fn a_wait_for_a_lock_names_its_holder_and_one_signal_ends_it() {
    let db = Db::postgres();
    let mut table = db.table("orders", json!([[1, 1, "a"]]));
    db.catch_up_all(&[&table], KEY);
    set(&mut table, json!([[1, 1, "b"]]));
    for lock in ["SELECT FROM orders FOR UPDATE", "LOCK orders", "LOCK _iceberg_changes"] {
        let holder = db.connect();
        let process = holder.sql("BEGIN; SELECT pg_backend_pid()").remove(0);
        holder.sql(lock);
        let sync = Running::start(&mut db.home.command(&["sync", "./orders", &db.url, "--key=id"]));
        let warning = sync.until_it_says("waits for a lock");
        assert!(
            warning.contains("`orders`") && warning.contains(&format!("process {process} ")),
            "{warning}"
        );
        sync.stop().fails(1, "as it was before");
        let waiting = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        let start = Instant::now();
        while !db.sql(waiting).is_empty() {
            assert!(start.elapsed() < PATIENCE, "the server still waits for `{lock}`");
        }
    }
}

#[test]
#[ignore = "needs .ci/checks/sync"]
fn a_lasting_error_keeps_its_hint_and_is_not_retried() {
    let (db, mut table) = (Db::postgres(), three_orders());
    db.catch_up(&table, KEY);
    db.trigger(
        "closed",
        "BEFORE INSERT ON t",
        "RAISE 'closed' USING ERRCODE = '55000', HINT = 'Ask Ada.';",
        true,
    );
    add(&mut table, 3..4);
    let refused = db.sync(table.path(), KEY);
    refused.fails(1, "Ask Ada");
    assert!(!refused.stderr.contains("retrying"), "{}", refused.stderr);
}

#[test]
#[ignore = "needs .ci/checks/sync"]
fn tables_keep_to_their_connections_and_outlast_a_roles_timeouts() {
    let admin = Db::postgres();
    let (db, user) = as_plain_user(&admin);
    let mut tables: Vec<_> =
        (0..12).map(|at| db.table(&format!("t{at}"), json!([[1, 1, "a"]]))).collect();
    db.catch_up_all(&tables.iter().collect::<Vec<_>>(), &["--key=id", "--connections=2"]);
    db.trigger("slow", "AFTER UPDATE ON t0", "PERFORM pg_sleep(1.5); RAISE NOTICE 'done';", true);
    admin.sql(&format!("ALTER USER {user} SET statement_timeout = '1s'; ALTER USER {user} SET transaction_timeout = '1s'"));
    for table in &mut tables {
        set(table, json!([[1, 1, "b"]]));
    }
    let mut arguments: Vec<_> = tables.iter().map(TestTable::path).collect();
    arguments.extend(["--key=id", "--connections=2", "--retries=0"]);
    let mut follower = db.follow_all(&arguments);
    follower.until(|| tables.iter().all(|table| admin.equals(table)));
    let held = format!("SELECT pid FROM pg_stat_activity WHERE usename = '{user}'");
    follower.until(|| admin.sql(&held).len() <= 2);
    assert!(!follower.stop().stderr.contains("error"));
}

#[test]
#[ignore = "needs .ci/checks/sync"]
fn status_says_what_it_may_not_read() {
    let (admin, table) = (Db::postgres(), three_orders());
    let (db, _) = as_plain_user(&admin);
    admin.sync(table.path(), &["--schema=theirs"]).text();
    db.home
        .run(&["status", &db.url])
        .fails(1, "may not read the positions in theirs._iceberg_changes");
    db.catch_up(&table, KEY);
    let status = db.home.run(&["status", &db.url]);
    assert!(
        status.json().len() == 1 && status.stderr.contains("may not read"),
        "{}",
        status.stderr
    );
}

#[test]
#[ignore = "needs .ci/checks/sync"]
fn a_service_and_a_list_of_hosts_lead_where_they_do_for_psql() {
    let (db, table) = (Db::postgres(), three_orders());
    let url: url::Url = db.url.parse().unwrap();
    let (port, closed) = (url.port().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let closed_port = closed.local_addr().unwrap().port();
    drop(closed);
    let home = Home::new()
        .with_variable("PGDATABASE", "postgres")
        .with_variable("PGPASSWORD", url.password().unwrap());
    let service = format!(
        "[shop]\nhost=127.0.0.1,127.0.0.1\nport={closed_port},{port}\nuser={}\ndbname={}\nchannel_binding=require\n",
        url.username(),
        &url.path()[1..]
    );
    home.write(".pg_service.conf", &service);
    let sync = |query: &str| {
        home.run(&[
            "sync",
            table.path(),
            &format!("postgresql:///?{query}"),
            "--into=t",
            "--retries=0",
        ])
    };
    sync("service=shop&target_session_attrs=read-write").text();
    db.assert_equals(&table);
    sync("service=shop&target_session_attrs=standby").fails(1, "not read only");
    sync("service=shop&sslmode=disable").fails(1, "channel binding");
    sync("service=other").fails(2, "`other` is not in");
}

#[test]
#[ignore = "needs .ci/checks/sync"]
fn names_and_keys_that_postgres_cannot_take_have_a_remedy() {
    let (db, mut table) = (Db::postgres(), three_orders());
    table.add_column("xmin", PrimitiveType::Double);
    db.sync(table.path(), &[]).fails(1, "`columns`");
    let long: String = (0..200).map(|_| uuid::Uuid::new_v4().simple().to_string()).collect();
    let mut pages = db.table("pages", json!([[1, 1, "a"], [2, 2, long]]));
    db.sync_all(&["./pages", "--key=email"]).fails(1, &format!("(email=\"{}", &long[..20]));
    set(&mut pages, json!([[1, 1, "a"]]));
    db.catch_up_all(&[&pages], &["--key=email"]);
    set(&mut pages, json!([[2, 2, long]]));
    db.sync_all(&["./pages", "--key=email"]).fails(1, "too long for an index");
}
