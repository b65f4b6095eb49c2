//! Random queries on a history, and the rows that each must give.

use datafusion_iceberg_changes::{ChangesOptions, Deletes, Dialect, Shape, Steps};
use itertools::Itertools;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::history::History;
use super::model::{Event, Pairing, ROW_ID, Row, events, project};
use super::predicate::{Literal, Predicate, Predicates};

#[derive(Clone, Debug)]
pub struct Query {
    pub from: Option<i64>,
    pub to: Option<i64>,
    pub options: ChangesOptions,
    pub pairing: Pairing,
    /// The table columns in the output.
    pub columns: Vec<&'static str>,
    pub filter: Option<Predicate>,
    pub select: Vec<String>,
    /// The conjuncts of the `WHERE`.
    pub conjuncts: Vec<Predicate>,
}

/// A step's head, and the watched rows of its two states.
pub struct Step {
    pub head: i64,
    pub before: Vec<Row>,
    pub after: Vec<Row>,
}

impl Query {
    /// Every column and row of a random window.
    pub fn window(rng: &mut StdRng, history: &History) -> Self {
        let (ids, main) = (history.table.snapshot_ids(), history.ancestry(history.table.head()));
        let (from, to) = loop {
            let from = rng.random_bool(0.75).then(|| *ids.choose(rng).unwrap());
            let to = rng.random_bool(0.5).then(|| *ids.choose(rng).unwrap());
            let on_main = |id: Option<i64>| main.iter().position(|other| Some(*other) == id);
            let reversed = matches!((on_main(from), on_main(to)), (Some(f), Some(t)) if f < t);
            let is_empty = from == to.or(history.table.head());
            if !reversed && (!is_empty || rng.random_bool(0.1)) {
                break (from, to);
            }
        };
        let columns = to.map_or(history.columns(), |to| history.snapshots[&to].columns).to_vec();
        let mut query = Query {
            from,
            to,
            options: ChangesOptions::new(),
            pairing: Pairing::None,
            columns,
            filter: None,
            select: Vec::new(),
            conjuncts: Vec::new(),
        };
        query.select = query.output();
        query
    }

    /// Draws `net`, `steps`, `filter` and `columns`.
    pub fn watching(mut self, rng: &mut StdRng, history: &History) -> Self {
        self.options.net = rng.random_bool(0.2);
        if rng.random_bool(0.2) {
            self.options.steps = Steps::Snapshots;
        }
        if rng.random_bool(0.3) {
            let filter = self.predicates(history, None).any(rng);
            self.options.filter = Some(filter.sql());
            self.filter = Some(filter);
        }
        if rng.random_bool(0.3) {
            let chosen = some_of(rng, &self.columns);
            self.columns.retain(|column| chosen.contains(column));
            self.options = self.options.with_columns(chosen);
        }
        self.select = self.output();
        self
    }

    /// Draws the pairing, the shape and the dialect.
    pub fn shaped(mut self, rng: &mut StdRng, history: &History) -> Self {
        let has_row_ids = history.table.version() >= 3;
        match rng.random_range(0..6) {
            0 => self.options.shape = Shape::Events,
            1 if history.table.version() >= 2 => self.options.dialect = Dialect::Spark,
            _ => {}
        }
        match rng.random_range(0..5) {
            0 | 1 => {
                let key = some_of(rng, &self.columns);
                let key = if rng.random() { key } else { self.columns[..1].to_vec() };
                self.options = self.options.with_key(key.clone());
                self.pairing = Pairing::Key(key);
            }
            2 if has_row_ids => {
                self.options.updates = Some(true);
                self.pairing = Pairing::RowId;
            }
            _ if has_row_ids && self.options.shape == Shape::Events => {
                self.pairing = Pairing::RowId
            }
            _ => {}
        }
        self.select = self.output();
        self
    }

    pub fn with_key_only_deletes(mut self) -> Self {
        self.options.deletes = Deletes::Keys;
        self.select = self.output();
        self
    }

