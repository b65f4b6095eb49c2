//! Random queries on random histories give exactly what an in-memory model says, as multisets.
//!
//! The model takes differences of whole states, so a row that did not change is an error too.

mod diff;
mod follower;
mod history;
mod model;
mod predicate;
mod query;
mod versions;
mod views;

use std::sync::{Arc, Mutex};

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_iceberg_changes::{ChangesTableProvider, Dialect, Shape, TableSource};
use itertools::Itertools;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use self::history::{Domain, History};
use self::model::{Pairing, Row, minus, project, rows_of, same_rows};
use self::query::Query;
use crate::embedding::{Wrapping, wrapping_session};
use crate::harness::{Outcome, register_on_scan, seeds, session_with, try_run};

/// A history, and a session to query it in.
struct Trial {
    rng: StdRng,
    history: History,
    ctx: SessionContext,
}

impl Trial {
    fn new(seed: u64) -> Self {
        Self::with_statistics(seed, None)
    }

    fn with_statistics(seed: u64, wrong_statistics: Option<u64>) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let domain = Domain { rows: *[8, 8, 40].choose(&mut rng).unwrap() };
        let history = History::with_statistics(&mut rng, domain, 9, wrong_statistics);
        let config = SessionConfig::new()
            .with_batch_size(*[1, 3, 16, 8192].choose(&mut rng).unwrap())
            .with_target_partitions(*[1, 2, 5].choose(&mut rng).unwrap());
        Trial { rng, history, ctx: session_with(config, RuntimeEnvBuilder::new()) }
    }

    fn watching(&mut self) -> Query {
        Query::window(&mut self.rng, &self.history).watching(&mut self.rng, &self.history)
    }

    fn any_query(&mut self) -> Query {
        self.watching().shaped(&mut self.rng, &self.history).narrowed(&mut self.rng, &self.history)
    }

    async fn run(&self, sql: &str) -> Outcome {
        self.ensure(sql, try_run(&self.ctx, sql).await.map_err(|error| error.to_string()))
    }

    fn ensure<T>(&self, sql: &str, result: Result<T, String>) -> T {
        result.unwrap_or_else(|problem| {
            let config = self.ctx.copied_config();
            let (batch_size, partitions) = (config.batch_size(), config.target_partitions());
            let log = self.history.log.join("\n");
            panic!("{log}\nbatches of {batch_size}, {partitions} partitions\n{sql}\n{problem}")
        })
    }

    async fn check(&self, query: &Query) -> Outcome {
        let Some(expected) = query.expected(&self.history) else {
            return self.check_open_pairing(query.clone()).await;
        };
        let sql = query.sql(&self.history);
        let outcome = self.run(&sql).await;
        self.ensure(&sql, same_rows(&expected, &rows_of(&outcome.batches)));
        outcome
    }

    /// Whichever rows pair by id, the old and new rows are those of the unpaired feed.
    async fn check_open_pairing(&self, mut query: Query) -> Outcome {
        query.options = query.options.with_shape(Shape::Rows).with_dialect(Dialect::Iceberg);
        query.options.updates = Some(true);
        query.pairing = Pairing::None;
        query.conjuncts.clear();
        let selected = ["_change_type", "_change_ordinal"].iter().chain(&query.columns);
        query.select = selected.map(ToString::to_string).collect();
        let sql = query.sql(&self.history);
        let outcome = self.run(&sql).await;
        let mut rows = rows_of(&outcome.batches);
        for label in rows.iter_mut().filter_map(|row| row.get_mut("_change_type")) {
            *label = label.replace("UPDATE_BEFORE", "DELETE").replace("UPDATE_AFTER", "INSERT");
        }
        self.ensure(&sql, same_rows(&query.expected(&self.history).unwrap(), &rows));
        outcome
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn any_query_gives_the_difference_of_states() {
    for seed in seeds(0..24) {
        let mut trial = Trial::new(seed);
        for _ in 0..12 {
            let query = trial.any_query();
            trial.check(&query).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn wrong_statistics_change_no_row_without_a_filter() {
    for seed in seeds(600..610) {
        let mut trial = Trial::with_statistics(seed, Some(seed));
        for _ in 0..5 {
            let mut query = trial.watching().shaped(&mut trial.rng, &trial.history);
            (query.filter, query.options.filter) = (None, None);
            let rows = trial.check(&query).await.row_count();
            if query.expected(&trial.history).is_some() {
                let count = format!("SELECT count(*) FROM ({})", query.sql(&trial.history));
                assert_eq!(trial.run(&count).await.rows(), [rows.to_string()], "{count}");
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_small_memory_pool_changes_no_row() {
    let mut spills = 0;
    for seed in seeds(100..104) {
        let mut rng = StdRng::seed_from_u64(seed);
        let history = History::random(&mut rng, Domain { rows: 3000 }, 5);
        let config = SessionConfig::new().with_batch_size(128).with_target_partitions(2);
        let ctx = session_with(config, RuntimeEnvBuilder::new().with_memory_limit(1 << 20, 1.0));
        let mut trial = Trial { rng, history, ctx };
        for _ in 0..5 {
            let query = trial.any_query();
            spills += trial.check(&query).await.metric("spill_count");
        }
    }
    assert!(spills > 0, "the pool is too large to test spilling");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn apply_order_needs_no_sort() {
    for seed in seeds(200..208) {
        let mut trial = Trial::new(seed);
        for _ in 0..3 {
            let query = trial.watching();
            let sql =
                format!("{} ORDER BY _change_ordinal, _change_type", query.sql(&trial.history));
            let outcome = trial.run(&sql).await;
            let rows = rows_of(&outcome.batches);
            trial.ensure(&sql, same_rows(&query.expected(&trial.history).unwrap(), &rows));
            let ordinal = |row: &Row| row["_change_ordinal"].parse::<i32>().unwrap();
            assert!(
                rows.iter().map(|row| (ordinal(row), &row["_change_type"])).is_sorted(),
                "{sql}"
            );
            assert!(!outcome.explain().contains("SortExec"), "{sql}\n{}", outcome.explain());
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn any_query_gives_the_same_behind_a_wrapper() {
    for seed in seeds(500..506) {
        let ctx = wrapping_session(Wrapping::ALL[seed as usize % Wrapping::ALL.len()]);
        let mut trial = Trial { ctx, ..Trial::new(seed) };
        for _ in 0..12 {
            let query = trial.any_query();
            trial.check(&query).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_provider_alone_keeps_unjudged_deletes() {
    for seed in seeds(300..308) {
        let mut trial = Trial::new(seed);
        for _ in 0..5 {
            let mut query = trial.watching().shaped(&mut trial.rng, &trial.history);
            let parent = (query.options.shape == Shape::Events).then_some("before");
            let comparison = query.predicates(&trial.history, parent).comparison(&mut trial.rng);
            query.conjuncts.push(comparison);
            let Some(expected) = query.expected(&trial.history) else { continue };

            let ctx = SessionContext::new_with_config(trial.ctx.copied_config());
            let (state, source) = (ctx.state(), TableSource::path(trial.history.table.path()));
            let options = query.options.clone();
            let feed = ChangesTableProvider::try_new(&state, source, query.from, query.to, options);
            ctx.register_table("feed", Arc::new(feed.await.unwrap().with_pushed_filters_only()))
                .unwrap();
            let batches = ctx.sql(&query.sql_on("feed")).await.unwrap().collect().await.unwrap();
            trial.ensure(&query.sql(&trial.history), same_rows(&expected, &rows_of(&batches)));
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn key_only_deletes_keep_a_replica_equal() {
    let mut key_only_rows = 0;
    for seed in seeds(400..416) {
        let mut trial = Trial::new(seed);
        for _ in 0..6 {
            let mut query = trial.watching().with_key_only_deletes();
            if trial.rng.random() {
                let conjunct = query.predicates(&trial.history, None).any(&mut trial.rng);
                query.conjuncts.push(conjunct);
            }
            let sql = query.sql(&trial.history);
            let rows = rows_of(&trial.run(&sql).await.batches);
            key_only_rows += rows.iter().filter(|row| row.contains_key("_delete_key")).count();
            trial.ensure(&sql, replay(&query, &trial.history, &rows));
        }
    }
    assert!(key_only_rows > 0, "no window had a key-only delete");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_commit_during_a_query_changes_no_row() {
    for seed in seeds(500..506) {
        let mut trial = Trial::new(seed);
        let mut query = trial.watching();
        while query.to.is_some() {
            query = trial.watching();
        }
        let (once, sql) = (query.expected(&trial.history).unwrap(), query.sql(&trial.history));
        let Trial { rng, history, ctx } = trial;
        let writer = Mutex::new((history, rng));
        register_on_scan(&ctx, move || {
            let (history, rng) = &mut *writer.lock().unwrap();
            history.edit(rng);
        });
        let twice = format!("{sql} UNION ALL SELECT q.* FROM ({sql}) q, on_scan UNION ALL {sql}");
        let batches = ctx.sql(&twice).await.unwrap().collect().await.unwrap();
        same_rows(&[&once[..], &once].concat(), &rows_of(&batches)).unwrap();
    }
}

/// Applies `feed` step by step to a replica of the rows that the query's `WHERE` holds for.
fn replay(query: &Query, history: &History, feed: &[Row]) -> Result<(), String> {
    let visible = |rows: &[Row]| {
        let passes = |row: &&Row| query.conjuncts.iter().all(|conjunct| conjunct.is_true(row));
        rows.iter().filter(passes).cloned().collect_vec()
    };
    for (ordinal, step) in query.steps(history).iter().enumerate() {
        let rows = feed.iter().filter(|row| row["_change_ordinal"] == ordinal.to_string());
        let (keys, whole): (Vec<_>, Vec<_>) = rows.partition(|row| row.contains_key("_delete_key"));
        let labelled = |label: &str| {
            let rows = whole.iter().filter(|row| row["_change_type"] == label);
            rows.map(|row| project(row, &query.columns)).collect_vec()
        };
        let in_step = |problem| format!("step {ordinal}: {problem}");
        let deleted = labelled("DELETE");
        same_rows(&[], &minus(&deleted, &step.before)).map_err(in_step)?;
        if keys.is_empty() && query.conjuncts.is_empty() && query.filter.is_none() {
            same_rows(&minus(&step.before, &step.after), &deleted).map_err(in_step)?;
        }
        let mut replica = minus(&visible(&step.before), &deleted);
        for row in keys {
            let key = row["_delete_key"].trim_matches(['[', ']']).split(", ").collect_vec();
            same_rows(&[project(row, &key)], &[project(row, &query.columns)]).map_err(in_step)?;
            replica.retain(|other| project(other, &key) != project(row, &key));
        }
        replica.extend(labelled("INSERT"));
        same_rows(&visible(&step.after), &replica).map_err(in_step)?;
    }
    Ok(())
}
