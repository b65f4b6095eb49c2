//! Random queries over two tables with random histories.
//!
//! A replica that goes from point to point, in any direction, must hold each row that is deleted, to
//! the last bit. It must equal a first load of the view, and what DataFusion computes for the query.

use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    ChangeFeed, ChangesOptions, Cursor, FeedEvent, TableSource, register_table,
};
use futures::TryStreamExt;
use itertools::Itertools;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::history::{Domain, History};
use crate::harness::{config, rows, seeds, session_with};
use crate::support::lines;

const QUERIES_PER_HISTORY: usize = 3;
const POINTS: usize = 4;

/// A query of the columns `k` and `n` (integers), `s` (text) and `x` (a double). Only `x` may depend
/// on how ties are broken or floats are added, and nothing depends on it.
fn query(rng: &mut StdRng, depth: usize) -> String {
    let pick = |rng: &mut StdRng, choices: &[&str]| (*choices.choose(rng).unwrap()).to_owned();
    if depth == 0 {
        let columns = [
            "id % 7 AS k, CAST(amount AS bigint) AS n, country AS s, score AS x",
            "CAST(amount AS bigint) AS k, id AS n, name AS s, id / 7.0e0 AS x",
            "id AS k, CAST(place.zip AS bigint) AS n, country AS s, 1e9 / (id + 3) AS x",
        ];
        return format!(
            "SELECT {} FROM {}",
            pick(rng, &columns),
            pick(rng, &["TABLE_A", "TABLE_B"])
        );
    }
    let on = [
        "l.k = r.k",
        "l.k = r.n AND l.s = r.s",
        "(l.s IS NOT DISTINCT FROM r.s) AND l.k = r.k + 1",
        "l.k = r.k AND l.n < r.n",
    ];
    let operators = [
        "SELECT * FROM LEFT l WHERE s <> 'SE' OR n > 1",
        "SELECT n % 3 AS k, k AS n, s, x FROM LEFT l",
        "SELECT unnest(range(k % 3)) AS k, n, s, x FROM LEFT l",
        "SELECT * FROM LEFT l UNION ALL SELECT * FROM RIGHT r",
        "SELECT k, n, s, 0.5e0 AS x FROM (SELECT k, n, s FROM LEFT l SET SELECT k, n, s FROM RIGHT r)",
        "SELECT l.k, r.n, coalesce(l.s, r.s) AS s, r.x FROM LEFT l SIDE JOIN RIGHT r ON MATCH",
        "SELECT r.k, l.n, r.s, l.x FROM LEFT l SIDE JOIN RIGHT r ON MATCH",
        "SELECT * FROM LEFT l WHERE MAYBE EXISTS (SELECT 1 FROM RIGHT r WHERE MATCH)",
        "SELECT * FROM LEFT l WHERE n MAYBE IN (SELECT k FROM RIGHT r WHERE s = 'SE')",
        "SELECT k, (SELECT count(*) FROM RIGHT r WHERE r.k = l.k) AS n, s, x FROM LEFT l",
        "SELECT k, n + (SELECT min(n) FROM RIGHT r) AS n, s, x FROM LEFT l",
        "SELECT k, sum(n) AS n, max(s) AS s, sum(x) AS x FROM LEFT l GROUP BY k",
        "SELECT count(*) AS k, min(n) AS n, s, max(x) AS x FROM LEFT l GROUP BY s HAVING count(k) > 1",
        "SELECT k, count(n) FILTER (WHERE n > 1) AS n, s, avg(x) AS x FROM LEFT l GROUP BY k, s",
        "SELECT count(*) AS k, max(n) AS n, min(s) AS s, avg(x) AS x FROM LEFT l",
        "SELECT k, count(DISTINCT n) AS n, left(string_agg(s, '' ORDER BY s), 9) AS s, stddev(x) AS x FROM LEFT l GROUP BY k",
        "SELECT k, sum(n) AS n, s, first_value(x) AS x FROM LEFT l GROUP BY ROLLUP (k, s)",
        "SELECT k, max(n) AS n, s, sum(x) AS x FROM LEFT l GROUP BY GROUPING SETS ((k, s), (s), (), ())",
        "SELECT k, min(n) AS n, s, min(x) AS x FROM LEFT l GROUP BY k, ROLLUP (s)",
        "SELECT k, n, s, x FROM (SELECT *, row_number() OVER (PARTITION BY s ORDER BY n DESC, k) AS p FROM LEFT l) WHERE p = 1",
        "SELECT k, n, s, x FROM (SELECT *, row_number() OVER (ORDER BY s NULLS FIRST, n, k) AS p FROM LEFT l) WHERE p <= 1",
        "SELECT k, n + CAST(p AS bigint) AS n, s, x FROM (SELECT *, row_number() OVER (PARTITION BY s ORDER BY n DESC, k) AS p FROM LEFT l) WHERE p <= 2",
        "SELECT k, n, s, x FROM (SELECT *, row_number() OVER (ORDER BY s, n, k) AS p FROM LEFT l) WHERE p > 1 AND p < 4",
        "SELECT k, n + CAST(p AS bigint) AS n, s, x FROM (SELECT *, rank() OVER (PARTITION BY s ORDER BY n DESC, k) AS p FROM LEFT l) WHERE p <= 2",
        "SELECT k, n, s, x FROM (SELECT *, rank() OVER (ORDER BY k % 3 NULLS LAST) AS p FROM LEFT l) WHERE p < 4",
        "SELECT k, n, s, x FROM (SELECT *, dense_rank() OVER (PARTITION BY k, s ORDER BY n NULLS FIRST) AS p FROM LEFT l) WHERE p = 1",
        "SELECT count(DISTINCT k) AS k, sum(DISTINCT n) FILTER (WHERE k > 1) + count(*) AS n, s, sum(x) AS x FROM LEFT l GROUP BY s",
        "SELECT count(DISTINCT s) AS k, count(DISTINCT n) AS n, min(s) AS s, max(x) AS x FROM LEFT l",
        "SELECT l.k, sum(l.n * r.n) AS n, max(r.s) AS s, avg(r.x) AS x FROM LEFT l left JOIN RIGHT r ON MATCH GROUP BY 1",
        "SELECT count(r.k) AS k, l.n % 3 AS n, l.s, min(r.x) AS x FROM LEFT l left JOIN RIGHT r ON MATCH GROUP BY 2, 3",
        "SELECT l.k, r.n, r.s, l.x FROM LEFT l SIDE JOIN (SELECT k, sum(n) AS n, min(s) AS s FROM RIGHT r GROUP BY k) r ON l.k = r.k",
        "SELECT k, sum(n) AS n, max(s) AS s, 0.5e0 AS x FROM (SELECT k, s, max(n) AS n FROM LEFT l GROUP BY k, s) GROUP BY k",
        "SELECT k, last_value(n + k ORDER BY s DESC, n) AS n, min(s) AS s, max(x) AS x FROM LEFT l GROUP BY k",
        "SELECT DISTINCT ON (k) k, n, s, x FROM LEFT l ORDER BY k, n DESC, s",
        "SELECT k, CAST(row_number() OVER (PARTITION BY s ORDER BY k) AS bigint) AS n, s, x FROM LEFT l",
        "SELECT k, sum(n) OVER (PARTITION BY s ORDER BY k) AS n, s, sum(x) OVER (PARTITION BY s ORDER BY k) AS x FROM LEFT l",
        "SELECT CAST(rank() OVER (ORDER BY k) AS bigint) AS k, n, s, lag(x) OVER (PARTITION BY n) AS x FROM LEFT l",
        "SELECT * FROM LEFT l ORDER BY n DESC, k, s LIMIT 2 OFFSET 1",
    ];
    let mut operator = pick(rng, &operators)
        .replace("MATCH", &pick(rng, &on))
        .replace("MAYBE", &pick(rng, &["", "NOT"]))
        .replace(" SET ", &pick(rng, &[" UNION ", " EXCEPT ", " INTERSECT ", " EXCEPT ALL "]));
    for (name, depth) in [("LEFT", depth - 1), ("RIGHT", rng.random_range(0..depth))] {
        operator = operator.replace(
            &format!("{name} {}", name[..1].to_lowercase()),
            &format!("({}) {}", query(rng, depth), name[..1].to_lowercase()),
        );
    }
    operator.replace("SIDE", &pick(rng, &["inner", "left", "right", "full"]))
}

