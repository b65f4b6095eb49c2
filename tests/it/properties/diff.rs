//! `diff()` of two random tables, of two states of one, and of a view.

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionConfig;
use datafusion_iceberg_changes::{ChangesOptions, Shape, Steps, TableSource, register_table};
use itertools::Itertools;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::Trial;
use super::history::{Domain, History};
use super::model::{Pairing, project, rows_of, same_rows};
use super::query::{Query, Step};
use crate::harness::{Outcome, seeds, session_with};

impl Trial {
    /// Registers its own table as `own` and as the view `seen`, and `other` under that name.
    async fn with_sides(self, other: &History) -> Self {
        for (name, history) in [("own", &self.history), ("other", other)] {
            register_table(&self.ctx, name, TableSource::path(history.table.path())).await.unwrap();
        }
        self.run("CREATE VIEW seen AS SELECT * FROM own").await;
        self
    }

    /// Compares a random state of `a` with one of its own table.
    async fn check_diff(&mut self, a: &str, other: &History) -> Outcome {
        let (rng, own) = (&mut self.rng, &self.history);
        let old = if a == "other" { other } else { own };
        let mut query = Query::window(rng, own);
        let from = *old.table.snapshot_ids().choose(rng).unwrap();
        let to = query.to.or(own.table.head()).unwrap();
        query.columns.retain(|name| old.snapshots[&from].columns.contains(name));
        query.options = query.options.with_columns(query.columns.clone());
        let mut query = query.watching(rng, own).shaped(rng, own);
        if query.pairing == Pairing::RowId {
            (query.pairing, query.options.updates) = (Pairing::None, None);
        }
        let query = query.narrowed(rng, own);

        let state = |history: &History, id| {
            let rows = history.snapshots[&id].rows.iter();
            let rows = rows.filter(|row| query.filter.as_ref().is_none_or(|f| f.is_true(row)));
            rows.map(|row| project(row, &query.columns)).collect_vec()
        };
        let step = Step { head: to, before: state(old, from), after: state(own, to) };
        let expected = query.expected_of(vec![step], own).unwrap();
        let options: ChangesOptions =
            query.options.clone().with_net(false).with_steps(Steps::Commits);
        let (events, to) = (options.shape == Shape::Events, query.to.map(|id| id.to_string()));
        let to = to.as_deref().unwrap_or("NULL");
        let sql =
            query.sql_on(&format!("diff({a}, own, {from}, {to}, events => {events}, {options})"));
        let outcome = self.run(&sql).await;
        self.ensure(&sql, same_rows(&expected, &rows_of(&outcome.batches)));
        outcome
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_diff_is_the_difference_of_two_states() {
    for seed in seeds(900..910) {
        let mut trial = Trial::new(seed);
        let other = History::random(&mut trial.rng, trial.history.domain, 5);
        let mut trial = trial.with_sides(&other).await;
        for a in ["other", "own", "seen"].repeat(3) {
            trial.check_diff(a, &other).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn sides_that_do_not_fit_in_memory_are_read_twice() {
    let mut spills = 0;
    for seed in seeds(920..923) {
        let mut rng = StdRng::seed_from_u64(seed);
        let [history, other] = [5, 1].map(|n| History::random(&mut rng, Domain { rows: 3000 }, n));
        let config = SessionConfig::new().with_batch_size(rng.random_range(100..200));
        let ctx = session_with(config, RuntimeEnvBuilder::new().with_memory_limit(2 << 20, 1.0));
        let mut trial = Trial { rng, history, ctx }.with_sides(&other).await;
        for a in ["other", "seen"].repeat(2) {
            spills += trial.check_diff(a, &other).await.metric("spill_count");
        }
    }
    assert!(spills > 0, "the pool is too large to test a second reading");
}
