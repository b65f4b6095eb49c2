//! History, time travel, joins and live queries, against the states of the model.

use std::time::Duration;

use datafusion_iceberg_changes::{Shape, sql};
use futures::TryStreamExt;
use itertools::Itertools;
use rand::Rng;
use rand::seq::IndexedRandom;

use super::Trial;
use super::model::{Pairing, Row, minus, project, rows_of, same_rows};
use crate::harness::seeds;

fn with(row: &Row, column: &str, value: impl ToString) -> Row {
    row.clone().into_iter().chain([(column.to_owned(), value.to_string())]).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn history_has_each_version_from_its_insert_to_its_delete() {
    for seed in seeds(700..706) {
        let mut trial = Trial::new(seed);
        for _ in 0..3 {
            let mut query = trial.watching();
            query.options = query.options.clone().with_key([query.columns[0]]);
            let (steps, mut open, mut expected) = (query.steps(&trial.history), vec![], vec![]);
            if let Some(from) = query.from {
                let rows = trial.history.snapshots[&from].rows.iter();
                let rows = rows.filter(|row| query.filter.as_ref().is_none_or(|f| f.is_true(row)));
                open.extend(rows.map(|row| (project(row, &query.columns), from)));
            }
            for step in &steps {
                for deleted in minus(&step.before, &step.after) {
                    let oldest = open.iter().position(|(row, _)| *row == deleted).unwrap();
                    let row = with(&deleted, "_from_snapshot_id", open.remove(oldest).1);
                    expected.push(with(
                        &with(&row, "_to_snapshot_id", step.head),
                        "_is_current",
                        false,
                    ));
                }
                open.extend(
                    minus(&step.after, &step.before).into_iter().map(|row| (row, step.head)),
                );
            }
            let current = open.iter().map(|(row, id)| with(row, "_from_snapshot_id", id));
            expected.extend(current.map(|row| with(&row, "_is_current", true)));
            if trial.rng.random() {
                let conjunct = query.predicates(&trial.history, None).any(&mut trial.rng);
                expected.retain(|row| conjunct.is_true(row));
                query.conjuncts.push(conjunct);
            }
            let added = ["_from_snapshot_id", "_to_snapshot_id", "_is_current"];
            query.select = query.columns.iter().chain(&added).map(ToString::to_string).collect();
            let sql = query.sql(&trial.history).replace("FROM changes(", "FROM history(");
            trial.ensure(&sql, same_rows(&expected, &rows_of(&trial.run(&sql).await.batches)));
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn time_travel_gives_each_state() {
    for seed in seeds(720..723) {
        let trial = Trial::new(seed);
        let path = trial.history.table.path();
        for (at, id) in trial.history.table.snapshot_ids().into_iter().enumerate() {
            let sql = match at % 2 {
                0 => format!("SELECT * FROM table_at('{path}', {id})"),
                _ => format!("SELECT * FROM '{path}' FOR VERSION AS OF {id}"),
            };
            let state = &trial.history.snapshots[&id];
            let expected = state.rows.iter().map(|row| project(row, state.columns)).collect_vec();
            trial.ensure(&sql, same_rows(&expected, &rows_of(&trial.run(&sql).await.batches)));
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn paired_apply_order_needs_no_sort() {
    for seed in seeds(740..745) {
        let mut trial = Trial::new(seed);
        let mut query = trial.watching();
        query.options = query.options.clone().with_key([query.columns[0]]);
        query.pairing = Pairing::Key(vec![query.columns[0]]);
        let order = "ORDER BY _change_ordinal, _change_type IN ('INSERT', 'UPDATE_AFTER')";
        let sql = format!("{} {order}", query.sql(&trial.history));
        let outcome = trial.run(&sql).await;
        let rows = rows_of(&outcome.batches);
        trial.ensure(&sql, same_rows(&query.expected(&trial.history).unwrap(), &rows));
        let place = |row: &Row| {
            let is_added = ["INSERT", "UPDATE_AFTER"].contains(&row["_change_type"].as_str());
            (row["_change_ordinal"].parse::<i32>().unwrap(), is_added)
        };
        assert!(rows.iter().map(place).is_sorted(), "{sql}");
        assert!(!outcome.explain().contains("SortExec"), "{sql}\n{}", outcome.explain());
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn dynamic_filters_change_no_row() {
    let mut filtered = 0;
    for seed in seeds(760..765) {
        let mut trial = Trial::new(seed);
        trial.run("SET datafusion.optimizer.join_reordering = false").await;
        if trial.rng.random() {
            trial.run("SET datafusion.optimizer.hash_join_single_partition_threshold = 0").await;
        }
        for _ in 0..3 {
            let query = trial.watching().shaped(&mut trial.rng, &trial.history);
            let Some(rows) = query.expected(&trial.history) else { continue };
            let keys =
                query.columns.iter().filter(|name| ["id", "country", "amount"].contains(name));
            let Some(column) = keys.collect_vec().choose(&mut trial.rng).map(|name| **name) else {
                continue;
            };
            if query.options.shape == Shape::Events {
                continue;
            }
            let (feed, value) =
                (query.sql(&trial.history), trial.history.domain.value(&mut trial.rng, column));
            let literal = if column == "country" { format!("'{value}'") } else { value.clone() };
            let join = format!(
                "SELECT f.* FROM (VALUES ({literal}), (NULL)) k(v) JOIN ({feed}) f ON k.v IS NOT DISTINCT FROM f.{column}"
            );
            let outcome = trial.run(&join).await;
            filtered += usize::from(outcome.explain().contains("dynamic_filters=1"));
            let matching = rows.iter().filter(|row| row.get(column).is_none_or(|v| *v == value));
            trial.ensure(
                &join,
                same_rows(&matching.cloned().collect_vec(), &rows_of(&outcome.batches)),
            );

            let sorted = format!("SELECT {column} FROM ({feed}) ORDER BY 1 DESC");
            let mut all = rows_of(&trial.run(&sorted).await.batches);
            all.truncate(3);
            assert_eq!(
                rows_of(&trial.run(&format!("{sorted} LIMIT 3")).await.batches),
                all,
                "{sorted}"
            );
        }
    }
    assert!(filtered > 0, "no join gave its feed a filter");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_live_query_starts_with_the_rows_of_a_bounded_one() {
    for seed in seeds(780..786) {
        let mut trial = Trial::new(seed);
        for _ in 0..4 {
            let query = trial.any_query();
            let Some(expected) = query.expected(&trial.history).filter(|_| query.to.is_none())
            else {
                continue;
            };
            let bounded = query.sql(&trial.history);
            // A join for a subquery may have to wait for the end.
            if bounded.matches("SELECT").count() > 1 {
                continue;
            }
            let from = query.from.map_or("NULL".to_owned(), |id| id.to_string());
            let live = bounded
                .replace(&format!("', {from}, NULL"), &format!("', {from}, NULL, follow => true"));
            let mut stream = sql(&trial.ctx, &live).await.unwrap().execute_stream().await.unwrap();
            let mut rows = Vec::new();
            while rows.len() < expected.len() {
                let batch = tokio::time::timeout(Duration::from_secs(120), stream.try_next()).await;
                rows.extend(rows_of(&[batch.expect(&live).expect(&live).expect(&live)]));
            }
            trial.ensure(&live, same_rows(&expected, &rows));
        }
    }
}
