//! An application's unique indexes, foreign keys and triggers: a replica follows, or says why not.

use serde_json::json;

use super::db::Db;
use super::shop::set;
use crate::support::Scope;

on_both_databases!(
    rows_swap_unique_values_and_keep_what_the_user_added,
    rows_swap_values_that_may_be_nothing_else,
    a_value_that_the_table_holds_twice_is_refused,
    tied_replicas_follow_under_every_action,
    a_replica_without_a_key_keeps_its_children,
    a_foreign_key_to_another_column_follows_its_updates,
    a_cascade_into_a_replica_is_refused,
    a_cascade_into_the_users_own_table_happens,
    a_follower_waits_while_the_lake_breaks_a_foreign_key,
    a_trigger_that_skips_rows_is_refused,
    a_trigger_may_keep_the_users_columns,
    a_reload_writes_only_what_differs,
    catching_up_writes_each_key_once,
);

const KEY: &[&str] = &["--key=id"];

fn rows_swap_unique_values_and_keep_what_the_user_added(db: &Db) {
    let indexes = ["(email)", "(lower(email))", "(parent, email)", "(parent) WHERE email <> 'b'"];
    for index in indexes {
        let mut people =
            db.table("people", json!([[1, 1, "a"], [2, 1, "b"], [3, 3, "c"], [4, 4, "d"]]));
        db.catch_up_all(&[&people], KEY);
        db.sql(&format!("CREATE UNIQUE INDEX mine ON people {index}"));
        db.sql("ALTER TABLE people ADD COLUMN note text; UPDATE people SET note = 'of ' || id");
        db.sql("CREATE TABLE visits (person bigint REFERENCES people ON DELETE CASCADE)");
        db.sql("INSERT INTO visits VALUES (1), (2)");
        // Two swap, one takes the values of a row that goes, and a new one takes its own.
        set(&mut people, json!([[1, 1, "b"], [2, 1, "a"], [3, 4, "d"], [5, 3, "c"]]));
        db.catch_up_all(&[&people], KEY);
        assert_eq!(db.sql("SELECT note FROM people"), ["NULL", "of 1", "of 2", "of 3"], "{index}");
        assert_eq!(db.sql("SELECT * FROM visits"), ["1", "2"]);
        db.sql("DROP TABLE visits; DROP TABLE people");
        std::fs::remove_dir_all(people.path()).unwrap();
    }
}

fn rows_swap_values_that_may_be_nothing_else(db: &Db) {
    // The first leaves room for spare values, and the second for none.
    for (name, check, action) in
        [("loose", "parent > 0", "CASCADE"), ("strict", "parent < 3", "NO ACTION")]
    {
        let mut table = db.table(name, json!([[1, 1, "a"], [2, 2, "b"]]));
        db.catch_up_all(&[&table], KEY);
        db.constrain(
            name,
            &format!("CHECK (parent IS NOT NULL AND email IS NOT NULL AND {check})"),
        );
        db.sql(&format!(
            "CREATE UNIQUE INDEX {name}_1 ON {name} (parent); CREATE UNIQUE INDEX {name}_2 ON {name} (email); \
             ALTER TABLE {name} ADD COLUMN note text; UPDATE {name} SET note = 'of ' || id; \
             CREATE TABLE {name}_visits (person bigint REFERENCES {name} ON DELETE {action}); \
             INSERT INTO {name}_visits VALUES (1)"
        ));
        set(&mut table, json!([[1, 2, "b"], [2, 1, "a"]]));
        db.catch_up_all(&[&table], KEY);
        assert_eq!(db.sql(&format!("SELECT id, note FROM {name}")), ["1 of 1", "2 of 2"]);
        assert_eq!(db.sql(&format!("SELECT * FROM {name}_visits")), ["1"]);
    }
}

