//! PyIceberg commits while we follow, through servers that others wrote.
//!
//! `.ci/with-servers` starts those, and names them in `TEST_*` variables.

use serde_json::Value;

use super::command::{Done, Home, Running};
use super::replica::Replica;

fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run under .ci/with-servers"))
}

/// A home whose `.pyiceberg.yaml` serves both PyIceberg and us.
fn lake() -> Home {
    let s3 = format!("s3.endpoint: {}\n    s3.region: us-east-1", setting("TEST_S3_ENDPOINT"));
    let (key, secret) = (setting("TEST_S3_KEY"), setting("TEST_S3_SECRET"));
    let keys = format!("s3.access-key-id: {key}\n    s3.secret-access-key: {secret}");
    let (rest, authority) = (setting("TEST_REST_URI"), setting("TEST_REST_CA"));
    let postgres = setting("TEST_POSTGRES_URI");
    let home = Home::new();
    // The REST catalog gets no S3 keys, since it vends them.
    let yaml = format!(
        "catalog:
  rest:
    uri: {rest}
    credential: reader:test-oauth-secret
    ssl:
      cabundle: {authority}
    {s3}
  postgres:
    uri: {postgres}
    warehouse: s3://lake/postgres
    {s3}
    {keys}
  sqlite:
    uri: sqlite:///catalog.db
    warehouse: s3://lake/sqlite
    {s3}
    {keys}
"
    );
    home.write(".pyiceberg.yaml", &yaml);
    home
}

/// Runs an action of `writer.py`, and returns its last line.
fn write(home: &Home, action: &str, table: &str) -> Value {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/live/writer.py");
    let mut python = home.program(&setting("TEST_PYTHON"));
    Running::start(python.args([script, action, table])).wait().json().pop().unwrap()
}

fn new_name(catalog: &str) -> String {
    format!("{catalog}.shop.orders_{}", uuid::Uuid::new_v4().simple())
}

fn rows_of(written: &Value) -> Replica {
    Replica::from_rows(written["rows"].as_array().unwrap().clone())
}

/// Follows a new table through commits and a rollback, and returns what the writer last reported.
fn follow_a_writer(home: &Home, table: &str) -> Value {
    write(home, "create", table);
    let mut follower = home.follow(table, &["--exec", "cat >> feed.jsonl"]);
    follower.until(|| home.cursor().is_some());
    let written = write(home, "commit", table);
    follower.until(|| home.cursor() == written["snapshot_id"].as_i64());
    follower.stop().text();
    assert_eq!(Replica::from_feed(&home.read("feed.jsonl")), rows_of(&written));
    written
}

#[test]
#[ignore = "needs servers"]
fn a_rest_catalog_with_tls_oauth_and_vended_credentials() {
    let (home, table) = (lake(), new_name("rest"));
    let written = follow_a_writer(&home, &table);
    let query = format!("SELECT * FROM changes('{table}', NULL, net => true)");
    assert_eq!(Replica::from_feed(home.run(&["sql", &query]).text()), rows_of(&written));
    home.run(&["log", &table[..table.len() - 1]]).fails(1, "did you mean");
    home.run(&["log", &table, "--property=ssl.cabundle="]).fails(1, "certificate");

    let before = home.read("cursor.json");
    write(&home, "create", &table);
    home.resume(&table, &[]).fails(1, "dropped and created again");
    assert_eq!(home.read("cursor.json"), before);
}

#[test]
#[ignore = "needs servers"]
fn a_postgres_catalog() {
    let (home, table) = (lake(), new_name("postgres"));
    follow_a_writer(&home, &table);
    let wrong = setting("TEST_POSTGRES_URI").replace("test-pg-secret", "wrong-secret");
    let done = home.run(&["read", &table, &format!("--property=uri={wrong}")]);
    done.fails(1, "password authentication failed");
    assert!(!done.stderr.contains("wrong-secret") && !done.stderr.contains("retrying"));
}

#[test]
#[ignore = "needs servers"]
fn a_postgres_catalog_by_jdbc_uri_for_a_user_who_may_only_select() {
    let (home, table) = (lake(), new_name("postgres"));
    let written = write(&home, "create", &table);
    let (server, user) =
        (setting("TEST_POSTGRES_URL"), format!("u{}", uuid::Uuid::new_v4().simple()));
    let statements = format!(
        "CREATE USER {user} PASSWORD 'dummy';
         ALTER USER {user} SET default_transaction_read_only = on;
         CREATE SCHEMA of_{user};
         CREATE TABLE of_{user}.iceberg_tables AS TABLE iceberg_tables;
         GRANT USAGE ON SCHEMA of_{user} TO {user};
         GRANT SELECT ON of_{user}.iceberg_tables TO {user}"
    );
    Running::start(home.program("psql").args([&server, "--command", &statements])).wait().text();

    let (_, address) = server.split_once('@').unwrap();
    let uri = format!("--property=uri=jdbc:postgresql://{address}?user={user}&password=dummy");
    let done = home.run(&["read", &table, &format!("{uri}&currentSchema=of_{user}")]);
    assert_eq!(Replica::from_feed(done.text()), rows_of(&written));
    home.run(&["read", &table, &uri]).fails(1, "permission denied");
}

#[test]
#[ignore = "needs servers"]
fn a_sqlite_catalog_and_its_table_by_url() {
    let written = follow_a_writer(&lake(), &new_name("sqlite"));
    let by_url = |secret: &str| -> Done {
        Home::new()
            .with_variable("AWS_ENDPOINT_URL", &setting("TEST_S3_ENDPOINT"))
            .with_variable("AWS_ACCESS_KEY_ID", &setting("TEST_S3_KEY"))
            .with_variable("AWS_SECRET_ACCESS_KEY", secret)
            .run(&["read", written["location"].as_str().unwrap(), "--guess-version"])
    };
    assert_eq!(Replica::from_feed(by_url(&setting("TEST_S3_SECRET")).text()), rows_of(&written));
    by_url("wrong-secret").fails(1, "denied");
}
