//! Times change feeds on tables that it writes to a temporary folder.
//!
//! `cargo bench [-- SCENARIO... ROWS]`
//!
//! | Scenario | What it times | Default rows |
//! |---|---|---|
//! | `workloads` (the default) | eleven kinds of window | 1,000,000 |
//! | `remote` | the same from a store that takes 30 ms a request | 1,000,000 |
//! | `pushdown` | narrow queries beside whole ones | 1,000,000 |
//! | `growth` | ten times the rows, files and commits | 1,000,000 |
//! | `follower` | one more upsert, with and without the cache | 1,000,000 |
//! | `formats` | an append in Avro and in ORC (`--features orc`), beside their libraries | 1,000,000 |
//! | `memory` | windows far larger than a 256 MiB pool | 10,000,000 |
//!
//! Each figure is the best of three runs, from a new session to the last row. `decode` is plain
//! DataFusion reading in full the data files that the window adds or removes.
//! `cargo test --bench workloads` runs every scenario at a tiny size.

mod follower;
mod formats;
mod measure;
#[path = "../../tests/support/mod.rs"]
mod support;
mod tables;

use std::process::ExitCode;
use std::time::Duration;

use self::measure::{Query, print_heading};
use self::support::Mode::{CopyOnWrite, MergeOnRead};
use self::tables::Workload;

const SCENARIOS: [&str; 7] =
    ["workloads", "remote", "pushdown", "growth", "follower", "formats", "memory"];
const FEWEST_ROWS: usize = 10_000;

#[tokio::main]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let is_timed = arguments.iter().any(|argument| argument == "--bench");
    let mut rows = (!is_timed).then_some(FEWEST_ROWS);
    let mut chosen = Vec::new();
    for argument in arguments.iter().filter(|argument| !argument.starts_with('-')) {
        match argument.replace(['_', ','], "").parse::<usize>() {
            Ok(count) if count >= FEWEST_ROWS => rows = Some(count / 1000 * 1000),
            _ if SCENARIOS.contains(&argument.as_str()) => chosen.push(argument.as_str()),
            _ => {
                eprintln!(
                    "`{argument}` is not one of {SCENARIOS:?}, nor {FEWEST_ROWS} or more rows"
                );
                return ExitCode::FAILURE;
            }
        }
    }
    if chosen.is_empty() {
        chosen.extend(if is_timed { &SCENARIOS[..1] } else { &SCENARIOS });
    }
    for scenario in chosen {
        let rows = rows.unwrap_or(if scenario == "memory" { 10_000_000 } else { 1_000_000 });
        print_heading(&format!("{scenario}, {rows} rows"));
        match scenario {
            "workloads" => workloads(rows, None).await,
            "remote" => workloads(rows, Some(Duration::from_millis(30))).await,
            "pushdown" => pushdown(rows).await,
            "growth" => growth(rows).await,
            "follower" => follower::report(rows).await,
            "formats" => formats::run(rows).await,
            _ => memory(rows).await,
        }
    }
    ExitCode::SUCCESS
}

/// 1,000 commits, or fewer on a table of under a million rows.
fn commits(rows: usize) -> usize {
    (rows / 1000).min(1000)
}

async fn workloads(rows: usize, latency: Option<Duration>) {
    let report = async |workload: &Workload, options: &str, name: &str| {
        Query::of(workload).with_options(options).with_latency(latency).report(name).await;
    };
    report(&tables::append(rows), "", "append").await;
    report(&tables::scattered(2, CopyOnWrite, rows, 8), "", "copy_on_write").await;
    report(&tables::scattered(3, CopyOnWrite, rows, 8), "", "copy_on_write_v3").await;
    report(&tables::point(rows, true), "", "point_update").await;
    report(&tables::point(rows, false), "", "point_delete").await;
    report(&tables::reordered(rows, true), "", "merge").await;
    report(&tables::reordered(rows, false), "", "compaction").await;
    report(&tables::scattered(2, MergeOnRead, rows, 8), "", "position_deletes").await;
    report(&tables::eight_events(rows), "", "eight_events").await;
    let upserts = tables::upserts(rows, commits(rows) / 5);
    report(&upserts, "", "upserts").await;
    report(&upserts, "deletes => 'keys'", "upserts, keys only").await;
    report(&tables::small_commits(commits(rows)), "", "small_commits").await;
}

async fn pushdown(rows: usize) {
    let append = tables::append(rows);
    let whole = Query::of(&append).report("append").await;
    let first = rows + rows / 3;
    let range = format!("id >= {first} AND id < {}", first + rows / 100);
    let narrow = Query::of(&append).narrowed("id, amount", &range, rows / 100);
    let narrow = narrow.report("append, 2 columns and 1% of ids").await;
    let share = narrow.metric("bytes_read") as f64 / whole.metric("bytes_read") as f64;
    println!("  reads {:.2}% of the bytes", share * 100.0);

    let rewrite = tables::scattered(2, CopyOnWrite, rows, 8);
    let whole = Query::of(&rewrite).report("copy_on_write").await;
    let narrow = Query::of(&rewrite).with_options("columns => 'id, amount'");
    let narrow = narrow.report("copy_on_write, 2 columns").await;
    println!("  is {:.1} times as fast", whole.seconds / narrow.seconds);
}

async fn growth(rows: usize) {
    tenfold("rows rewritten", rows, |rows| tables::scattered(2, CopyOnWrite, rows, 8)).await;
    let of_files = |files| tables::scattered(2, CopyOnWrite, files * 1000, files);
    tenfold("files rewritten", rows / 1000, of_files).await;
    tenfold("small commits", commits(rows), tables::small_commits).await;
    tenfold("commits of upserts", commits(rows), |commits| tables::upserts(rows, commits)).await;
    tenfold("commits of hot keys", commits(rows), tables::hot_keys).await;
    tenfold("commits of position deletes", commits(rows), tables::position_catch_up).await;
    tenfold("files, one small commit", rows / 10, tables::one_commit_among).await;
}

/// Times a workload at a tenth of `size`, and at `size`.
async fn tenfold(what: &str, size: usize, workload: impl Fn(usize) -> Workload) {
    let mut seconds = Vec::new();
    for size in [size / 10, size] {
        seconds.push(Query::of(&workload(size)).report(&format!("{size} {what}")).await.seconds);
    }
    println!("  takes {:.1} times as long", seconds[1] / seconds[0]);
}

async fn memory(rows: usize) {
    const POOL_BYTES: usize = 256 << 20;
    let limited = async |workload: Workload, options: &str, name: &str| {
        Query::of(&workload).with_options(options).with_pool(POOL_BYTES).report(name).await;
    };
    limited(tables::update_all(rows), "key => 'id'", "every row updated, paired").await;
    limited(tables::shuffle(rows), "", "every row shuffled").await;
    limited(tables::many_keys(rows), "", &format!("{} equality keys", 2 * rows)).await;
}