fn a_value_that_the_table_holds_twice_is_refused(db: &Db) {
    let mut people = db.table("people", json!([[1, 1, "a"], [2, 1, "b"]]));
    db.catch_up_all(&[&people], KEY);
    db.sql("CREATE UNIQUE INDEX by_email ON people (email)");
    set(&mut people, json!([[1, 1, "b"], [2, 2, "b"]]));
    db.sync_all(&["./people", "--key=id"]).fails(1, "email");
    assert_eq!(db.sql("SELECT id, email FROM people"), ["1 a", "2 b"]);
}

fn tied_replicas_follow_under_every_action(db: &Db) {
    let actions =
        ["NO ACTION", "RESTRICT", "CASCADE", "SET NULL", "NO ACTION DEFERRABLE INITIALLY DEFERRED"];
    for (at, action) in actions.into_iter().enumerate() {
        let (teams, staff) = (format!("teams_{at}"), format!("staff_{at}"));
        let mut parents = db.table(&teams, json!([[1, null, "a"], [2, 1, "b"], [3, 2, "c"]]));
        let mut children = db.table(&staff, json!([[10, 2, "x"], [11, 2, "y"], [12, 3, "z"]]));
        db.catch_up_all(&[&children, &parents], KEY);
        for child in [&teams, &staff] {
            db.constrain(
                child,
                &format!("FOREIGN KEY (parent) REFERENCES {teams} ON DELETE {action}"),
            );
        }
        // A parent goes, and its children go too or move to one that is new.
        set(&mut parents, json!([[1, null, "a"], [3, 4, "c"], [4, 5, "d"], [5, 1, "e"]]));
        set(&mut children, json!([[11, 4, "y"], [12, 3, "z"], [13, 5, "w"]]));
        db.catch_up_all(&[&children, &parents], KEY);
        set(&mut parents, json!([[1, null, "a"]]));
        set(&mut children, json!([]));
        db.catch_up_all(&[&children, &parents], KEY);
    }
}

fn a_replica_without_a_key_keeps_its_children(db: &Db) {
    let (mut teams, staff) =
        (db.table("teams", json!([[1, null, "a"]])), db.table("staff", json!([[10, 1, "x"]])));
    db.catch_up_all(&[&teams, &staff], &[]);
    db.sql("CREATE UNIQUE INDEX by_id ON teams (id)");
    db.constrain("staff", "FOREIGN KEY (parent) REFERENCES teams (id)");
    set(&mut teams, json!([[1, null, "b"]]));
    db.catch_up_all(&[&teams, &staff], &[]);

    db.sql("CREATE TABLE visits (team bigint REFERENCES teams (id) ON DELETE CASCADE); INSERT INTO visits VALUES (1)");
    set(&mut teams, json!([[1, null, "c"]]));
    db.sync_all(&["./teams"]).fails(1, "give the replica a key");
    assert_eq!(db.sql("SELECT * FROM visits"), ["1"]);
}

fn a_foreign_key_to_another_column_follows_its_updates(db: &Db) {
    let (mut teams, mut staff) =
        (db.table("teams", json!([[1, 1, "a"]])), db.table("staff", json!([[10, 1, "a"]])));
    db.catch_up_all(&[&teams, &staff], KEY);
    db.sql("CREATE UNIQUE INDEX by_email ON teams (parent, email)");
    db.constrain(
        "staff",
        "FOREIGN KEY (parent, email) REFERENCES teams (parent, email) ON UPDATE CASCADE",
    );
    set(&mut teams, json!([[1, 1, "b"]]));
    db.sync_all(&["./teams", "--key=id"]).fails(1, "from `staff` to `teams`");
    set(&mut staff, json!([[10, 1, "b"]]));
    db.catch_up_all(&[&teams, &staff], KEY);
}

