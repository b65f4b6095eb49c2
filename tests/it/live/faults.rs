//! After each fault the replica equals the table, or the reader has stopped with a clear error
//! and a cursor that loses nothing.

use std::fs;
use std::path::Path;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rand::prelude::*;

use super::command::Home;
use super::mock::{Fault, Response, Server};
use super::replica::{Replica, THREE_COMMITS, changes, insert, three_commits};
use crate::harness::seeds;
use crate::support::{Mode, TestTable, orders};

/// One random commit, compaction or rollback. Ids stay unique.
fn change(table: &mut TestTable, random: &mut StdRng, next_id: &mut i64) {
    let mode = *[Mode::CopyOnWrite, Mode::MergeOnRead].choose(random).unwrap();
    let some = format!("id % 5 = {}", random.random_range(0..5));
    let ids = *next_id..*next_id + 3;
    match random.random_range(0..10) {
        0..=2 => drop(table.append(&table.generate(ids, &["i", "'Ada'", "'SE'", "0"]))),
        3 => drop(table.commit(|c| c.delete(mode, &some))),
        4 => drop(table.commit(|c| c.update(mode, &some, &[("amount", "amount + 1")]))),
        5 => {
            let rows = table.generate(ids.start - 3..ids.end, &["i", "'Bo'", "NULL", "7"]);
            table.commit(|c| c.upsert(&["id"], &rows));
        }
        6 | 7 => drop(table.compact()),
        _ => {
            let recent = table.snapshot_ids().into_iter().rev().take(4);
            table.rollback(recent.choose(random).unwrap());
        }
    }
    *next_id += 3;
}

#[test]
fn sigkill_at_100_points_loses_nothing() {
    for seed in seeds(0..4) {
        let mut random = StdRng::seed_from_u64(seed);
        let (mut table, home) = (TestTable::new(2 + seed as u8 / 2 % 2, orders()), Home::new());
        let flags: &[&str] = if seed % 2 == 0 { &[] } else { &["--exec", "cat"] };
        let (mut feed, mut next_id) = (String::new(), 1);
        insert(&mut table, 0);
        for _ in 0..25 {
            let files = || [home.read("cursor.json"), home.read("cursor.json.next")];
            let before = files();
            let mut follower = home.follow(table.path(), flags);
            for _ in 0..random.random_range(0..3) {
                change(&mut table, &mut random, &mut next_id);
            }
            insert(&mut table, next_id);
            next_id += 1;
            // The kill comes during or soon after a step, while the writer goes on.
            follower.until(|| files() != before);
            let delay = Duration::from_micros(random.random_range(0..20_000));
            let killed = thread::scope(|scope| {
                scope.spawn(|| change(&mut table, &mut random, &mut next_id));
                thread::sleep(delay);
                follower.kill()
            });
            assert_eq!(killed.code, None, "{}", killed.stderr);
            feed = feed + &String::from_utf8_lossy(&killed.stdout) + "\n";
            change(&mut table, &mut random, &mut next_id);
        }
        feed += home.resume(table.path(), flags).text();
        assert_eq!(Replica::from_feed(&feed), Replica::of(&table));
        assert_eq!(home.cursor(), table.head());
    }
}

fn read_from_store(home: &Home, store: &Server, flags: &[&str]) -> super::command::Done {
    let store_flags = store.s3_flags();
    let store_flags = store_flags.each_ref().map(String::as_str);
    home.resume("s3://bucket/table", &[&store_flags, flags].concat())
}

fn bucket_of(table: &TestTable) -> std::path::PathBuf {
    Path::new(table.path()).parent().unwrap().to_owned()
}

#[test]
fn a_store_that_fails_stalls_or_cuts_short_each_request_in_turn_is_outlasted() {
    let (table, _) = three_commits(3);
    let read = |faulty: usize, fault: Option<Fault>| {
        let bucket = bucket_of(&table);
        let store = Server::start(move |request| {
            Response::object(&bucket, request).with_fault(fault.filter(|_| request.index == faulty))
        });
        let done = read_from_store(&Home::new(), &store, &["--property=s3.request-timeout=2"]);
        assert_eq!(changes(&done.json()), THREE_COMMITS, "{fault:?} at request {faulty}");
        store.requests().len()
    };
    let requests = read(0, None);
    assert!(requests > 10);
    for fault in [Fault::Fail, Fault::Stall, Fault::CutShort] {
        for first in (0..requests).step_by(8) {
            thread::scope(|scope| {
                for faulty in first..requests.min(first + 8) {
                    scope.spawn(move || read(faulty, Some(fault)));
                }
            });
        }
    }
}

