//! A writer commits to four tables while two syncs compete and are killed, and the database restarts.
//! A reader must only ever see states that the tables had at one moment, and that meet the replicas'
//! foreign keys and unique index. `SYNC_KILLS` sets how many kills a seed has.

use std::collections::HashSet;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::Duration;

use itertools::Itertools;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;

use super::db::{Db, setting, state};
use crate::harness::seeds;
use crate::support::{Mode, TestTable};

on_both_databases!(a_reader_sees_only_whole_moments);

const KILLS_PER_RESTART: usize = 20;
/// Each table, and which of them its column `parent` refers to.
const TABLES: [(&str, Option<usize>); 4] =
    [("customers", None), ("orders", Some(0)), ("lines", Some(1)), ("addresses", Some(0))];

/// The rows of all the tables, each after its table's number.
type Moment = Vec<String>;

/// Makes the other threads end, even in a panic.
struct EndsTest<'a>(&'a AtomicBool);

impl Drop for EndsTest<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

struct Lake {
    tables: [TestTable; 4],
    /// Those that meet the constraints.
    moments: HashSet<Moment>,
    /// The tables' snapshots at the end of each round since the last expiry.
    rounds: Vec<[i64; 4]>,
    clock_ms: i64,
    random: StdRng,
}

fn a_reader_sees_only_whole_moments(db: &Db) {
    let kills = std::env::var("SYNC_KILLS").map_or(8, |count| count.parse().unwrap());
    for seed in seeds(0..2) {
        let has_key = seed % 2 == 0;
        let mut arguments = vec!["./lines", "./customers", "./addresses", "./orders"];
        arguments.extend(has_key.then_some("--key=id"));
        let (mut lake, is_over) = (Lake::new(db, seed), AtomicBool::new(false));
        db.sync_all(&arguments).text();
        constrain(db, has_key);
        let seen = scope(|threads| {
            let _ends = EndsTest(&is_over);
            let reader = threads.spawn(|| read_until(db, &is_over));
            threads.spawn(|| {
                let _ends = EndsTest(&is_over);
                kill_syncs(db, &arguments, kills, seed);
            });
            for round in (1..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                lake.change(round);
                sleep(Duration::from_millis(lake.random.random_range(0..150)));
            }
            reader.join().unwrap()
        });
        eprintln!("the reader saw {} of {} moments", seen.len(), lake.moments.len());
        assert!(seen.len() > 1, "no sync got anywhere");
        assert_eq!(seen.difference(&lake.moments).next(), None);
        let last = db.sync_all(&arguments);
        assert!(!last.stderr.contains("something else"), "{}", last.stderr);
        assert!(lake.tables.iter().all(|table| db.equals(table)), "{}", last.stderr);
        for (name, _) in TABLES.iter().rev() {
            db.sql(&format!("DROP TABLE {name}"));
            std::fs::remove_dir_all(db.home.path(name)).unwrap();
        }
    }
}

fn constrain(db: &Db, has_key: bool) {
    db.sql("CREATE UNIQUE INDEX by_email ON customers (email)");
    for (name, parent) in TABLES {
        db.sql(&format!("CREATE UNIQUE INDEX {name}_by_id ON {name} (id)"));
        if let Some((parent, _)) = parent.map(|at| TABLES[at]) {
            let action = if has_key && name == "lines" { "CASCADE" } else { "NO ACTION" };
            db.constrain(
                name,
                &format!("FOREIGN KEY (parent) REFERENCES {parent} (id) ON DELETE {action}"),
            );
        }
    }
}

fn read_until(db: &Db, is_over: &AtomicBool) -> HashSet<Moment> {
    let selects = TABLES
        .iter()
        .zip(0..)
        .map(|((name, _), at)| format!("SELECT {at}, id, parent, email FROM {name}"));
    let (everything, mut seen) = (selects.collect_vec().join(" UNION ALL "), HashSet::new());
    while !is_over.load(Ordering::Relaxed) {
        // The database may be restarting.
        seen.extend(db.try_sql(&everything).ok());
        sleep(Duration::from_millis(5));
    }
    seen
}