fn a_cascade_into_a_replica_is_refused(db: &Db) {
    for (at, action) in ["CASCADE", "SET NULL"].into_iter().enumerate() {
        let (teams, staff) = (format!("teams_{at}"), format!("staff_{at}"));
        let mut parents = db.table(&teams, json!([[1, null, "a"], [2, null, "b"]]));
        let mut children = db.table(&staff, json!([[10, 1, "x"], [11, 2, "y"]]));
        db.catch_up_all(&[&parents, &children], KEY);
        db.constrain(
            &staff,
            &format!("FOREIGN KEY (parent) REFERENCES {teams} ON DELETE {action}"),
        );
        set(&mut parents, json!([[1, null, "a"]]));
        // The child's replica may well be another process's.
        db.sync_all(&[parents.path(), "--key=id"])
            .fails(1, &format!("from `{staff}` to `{teams}`"));
        assert_eq!(db.sync_all(&[parents.path(), children.path(), "--key=id"]).code, Some(1));
        assert!(db.equals(&children));
        set(&mut children, json!([[10, 1, "x"]]));
        db.catch_up_all(&[&parents, &children], KEY);
    }
}

fn a_cascade_into_the_users_own_table_happens(db: &Db) {
    let mut people = db.table("people", json!([[1, null, "a"], [2, null, "b"]]));
    db.catch_up_all(&[&people], KEY);
    db.sql("CREATE TABLE visits (person bigint REFERENCES people ON DELETE CASCADE); INSERT INTO visits VALUES (1), (2)");
    set(&mut people, json!([[1, null, "c"]]));
    db.catch_up_all(&[&people], KEY);
    db.catch_up_all(&[&people], &["--key=id", "--reload"]);
    // A new key takes every row out, and PostgreSQL refuses that.
    db.sync_all(&["./people", "--key=email", "--reload"]);
    assert_eq!(db.sql("SELECT * FROM visits"), ["1"]);
}

fn a_follower_waits_while_the_lake_breaks_a_foreign_key(db: &Db) {
    let (mut teams, mut staff) =
        (db.table("teams", json!([[1, null, "a"]])), db.table("staff", json!([])));
    let mut other = db.table("other", json!([]));
    let mut follower = db.follow_all(&["./staff", "./teams", "./other", "--key=id"]);
    follower.until(|| [&teams, &staff, &other].iter().all(|table| db.equals(table)));
    db.constrain("staff", "FOREIGN KEY (parent) REFERENCES teams");
    set(&mut staff, json!([[10, 2, "x"]]));
    assert!(follower.until_it_says("error").contains("foreign key"));
    follower.until_it_says("waiting for the next commit");
    set(&mut other, json!([[1, null, "o"]]));
    follower.until(|| db.equals(&other));
    set(&mut teams, json!([[1, null, "a"], [2, null, "b"]]));
    follower.until(|| db.equals(&staff) && db.equals(&teams));
    follower.stop().text();
}

fn a_trigger_that_skips_rows_is_refused(db: &Db) {
    for (event, flags) in
        [("DELETE", KEY), ("UPDATE", KEY), ("INSERT", KEY), ("DELETE", &[]), ("INSERT", &[])]
    {
        let name = format!("{}_{}", event.to_lowercase(), flags.len());
        let mut table = db.table(&name, json!([[1, null, "a"], [2, null, "b"]]));
        db.catch_up_all(&[&table], flags);
        db.trigger(&format!("skip_{name}"), &format!("BEFORE {event} ON {name}"), "", false);
        let refuses = |more: &[&str]| {
            db.sync_all(&[&[&format!("./{name}")[..]], flags, more].concat())
                .fails(1, &format!("skip_{name}"));
            assert_eq!(db.sql(&format!("SELECT id, email FROM {name}")), ["1 a", "2 b"]);
        };
        let (gone, changed) =
            (table.batch(json!([[2, null, null]])), table.batch(json!([[1, null, "c"]])));
        match event {
            "DELETE" => table.commit(|c| c.delete_keys(Scope::Global, &["id"], &gone)),
            "UPDATE" => table.commit(|c| c.upsert(&["id"], &changed)),
            _ => table.append(&table.batch(json!([[3, null, "c"]]))),
        };
        refuses(&[]);
        refuses(&["--reload"]);
    }

    let mut table = db.table("loud", json!([]));
    db.catch_up_all(&[&table], KEY);
    db.trigger("shout", "AFTER INSERT ON loud", "UPDATE loud SET email = upper(email);", true);
    set(&mut table, json!([[1, null, "a"]]));
    db.sync_all(&["./loud", "--key=id"]).fails(1, "shout");
}