#[test]
fn a_store_that_stays_down_stops_the_reader_before_the_step() {
    let ((table, [.., third]), home) = (three_commits(2), Home::new());
    let bucket = bucket_of(&table);
    let store = Server::start(move |request| match request.target.ends_with("positions.parquet") {
        true => Response::new(400, "<Error><Code>ExpiredToken</Code></Error>"),
        false => Response::object(&bucket, request),
    });
    let stopped = read_from_store(&home, &store, &["--retries=2"]);
    stopped.fails(1, "ExpiredToken");
    assert_ne!(home.cursor(), Some(third));
    let feed = String::from_utf8(stopped.stdout).unwrap() + home.resume(table.path(), &[]).text();
    assert_eq!(feed.lines().count(), THREE_COMMITS.len());
    assert_eq!(Replica::from_feed(&feed), Replica::of(&table));
}

#[test]
fn snapshots_that_expire_in_the_middle_of_a_read_need_a_reload() {
    let (table, [first, ..]) = three_commits(2);
    let (bucket, table, home) = (bucket_of(&table), Mutex::new(table), Home::new());
    let store = Server::start(move |request| {
        let mut table = table.lock();
        if request.target.ends_with(".parquet") && table.snapshot_ids().len() > 1 {
            table.compact();
            table.expire(1);
            table.remove_orphans();
        }
        Response::object(&bucket, request)
    });
    let done = read_from_store(&home, &store, &["--from", &first.to_string()]);
    done.fails(3, "needs full reload");
    assert_eq!((home.cursor(), done.stdout.len()), (Some(first), 0));
}

#[test]
fn a_table_that_is_dropped_and_created_again_stops_its_follower() {
    let home = Home::new();
    let link = home.path("table");
    let (old, [.., third]) = three_commits(2);
    std::os::unix::fs::symlink(old.path(), &link).unwrap();
    let mut follower = home.follow("./table", &[]);
    follower.until(|| home.cursor() == Some(third));

    let (new, _) = three_commits(2);
    std::os::unix::fs::symlink(new.path(), home.path("new")).unwrap();
    fs::rename(home.path("new"), link).unwrap();
    follower.wait().fails(1, "dropped and created again");
    assert_eq!(home.cursor(), Some(third));
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_under_the_cursor_stops_the_reader_before_the_step() {
    let ((mut table, _), home) = (three_commits(2), Home::new());
    home.resume(table.path(), &[]).text();
    let before = home.read("cursor.json");
    insert(&mut table, 3);
    std::os::unix::fs::symlink("/dev/full", home.path("cursor.json.draft")).unwrap();
    for flags in [&[][..], &["--exec=cat"]] {
        let done = home.resume(table.path(), flags);
        done.fails(1, "No space left on device");
        assert_eq!((home.read("cursor.json"), done.stdout.len()), (before.clone(), 0));
    }
    fs::remove_file(home.path("cursor.json.draft")).unwrap();
    assert_eq!(changes(&home.resume(table.path(), &[]).json()), ["INSERT 3"]);
}

#[test]
fn a_damaged_manifest_vector_or_footer_stops_the_reader_until_it_is_restored() {
    let (table, [.., third]) = three_commits(3);
    let data_and_vector = table.files().into_iter().map(|file| file.path().to_owned());
    let mut files: Vec<_> = data_and_vector.collect();
    files.extend([table.manifest_paths().remove(0), table.manifest_list_path(third).to_owned()]);
    for seed in seeds(0..3) {
        let mut random = StdRng::seed_from_u64(seed);
        for file in &files {
            let (intact, home) = (fs::read(file).unwrap(), Home::new());
            // A vector lies at the start of its file, and a footer at the end.
            let cut = random
                .random_range(8..if file.ends_with("puffin") { 20 } else { intact.len() - 8 });
            let mut damaged = intact[..cut].to_vec();
            if seed % 2 == 1 {
                damaged.resize_with(intact.len(), || random.random());
            }
            fs::write(file, damaged).unwrap();
            let stopped = home.resume(table.path(), &["--memory-limit=64M"]);
            stopped.fails(1, file);
            assert_ne!(home.cursor(), Some(third));

            fs::write(file, intact).unwrap();
            let feed =
                String::from_utf8(stopped.stdout).unwrap() + home.resume(table.path(), &[]).text();
            assert_eq!(Replica::from_feed(&feed), Replica::of(&table));
        }
    }
}