    /// Draws a select list, and a `WHERE` on table and change columns.
    pub fn narrowed(mut self, rng: &mut StdRng, history: &History) -> Self {
        if rng.random() {
            self.select = some_of(rng, &self.select);
        }
        let events = self.options.shape == Shape::Events;
        for _ in 0..rng.random_range(0..3) {
            let parent = events.then(|| *["before", "after"].choose(rng).unwrap());
            let predicates = self.predicates(history, parent);
            let conjunct = match rng.random_range(0..10) {
                0 => predicates.subquery(rng),
                4 if events => {
                    let other = self.predicates(history, Some("after"));
                    Predicate::Or([predicates.any(rng), other.any(rng)].into())
                }
                1 | 2 => self.change_predicate(rng),
                3 => Predicate::Or([self.change_predicate(rng), predicates.any(rng)].into()),
                _ => predicates.any(rng),
            };
            self.conjuncts.push(conjunct);
        }
        self
    }

    pub fn predicates<'a>(&'a self, history: &History, parent: Option<&'a str>) -> Predicates<'a> {
        Predicates { domain: history.domain, columns: &self.columns, parent }
    }

    fn change_predicate(&self, rng: &mut StdRng) -> Predicate {
        let [label, step] = self.change_columns().map(str::to_owned);
        if rng.random() {
            let label_value = Literal::Text(self.labels().choose(rng).unwrap().to_string());
            Predicate::Compare(label, ["=", "<>"].choose(rng).unwrap(), label_value)
        } else {
            let number = Literal::Number(rng.random_range(0..5));
            Predicate::Compare(step, ["=", "<", ">="].choose(rng).unwrap(), number)
        }
    }

    /// The columns that give a row's label and its step.
    fn change_columns(&self) -> [&'static str; 2] {
        match (self.options.shape, self.options.dialect) {
            (Shape::Events, _) => ["op", "ordinal"],
            (_, Dialect::Spark) => ["_change_type", "_commit_version"],
            _ => ["_change_type", "_change_ordinal"],
        }
    }

    /// Of a delete, an insert, and an update's two rows.
    fn labels(&self) -> [&'static str; 4] {
        match (self.options.shape, self.options.dialect) {
            (Shape::Events, _) => ["delete", "insert", "update", "update"],
            (_, Dialect::Spark) => ["delete", "insert", "update_preimage", "update_postimage"],
            _ => ["DELETE", "INSERT", "UPDATE_BEFORE", "UPDATE_AFTER"],
        }
    }

    /// Expressions for all that the feed outputs, but the commit time.
    fn output(&self) -> Vec<String> {
        let mut output = self.change_columns().map(str::to_owned).to_vec();
        if self.options.shape == Shape::Events {
            let fields = ["before", "after"].into_iter().cartesian_product(&self.columns);
            output.extend(fields.map(|(parent, column)| format!("{parent}['{column}']")));
            output.push("snapshot".to_owned());
            return output;
        }
        output.extend(self.columns.iter().map(ToString::to_string));
        if self.options.dialect == Dialect::Iceberg {
            output.push("_commit_snapshot_id".to_owned());
        }
        if self.options.deletes == Deletes::Keys {
            output.push("_delete_key".to_owned());
        }
        output
    }

    pub fn sql(&self, history: &History) -> String {
        let function =
            if self.options.shape == Shape::Events { "change_events" } else { "changes" };
        let bound = |id: Option<i64>| id.map_or("NULL".to_owned(), |id| id.to_string());
        let table = format!("'{}'", history.table.path());
        let arguments = [table, bound(self.from), bound(self.to), self.options.to_string()];
        self.sql_on(&format!(
            "{function}({})",
            arguments.iter().filter(|a| !a.is_empty()).join(", ")
        ))
    }

    pub fn sql_on(&self, relation: &str) -> String {
        let select =
            self.select.iter().map(|column| format!("{column} AS \"{column}\"")).join(", ");
        let conjuncts = self.conjuncts.iter().map(|c| format!("({})", c.sql())).join(" AND ");
        let clause = if conjuncts.is_empty() { "" } else { " WHERE " };
        format!("SELECT {select} FROM {relation}{clause}{conjuncts}")
    }