fn a_trigger_may_keep_the_users_columns(db: &Db) {
    let (teams, mut staff) =
        (db.table("teams", json!([[1, null, "a"]])), db.table("staff", json!([])));
    db.catch_up_all(&[&teams, &staff], KEY);
    db.sql("ALTER TABLE teams ADD COLUMN size integer DEFAULT 0");
    db.trigger(
        "grow",
        "AFTER INSERT ON staff",
        "UPDATE teams SET size = size + 1 WHERE id = NEW.parent;",
        true,
    );
    set(&mut staff, json!([[10, 1, "x"], [11, 1, "y"]]));
    db.catch_up_all(&[&teams, &staff], KEY);
    assert_eq!(db.sql("SELECT size FROM teams"), ["2"]);

    db.trigger("disband", "AFTER DELETE ON staff", "DELETE FROM teams;", true);
    set(&mut staff, json!([]));
    db.sync_all(&["./staff", "--key=id"]).fails(1, "disband");
}

fn a_reload_writes_only_what_differs(db: &Db) {
    for (name, flags) in [("keyed", KEY), ("keyless", &[])] {
        let table = db.table(name, json!([[1, null, "a"], [2, 1, null], [3, 1, "c"], [4, 1, "d"]]));
        let reload = || db.catch_up_all(&[&table], &[flags, &["--reload"]].concat());
        reload();
        db.sql(&format!(
            "ALTER TABLE {name} ADD COLUMN note text DEFAULT 'new'; UPDATE {name} SET note = 'old'"
        ));
        db.audit(name);
        reload();
        assert!(db.audited().is_empty());
        db.sql(&format!(
            "UPDATE {name} SET email = 'wrong' WHERE id = 2; DELETE FROM {name} WHERE id = 3; \
             INSERT INTO {name} (id) VALUES (9); DELETE FROM audit"
        ));
        reload();
        assert_eq!(db.audited(), ["DELETE", "INSERT", "UPDATE"]);
        assert_eq!(db.sql(&format!("SELECT note FROM {name}")), ["new", "old", "old", "old"]);
    }
}

fn catching_up_writes_each_key_once(db: &Db) {
    let mut table = db.table("totals", json!([[1, 0, "a"], [2, 0, "b"]]));
    db.catch_up_all(&[&table], KEY);
    db.audit("totals");
    for total in 1..6 {
        let rows = table.batch(json!([[1, total, "a"], [3, total, "c"], [4, total, "d"]]));
        table.commit(|c| c.upsert(&["id"], &rows));
    }
    let gone = table.batch(json!([[2, null, null], [4, null, null]]));
    table.commit(|c| c.delete_keys(Scope::Global, &["id"], &gone));
    db.catch_up_all(&[&table], KEY);
    assert_eq!(db.audited(), ["DELETE", "INSERT", "UPDATE"]);

    // The newer of two rows with one key outlasts the removal of the older.
    table.append(&table.batch(json!([[1, 9, "new"]])));
    table.commit(|c| c.delete(crate::support::Mode::MergeOnRead, "email = 'a'"));
    let rows = table.batch(json!([[3, 7, "c"]]));
    table.commit(|c| c.upsert(&["id"], &rows));
    db.sync_all(&["./totals", "--key=id"]).text();
    assert!(db.equals(&table));
}
