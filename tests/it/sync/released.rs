//! Replicas that earlier releases made go on without a reload.

use std::fs;

use super::db::Db;
use crate::harness::{fixture, fixtures};
use crate::live::command::Done;

fn goes_on(db: &Db) {
    let table = fixture("all_types");
    for (name, flags) in [("keyless", &[][..]), ("keyed", &["--key=id"])] {
        let sync = |more: &[&str]| {
            db.home.run(&[&["sync", &table, &db.url, "--into", name], flags, more].concat())
        };
        sync(&["--verify"]).text();
        let log = sync(&["--adopt"]).stderr;
        assert!(log.contains("delivered") && !log.contains("WARN"), "{log}");
        sync(&["--verify"]).text();
    }
    db.sql("UPDATE _iceberg_changes SET version = 2");
    db.home.run(&["sync", &table, &db.url, "--into=keyed"]).fails(1, "version 2");
}

#[test]
fn version_1_in_sqlite() {
    for file in ["version-1.db", "version-1-0.2.0.db"] {
        let db = Db::sqlite();
        fs::copy(fixtures().join("../positions").join(file), db.home.path("replica.db")).unwrap();
        goes_on(&db);
    }
}

#[test]
#[ignore = "needs .ci/checks/sync"]
fn version_1_in_postgres_even_if_it_has_been_published_since() {
    let db = Db::postgres();
    let dump = fixtures().join("../positions/version-1.sql");
    let mut psql = db.home.program("psql");
    Done::from(psql.args([&db.url, "--set=ON_ERROR_STOP=1", "--file"]).arg(dump).output().unwrap())
        .text();
    db.sql("CREATE PUBLICATION everything FOR ALL TABLES");
    goes_on(&db);
}