    pub fn steps(&self, history: &History) -> Vec<Step> {
        let to = self.to.or(history.table.head());
        if self.from == to {
            return Vec::new();
        }
        let seen = history.ancestry(self.from);
        let mut heads =
            history.ancestry(to).into_iter().filter(|id| !seen.contains(id)).collect_vec();
        if self.options.steps == Steps::Commits {
            let children = heads.iter().map(|id| &history.snapshots[id]);
            let inside = children.filter(|child| child.shares_commit).map(|child| child.parent);
            let inside = inside.collect_vec();
            heads.retain(|id| !inside.contains(&Some(*id)));
        }
        if heads.is_empty() || self.options.net {
            heads = vec![to.unwrap()];
        }
        let mut watched = self.columns.clone();
        if self.pairing == Pairing::RowId {
            watched.push(ROW_ID);
        }
        let state = |id: Option<i64>| {
            let rows = id.iter().flat_map(|id| &history.snapshots[id].rows);
            let rows = rows.filter(|row| self.filter.as_ref().is_none_or(|f| f.is_true(row)));
            rows.map(|row| project(row, &watched)).collect_vec()
        };
        let snapshots = std::iter::once(self.from).chain(heads.into_iter().rev().map(Some));
        let steps = snapshots.tuple_windows();
        steps
            .map(|(base, head)| Step {
                head: head.unwrap(),
                before: state(base),
                after: state(head),
            })
            .collect()
    }

    /// The query's rows, unless [`events`] leaves them open.
    pub fn expected(&self, history: &History) -> Option<Vec<Row>> {
        self.expected_of(self.steps(history), history)
    }

    /// The same for other `steps`, whose heads are those of `history`.
    pub fn expected_of(&self, steps: Vec<Step>, history: &History) -> Option<Vec<Row>> {
        let mut rows = Vec::new();
        for (ordinal, step) in steps.into_iter().enumerate() {
            let commit = [
                ("_change_ordinal", ordinal.to_string()),
                ("ordinal", ordinal.to_string()),
                ("_commit_snapshot_id", step.head.to_string()),
                ("snapshot", step.head.to_string()),
                ("_commit_version", history.snapshots[&step.head].sequence_number.to_string()),
            ];
            for event in events(&step.before, &step.after, &self.pairing)? {
                for (mut row, label, is_delete) in self.lay_out(event) {
                    row.extend(commit.clone().map(|(name, value)| (name.to_owned(), value)));
                    row.insert(self.change_columns()[0].to_owned(), label.to_owned());
                    if self.passes(&row, is_delete) {
                        rows.push(project(&row, &self.select));
                    }
                }
            }
        }
        Some(rows)
    }

    /// Whether the `WHERE` keeps an output row.
    fn passes(&self, row: &Row, is_delete: bool) -> bool {
        let mut with_stand_in = row.clone();
        with_stand_in.extend(row.iter().filter_map(|(name, value)| {
            Some((format!("after[{}", name.strip_prefix("before[")?), value.clone()))
        }));
        self.conjuncts.iter().flat_map(Predicate::conjuncts).all(|test| {
            test.judge(row).unwrap_or(is_delete && test.judge(&with_stand_in) != Some(false))
        })
    }

    /// An event's output rows, each with its label and whether an unknown `WHERE` keeps it.
    fn lay_out(&self, event: Event) -> Vec<(Row, &'static str, bool)> {
        let [delete, insert, update_before, update_after] = self.labels();
        let within = |parent: &str, row: Row| -> Row {
            match self.options.shape {
                Shape::Rows => row,
                Shape::Events => {
                    row.into_iter().map(|(k, v)| (format!("{parent}['{k}']"), v)).collect()
                }
            }
        };
        match (event.0.map(|row| within("before", row)), event.1.map(|row| within("after", row))) {
            (Some(old), None) => vec![(old, delete, true)],
            (None, Some(new)) => vec![(new, insert, false)],
            (Some(old), Some(new)) if self.options.shape == Shape::Events => {
                vec![(old.into_iter().chain(new).collect(), update_after, false)]
            }
            (Some(old), Some(new)) => vec![(old, update_before, true), (new, update_after, false)],
            (None, None) => unreachable!(),
        }
    }
}

/// One or more of `items`, in any order.
fn some_of<T: Clone>(rng: &mut StdRng, items: &[T]) -> Vec<T> {
    let count = rng.random_range(1..=items.len());
    items.choose_multiple(rng, count).cloned().collect()
}