struct Trial {
    rng: StdRng,
    histories: [History; 2],
    ctx: SessionContext,
}

impl Trial {
    async fn new(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let histories = [12, 8].map(|rows| History::random(&mut rng, Domain { rows }, 10));
        let config = config().with_batch_size(*[3, 8192].choose(&mut rng).unwrap());
        let ctx =
            session_with(config.with_target_partitions(rng.random_range(1..4)), Default::default());
        for (name, history) in ["a", "b"].into_iter().zip(&histories) {
            register_table(&ctx, name, TableSource::path(history.table.path())).await.unwrap();
        }
        Trial { rng, histories, ctx }
    }

    fn point(&mut self) -> [i64; 2] {
        let ids = self
            .histories
            .each_ref()
            .map(|history| history.snapshots.keys().copied().sorted().collect_vec());
        ids.map(|ids| *ids.choose(&mut self.rng).unwrap())
    }

    fn view(&self, query: &str) -> TableSource {
        let tables = ["a", "b"]
            .into_iter()
            .zip(self.histories.iter().map(|history| TableSource::path(history.table.path())));
        TableSource::query(query.replace("TABLE_A", "a").replace("TABLE_B", "b"), tables)
    }

    /// The deleted rows and the inserted ones, and the next cursor.
    async fn step(
        &self,
        view: &TableSource,
        cursor: Option<Cursor>,
        to: &str,
    ) -> (Vec<String>, Vec<String>, Option<Cursor>) {
        let feed = ChangeFeed::new(view.clone(), ChangesOptions::new()).with_to(to);
        let mut events =
            cursor.clone().into_iter().fold(feed, ChangeFeed::with_cursor).stream(&self.ctx);
        let (mut deletes, mut inserts, mut next) = (Vec::new(), Vec::new(), cursor);
        while let Some(event) = events.try_next().await.unwrap() {
            match event {
                FeedEvent::Rows(batch) => {
                    for line in lines(&[batch.project(&[4, 0, 1, 2, 3]).unwrap()]) {
                        let (label, row) = line.split_once(' ').unwrap();
                        assert!(label == "INSERT" || inserts.is_empty(), "a delete came late");
                        if label == "INSERT" { &mut inserts } else { &mut deletes }
                            .push(row.to_owned());
                    }
                }
                FeedEvent::End(cursor) => next = Some(cursor),
                _ => {}
            }
        }
        (deletes, inserts, next)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_of_any_query_stays_exact() {
    for seed in seeds(0..4) {
        let mut trial = Trial::new(seed).await;
        for _ in 0..QUERIES_PER_HISTORY {
            let depth = trial.rng.random_range(1..4);
            let query = query(&mut trial.rng, depth);
            eprintln!("{query}");
            let (view, mut replica, mut cursor) = (trial.view(&query), Vec::new(), None);
            #[cfg(feature = "sqlite")]
            let folder = tempfile::tempdir().unwrap();
            for number in 1..=POINTS {
                let [a, b] = trial.point();
                let to = format!("a={a}, b={b}");
                let (deletes, inserts, next) = trial.step(&view, cursor, &to).await;
                assert_eq!(deletes.iter().find(|row| inserts.contains(row)), None);
                for row in &deletes {
                    let held = replica.iter().position(|held| held == row);
                    replica
                        .swap_remove(held.unwrap_or_else(|| panic!("`{row}` was never inserted")));
                }
                replica.extend(inserts.iter().cloned());
                cursor = next;

                let plain = query
                    .replace("TABLE_A", &format!("table_at('a', {a})"))
                    .replace("TABLE_B", &format!("table_at('b', {b})"));
                let without_x = replica.iter().map(|row| row.rsplit_once(' ').unwrap().0).sorted();
                assert_eq!(
                    without_x.collect_vec(),
                    rows(&trial.ctx, &format!("SELECT k, n, s FROM ({plain})")).await
                );
                if number == POINTS {
                    let loaded = trial.step(&view, None, &to).await.1;
                    assert_eq!(
                        replica.iter().sorted().collect_vec(),
                        loaded.iter().sorted().collect_vec()
                    );
                }

                // With stored state, the step has the same rows. A reload would have more.
                #[cfg(feature = "sqlite")]
                {
                    use datafusion_iceberg_changes::{Database, TableSync};
                    let database =
                        Database::new(&format!("sqlite:///{}/v.db", folder.path().display()))
                            .unwrap();
                    let sync = || TableSync::new(view.clone(), &database).with_into("v");
                    let report = sync().with_to(to.as_str()).run(&trial.ctx).await.unwrap();
                    assert_eq!(report.rows as usize, deletes.len() + inserts.len());
                    if number == POINTS {
                        let found = sync().verify(&trial.ctx).await.unwrap();
                        assert!(found.is_equal(), "{found:?}");
                    }
                }
            }
        }
    }
}