fn kill_syncs(db: &Db, arguments: &[&str], kills: usize, seed: u64) {
    let mut random = StdRng::seed_from_u64(!seed);
    let mut syncs = vec![db.follow_all(arguments), db.follow_all(arguments)];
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
        syncs.push(db.follow_all(arguments));
        if db.is_postgres() && kill % KILLS_PER_RESTART == 0 {
            assert!(Command::new(setting("TEST_POSTGRES_RESTART")).status().unwrap().success());
        }
    }
}

impl Lake {
    /// The rows with the ids 0 and 1 stay for good. Every other row's parent has its own id, or 0.
    fn new(db: &Db, seed: u64) -> Self {
        let tables = TABLES.map(|(name, _)| db.table(name, json!([[0, 0, "a"], [1, 1, "b"]])));
        let (random, clock_ms) = (StdRng::seed_from_u64(seed), 1_800_000_000_000);
        let mut lake =
            Lake { tables, moments: HashSet::new(), rounds: Vec::new(), clock_ms, random };
        lake.commit(0, |_| {});
        lake
    }

    fn commit(&mut self, at: usize, change: impl FnOnce(&mut TestTable)) {
        self.clock_ms += 10_000;
        self.tables[at].set_clock(self.clock_ms);
        change(&mut self.tables[at]);
        let states = self.tables.each_ref().map(state);
        let column = |table: usize, at: usize| {
            states[table].iter().map(move |row| row.split(' ').nth(at).unwrap())
        };
        let has_parents = |(at, (_, parent)): (usize, &(&str, Option<usize>))| {
            parent.is_none_or(|parent| column(at, 1).all(|id| column(parent, 0).contains(id)))
        };
        if TABLES.iter().enumerate().all(has_parents) {
            let rows = states
                .iter()
                .zip(0..)
                .flat_map(|(rows, at)| rows.iter().map(move |row| format!("{at} {row}")));
            self.moments.insert(rows.sorted().collect());
        }
    }

    fn change(&mut self, round: i64) {
        let some = format!("id > 1 AND id % 5 = {}", self.random.random_range(0..5));
        let mode = if self.random.random() { Mode::CopyOnWrite } else { Mode::MergeOnRead };
        // In one order of the two, the lake breaks a foreign key between its commits.
        let order = if self.random.random() { [0, 1, 2, 3] } else { [3, 2, 1, 0] };
        let (choice, keep) = (self.random.random_range(0..12), self.random.random_range(1..12));
        let earlier = self.rounds.get(self.random.random_range(0..12)).copied();
        for at in order {
            self.commit(at, |table| match choice {
                _ if round % 12 == 0 => {
                    table.compact();
                    table.expire(keep);
                }
                0..=3 => {
                    table.append(
                        &table.generate(round * 10..round * 10 + 4, &["i", "i", "CAST(i AS text)"]),
                    );
                }
                4..=5 => {
                    let email = format!("concat(CAST(id AS text), '-{round}')");
                    table.commit(|c| c.update(mode, &some, &[("parent", "0"), ("email", &email)]));
                }
                6..=7 => {
                    table.commit(|c| c.delete(mode, &some));
                }
                8..=10 => {
                    let [one, other] = if round % 2 == 0 { ["a", "b"] } else { ["b", "a"] };
                    let swapped = table.batch(json!([[0, 0, one], [1, 1, other]]));
                    table.commit(|c| c.upsert(&["id"], &swapped));
                }
                _ => earlier.into_iter().for_each(|heads| table.rollback(heads[at])),
            });
        }
        if round % 12 == 0 {
            self.rounds.clear();
        }
        self.rounds.push(self.tables.each_ref().map(|table| table.head().unwrap()));
    }
}
