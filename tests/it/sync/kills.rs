//! A writer commits while two syncs compete and are killed, and the database restarts. A reader
//! must only ever see states that the table had. `SYNC_KILLS` sets how many kills a seed has.

use std::collections::HashSet;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::db::{Db, add, setting, state, three_orders};
use crate::harness::seeds;
use crate::support::{Mode, TestTable};

on_both_databases!(a_reader_sees_only_committed_states);

const KILLS_PER_RESTART: usize = 20;

/// Makes the other threads end, even in a panic.
struct EndsTest<'a>(&'a AtomicBool);

impl Drop for EndsTest<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn a_reader_sees_only_committed_states(db: &Db) {
    let kills = std::env::var("SYNC_KILLS").map_or(8, |count| count.parse().unwrap());
    for seed in seeds(0..2) {
        let flags: &[&str] = if seed % 2 == 0 { &["--key=id"] } else { &[] };
        let (mut table, is_over) = (three_orders(), AtomicBool::new(false));
        db.catch_up(&table, flags);
        let (path, mut states) = (table.path().to_owned(), HashSet::from([state(&table)]));
        let seen = scope(|threads| {
            let _ends = EndsTest(&is_over);
            let reader = threads.spawn(|| read_until(db, &is_over));
            threads.spawn(|| {
                let _ends = EndsTest(&is_over);
                kill_syncs(db, &path, flags, kills, seed);
            });
            let mut random = StdRng::seed_from_u64(seed);
            for round in (1..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                change(&mut table, round, &mut random);
                states.insert(state(&table));
                sleep(Duration::from_millis(random.random_range(0..150)));
            }
            reader.join().unwrap()
        });
        eprintln!("the reader saw {} of {} states", seen.len(), states.len());
        assert!(seen.len() > 1, "no sync got anywhere");
        assert_eq!(seen.difference(&states).next(), None);
        let last = db.sync(&path, flags);
        assert!(!last.stderr.contains("something else"), "{}", last.stderr);
        db.assert_equals(&table);
        db.sql("DROP TABLE t");
    }
}

fn read_until(db: &Db, is_over: &AtomicBool) -> HashSet<Vec<String>> {
    let mut seen = HashSet::new();
    while !is_over.load(Ordering::Relaxed) {
        // The database may be restarting.
        seen.extend(db.try_sql("SELECT id, name, country, amount FROM t").ok());
        sleep(Duration::from_millis(5));
    }
    seen
}

fn kill_syncs(db: &Db, table: &str, flags: &[&str], kills: usize, seed: u64) {
    let mut random = StdRng::seed_from_u64(!seed);
    let mut syncs = vec![db.follow(table, flags), db.follow(table, flags)];
    for kill in 1..=kills {
        // However slow the machine, some kills come once a sync is at work.
        if kill % 4 == 0 {
            let position = || db.try_sql("SELECT state FROM _iceberg_changes").ok();
            let before = position();
            syncs[0].until(|| {
                sleep(Duration::from_millis(20));
                position().is_some_and(|now| Some(now) != before)
            });
        }
        sleep(Duration::from_millis(random.random_range(0..200)));
        let killed = syncs.swap_remove(random.random_range(0..2)).kill();
        assert_eq!(killed.code, None, "it ended by itself: {}", killed.stderr);
        // A step that was applied twice, or in part, would otherwise be repaired unseen.
        let is_repaired = ["something else", "duplicate"].iter().any(|w| killed.stderr.contains(w));
        assert!(!is_repaired, "{}", killed.stderr);
        syncs.push(db.follow(table, flags));
        if db.is_postgres() && kill % KILLS_PER_RESTART == 0 {
            assert!(Command::new(setting("TEST_POSTGRES_RESTART")).status().unwrap().success());
        }
    }
}

fn change(table: &mut TestTable, round: i64, random: &mut StdRng) {
    let some = format!("id % 5 = {}", random.random_range(0..5));
    let mode = if random.random() { Mode::CopyOnWrite } else { Mode::MergeOnRead };
    let amount = round.to_string();
    match random.random_range(0..12) {
        _ if round % 12 == 0 => {
            table.compact();
            table.expire(random.random_range(1..12));
        }
        0..=3 => {
            add(table, round * 10..round * 10 + 8);
        }
        4..=6 => {
            table.commit(|c| c.update(mode, &some, &[("amount", &amount)]));
        }
        7..=8 => {
            table.commit(|c| c.delete(mode, &some));
        }
        9..=10 => {
            let rows = table.generate(0..4, &["i", "'Bo'", "'NO'", &amount]);
            table.commit(|c| c.upsert(&["id"], &rows));
        }
        _ => {
            let snapshots = table.snapshot_ids();
            table.rollback(snapshots[random.random_range(0..snapshots.len())]);
        }
    }
}
