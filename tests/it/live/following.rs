//! `read --follow`: commits, rollbacks, new columns, signals and memory.

use iceberg::spec::PrimitiveType;
use itertools::Itertools;
use serde_json::json;

use super::command::{Home, Running};
use super::formats::{changes_in, from_arrow};
use super::replica::{Replica, THREE_COMMITS, changes, insert, three_commits};
use crate::support::{Mode, TestTable, orders};

#[test]
fn a_follower_starts_on_an_empty_table_and_crosses_a_rollback() {
    let (mut table, home) = (TestTable::new(2, orders()), Home::new());
    let mut follower = home.follow(table.path(), &["--to=main"]);
    let first = insert(&mut table, 1);
    let second = insert(&mut table, 2);
    follower.until(|| home.cursor() == Some(second));
    table.rollback(first);
    follower.until(|| home.cursor() == Some(first));
    let third = insert(&mut table, 3);
    follower.until(|| home.cursor() == Some(third));

    let rows = follower.stop().json();
    assert_eq!(changes(&rows), ["INSERT 1", "INSERT 2", "DELETE 2", "INSERT 3"]);
    assert_eq!(rows.iter().map(|row| &row["_change_ordinal"]).collect_vec(), [0, 1, 2, 3]);
}

#[test]
fn a_branch_that_is_reset_along_main_is_bridged() {
    let ((mut table, [_, second, third]), home) = (three_commits(2), Home::new());
    let point_branch = |table: &mut TestTable, id: i64| {
        table.publish_edited(|json| {
            json["refs"]["dev"] = json!({ "snapshot-id": id, "type": "branch" })
        });
    };
    point_branch(&mut table, third);
    let mut follower = home.follow(table.path(), &["--to=dev", "--from=main"]);
    follower.until(|| home.cursor() == Some(third));
    point_branch(&mut table, second);
    follower.until(|| home.cursor() == Some(second));
    assert_eq!(changes(&follower.stop().json()), ["INSERT 2"]);

    home.follow(table.path(), &["--to=deb"]).wait().fails(1, "did you mean `dev`");
    home.follow(table.path(), &["--to=main~1"]).wait().fails(1, "only a branch");
}

#[test]
fn a_new_column_is_taken_up_or_ends_a_fixed_schema_at_the_boundary() {
    let (mut table, [.., third]) = three_commits(2);
    let mut readers = ["jsonl", "csv", "arrow"].map(|format| {
        let home = Home::new();
        let mut follower = home.follow(table.path(), &["--format", format]);
        follower.until(|| home.cursor() == Some(third));
        (home, follower)
    });
    table.add_column("note", PrimitiveType::String);
    let fourth = table.append(&table.batch(json!([[3, "Cy", "SE", 30, "new"]])));

    let (home, follower) = &mut readers[0];
    follower.until(|| home.cursor() == Some(fourth));
    let [(_home, jsonl), (csv_home, csv), (arrow_home, arrow)] = readers;
    assert_eq!(jsonl.stop().json().last().unwrap()["note"], "new");

    let (csv, arrow) = (csv.wait(), arrow.wait());
    csv.fails(4, "`note` was added");
    arrow.fails(4, "`note` was added");
    assert_eq!(String::from_utf8_lossy(&csv.stdout).lines().count(), 1 + THREE_COMMITS.len());
    assert_eq!(changes_in(from_arrow(&arrow.stdout)), THREE_COMMITS);
    assert_eq!([csv_home.cursor(), arrow_home.cursor()], [Some(third); 2]);
    let next_run = csv_home.resume(table.path(), &["--format=csv"]);
    assert!(next_run.text().contains("\n3,Cy,SE,30,new,INSERT"), "{}", next_run.text());
}

#[test]
fn a_follower_whose_cursor_expires_exits_3() {
    let ((mut table, [.., third]), home) = (three_commits(2), Home::new());
    let mut follower = home.follow(table.path(), &[]);
    follower.until(|| home.cursor() == Some(third));
    table.publish_once(|table| {
        table.commit(|c| c.delete(Mode::CopyOnWrite, "id = 1"));
        table.expire(1);
    });
    follower.wait().fails(3, "needs full reload");
    assert_eq!(home.cursor(), Some(third));
}

#[test]
fn a_signal_lets_the_step_finish() {
    let (table, commits) = three_commits(2);
    let held =
        "touch started; while test -e started && ! test -e release; do sleep 0.01; done; cat";
    for signal in ["INT", "TERM"] {
        let home = Home::new();
        let mut follower = home.follow(table.path(), &["--exec", held]);
        follower.until(|| home.path("started").exists());
        follower.signal(signal);
        follower.until_it_says("stopping at the next step boundary");
        home.write("release", "");
        assert_eq!(changes(&follower.wait().json()), THREE_COMMITS[..2]);
        assert_eq!(home.cursor(), Some(commits[0]));
    }

    let home = Home::new();
    let args = ["read", table.path(), "--exec", held];
    let mut reader = Running::start(&mut home.command(&args));
    reader.until(|| home.path("started").exists());
    reader.signal("TERM");
    reader.until_it_says("stopping at the next step boundary");
    home.write("release", "");
    reader.wait().fails(1, "before the end of the window");
}

/// `FOLLOWED_COMMITS=24000` gives the figures in docs/following.md.
#[cfg(target_os = "linux")]
#[test]
#[ignore = "takes minutes"]
fn memory_stays_flat() {
    let commits = std::env::var("FOLLOWED_COMMITS").map_or(2000, |text| text.parse().unwrap());
    let (mut table, home) = (TestTable::new(2, orders()), Home::new());
    table.layout.most_manifests = 10;
    let mut follower = home.follow(table.path(), &[]);
    let mut resident_mib = Vec::new();
    for id in 1..=commits {
        table.publish_once(|table| {
            let row = table.generate(id..id + 1, &["i"]);
            table.commit(|commit| {
                commit.delete(Mode::CopyOnWrite, &format!("id < {}", id - 3));
                commit.add(&row);
            });
            table.expire(10);
        });
        if id % 2 == 0 {
            follower.until(|| home.cursor() == table.head());
        }
        if id % (commits / 10) == 0 {
            table.remove_orphans();
            let status =
                std::fs::read_to_string(format!("/proc/{}/status", follower.id())).unwrap();
            let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
            resident_mib.push(kib.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10);
        }
    }
    println!("MiB after each tenth of {commits} commits: {resident_mib:?}");
    assert_eq!(Replica::from_feed(follower.stop().text()), Replica::of(&table));
    assert!(resident_mib[9] < resident_mib[4] + 32, "{resident_mib:?}");
}
