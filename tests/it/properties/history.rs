//! Random histories, each made twice: on disk, and on rows in memory.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray, UInt32Array};
use arrow::compute::take;
use arrow::util::display::array_value_to_string;
use iceberg::spec::{NestedField, PrimitiveType, Schema, Transform};
use itertools::Itertools;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::json;

use super::model::{Row, minus, project, rows_of, same_rows};
use super::predicate::{Predicate, Predicates};
use crate::support::{Layout, Mode, Scope, TableFile, TestTable, primitive_schema};

/// A metadata log that no history outgrows, so that older metadata files may go.
const LONG_LOG: usize = 100;

/// The last is added in the course of some histories.
const COLUMNS: [&str; 7] = ["id", "name", "country", "amount", "score", NESTED, "extra"];

/// A struct of a number, a list and a map.
pub const NESTED: &str = "place";

fn schema() -> Schema {
    use PrimitiveType::{Double, Int, Long, String};
    let flat = primitive_schema(COLUMNS.into_iter().zip([Long, String, String, Int, Double]));
    let tags =
        json!({ "type": "list", "element-id": 10, "element": "string", "element-required": false });
    let visits = json!({
        "type": "map", "key-id": 11, "key": "string", "value-id": 12, "value": "int", "value-required": false,
    });
    let fields = [(7, "zip", json!("int")), (8, "tags", tags), (9, "visits", visits)]
        .map(|(id, name, kind)| json!({ "id": id, "name": name, "type": kind, "required": false }));
    let place = serde_json::from_value(json!({ "type": "struct", "fields": fields })).unwrap();
    let place = Arc::new(NestedField::optional(6, NESTED, place));
    flat.into_builder().with_fields([place]).build().unwrap()
}

/// The values of [`NESTED`], which differ as little as they can.
fn places(table: &TestTable) -> ArrayRef {
    let places = [
        json!([null, null, null]),
        json!([1, [], {}]),
        json!([1, ["a"], {}]),
        json!([1, ["a", null], { "a": 1 }]),
        json!([1, ["a", null], { "a": null }]),
    ];
    let rows = places.into_iter().map(|place| json!([null, null, null, null, null, place]));
    table.batch(rows.collect()).column_by_name(NESTED).unwrap().clone()
}

/// The values that columns take. They are few, so that rows and keys repeat.
#[derive(Clone, Copy, Debug)]
pub struct Domain {
    /// The size of a typical append.
    pub rows: usize,
}

impl Domain {
    pub fn value(self, rng: &mut StdRng, column: &str) -> String {
        match column {
            "id" => rng.random_range(0..self.rows * 2).to_string(),
            "name" => ["Ada", "Bo", ""].choose(rng).unwrap().repeat(1 + self.rows / 100),
            "country" => ["SE", "NO", "DK"].choose(rng).unwrap().to_string(),
            "score" => ["0.0", "-0.0", "2.5", "NaN"].choose(rng).unwrap().to_string(),
            _ => rng.random_range(0..4).to_string(),
        }
    }
}

pub struct Snapshot {
    pub parent: Option<i64>,
    /// Whether one commit added it and its parent.
    pub shares_commit: bool,
    pub sequence_number: usize,
    pub columns: &'static [&'static str],
    /// With their row ids.
    pub rows: Vec<Row>,
}

pub struct History {
    pub table: TestTable,
    pub domain: Domain,
    /// The retained snapshots.
    pub snapshots: HashMap<i64, Snapshot>,
    /// What happened, for a failure's message.
    pub log: Vec<String>,
    rows: Vec<Row>,
    commits: usize,
    /// In a transaction, the snapshot that it started from.
    transaction_base: Option<i64>,
    places: ArrayRef,
}

impl History {
    pub fn random(rng: &mut StdRng, domain: Domain, changes: usize) -> Self {
        Self::with_statistics(rng, domain, changes, None)
    }

    /// With a seed for `wrong_statistics`, the manifests lie about their files.
    pub fn with_statistics(
        rng: &mut StdRng,
        domain: Domain,
        changes: usize,
        wrong_statistics: Option<u64>,
    ) -> Self {
        let version = *[1, 2, 2, 2, 3, 3].choose(rng).unwrap();
        let mut table = TestTable::new(version, schema());
        table.layout.wrong_statistics = wrong_statistics;
        table.metadata_log_length = *[1, 3, LONG_LOG].choose(rng).unwrap();
        let skew = *[0, 0, 0, -100, -700, 700, -2300, 2300].choose(&mut rng.clone()).unwrap();
        table.catalog_skew_ms = skew;
        table.is_by_iceberg_java = rng.clone().random_ratio(2, 3);
        let mut history = History {
            places: places(&table),
            transaction_base: None,
            table,
            domain,
            snapshots: HashMap::new(),
            log: vec![format!("format v{version}, with a catalog {skew} ms ahead")],
            rows: Vec::new(),
            commits: 0,
        };
        history.repartition(rng);
        history.append(rng);
        for _ in 0..changes {
            history.change(rng);
        }
        history
    }

    /// The current schema's columns.
    pub fn columns(&self) -> &'static [&'static str] {
        &COLUMNS[..self.table.schema().as_struct().fields().len()]
    }

    /// A snapshot and its retained ancestors, newest first.
    pub fn ancestry(&self, id: Option<i64>) -> Vec<i64> {
        let retained = |id: &i64| self.snapshots.contains_key(id);
        std::iter::successors(id, |id| self.snapshots[id].parent.filter(retained)).collect()
    }

    fn change(&mut self, rng: &mut StdRng) {
        let size = self.domain.rows;
        self.table.layout = Layout {
            file_rows: *[size / 2, size, usize::MAX].choose(rng).unwrap(),
            row_group_rows: *[size / 3, size * 100].choose(rng).unwrap(),
            page_rows: *[size / 8, size * 100].choose(rng).unwrap(),
            merge_files: rng.random(),
            shuffle: rng.random_bool(0.3).then(|| rng.random()),
            most_manifests: *[2, 100, 100].choose(rng).unwrap(),
            wrong_statistics: self.table.layout.wrong_statistics,
            ..Layout::default()
        };
        match rng.random_range(0..28) {
            0..3 => self.append(rng),
            3..7 => self.delete(rng),
            7..12 => self.update(rng),
            12..16 if self.table.version() == 1 => self.update(rng),
            12..16 => (0..rng.random_range(1..6)).for_each(|_| self.delete_keys(rng)),
            16 | 17 => self.rewrite(rng),
            18 => self.remove_files(rng),
            19 | 20 => self.rollback(rng),
            21 => self.repartition(rng),
            22 => self.expire(rng),
            23..26 => self.transaction(rng),
            26 => self.unfaithful_compaction(rng),
            _ if self.columns().contains(&"extra") => self.update(rng),
            _ => self.table.add_column("extra", PrimitiveType::Long),
        }
    }

    /// Adds one snapshot.
    pub fn edit(&mut self, rng: &mut StdRng) {
        match rng.random_range(0..5) {
            0 => self.append(rng),
            1 => self.delete(rng),
            2 => self.rewrite(rng),
            3 if self.table.version() > 1 => self.delete_keys(rng),
            _ => self.update(rng),
        }
    }

    fn transaction(&mut self, rng: &mut StdRng) {
        self.log.push("begin".to_owned());
        self.transaction_base = self.table.head();
        self.table.begin_transaction();
        (0..rng.random_range(2..5)).for_each(|_| self.edit(rng));
        self.table.end_transaction();
        self.transaction_base = None;
        self.log.push("end".to_owned());
    }

    /// A commit that is labelled `replace`, and loses some rows and gains others.
    fn unfaithful_compaction(&mut self, rng: &mut StdRng) {
        let (predicate, added) = (self.predicate(rng), self.some_rows(rng, 2));
        let (sql, batch) = (predicate.sql(), self.batch(&added));
        self.rows.retain(|row| !predicate.is_true(row));
        self.rows.extend(added);
        self.commit(format!("replace that loses rows where {sql}"), |table| {
            table.commit_as(Some("replace"), |commit| {
                commit.delete(Mode::CopyOnWrite, &sql);
                commit.add(&batch);
            })
        });
    }

    fn append(&mut self, rng: &mut StdRng) {
        let mut rows = self.some_rows(rng, self.domain.rows * 2);
        if rng.random() {
            // Files with narrow bounds, which pruning and grouping can tell apart.
            rows.sort_by_key(|row| row.get("id").map(|id| id.parse::<i64>().unwrap()));
        }
        let batch = self.batch(&rows);
        self.rows.extend(rows);
        self.commit("append".to_owned(), |table| table.append(&batch));
    }

    /// A delete, and at times an insert of other or the same rows.
    fn delete(&mut self, rng: &mut StdRng) {
        let (mode, predicate) = (self.mode(rng), self.predicate(rng));
        let added = if rng.random() { self.some_rows(rng, self.domain.rows) } else { Vec::new() };
        let batch = self.batch(&added);
        self.rows.retain(|row| !predicate.is_true(row));
        self.rows.extend(added);
        let sql = predicate.sql();
        self.commit(format!("{mode:?} delete where {sql}, add {}", batch.num_rows()), |table| {
            table.commit(|commit| {
                commit.delete(mode, &sql);
                commit.add(&batch);
            })
        });
    }

    fn update(&mut self, rng: &mut StdRng) {
        let (mode, predicate) = (self.mode(rng), self.predicate(rng));
        let column = *self.columns().choose(rng).unwrap();
        let value =
            (column != NESTED && rng.random_bool(0.8)).then(|| self.domain.value(rng, column));
        let literal = value.as_ref().map_or("NULL".to_owned(), |value| format!("'{value}'"));
        for row in self.rows.iter_mut().filter(|row| predicate.is_true(row)) {
            row.remove(column);
            row.extend(value.clone().map(|value| (column.to_owned(), value)));
        }
        let sql = predicate.sql();
        self.commit(format!("{mode:?} set {column} = {literal} where {sql}"), |table| {
            table.commit(|commit| commit.update(mode, &sql, &[(column, &literal)]))
        });
    }

    /// Equality deletes, at times with inserts, and with a delete that also hits those.
    pub fn delete_keys(&mut self, rng: &mut StdRng) {
        let keys: [&[&str]; 5] =
            [&["id"], &["id"], &["id"], &["id", "country"], &["name", "amount"]];
        let key = *keys.choose(rng).unwrap();
        let scope = *[Scope::Global, Scope::Global, Scope::Partition].choose(rng).unwrap();
        let deleted = self.some_rows(rng, if key[0] == "id" { self.domain.rows / 2 } else { 2 });
        let added = deleted.iter().filter(|_| rng.random_bool(0.6)).cloned().collect_vec();
        let also = rng.random_bool(0.25).then(|| (self.mode(rng), self.predicate(rng)));

        let (deleted_batch, added_batch) = (self.batch(&deleted), self.batch(&added));
        let deleted: HashSet<Row> = deleted.iter().map(|row| project(row, key)).collect();
        self.rows.retain(|row| !deleted.contains(&project(row, key)));
        self.rows.extend(added);
        self.rows.retain(|row| !also.as_ref().is_some_and(|(_, test)| test.is_true(row)));
        let also = also.map(|(mode, predicate)| (mode, predicate.sql()));
        let parent = self.table.head();
        self.table.commit(|commit| {
            commit.delete_keys(scope, key, &deleted_batch);
            commit.add(&added_batch);
            if let Some((mode, predicate)) = &also {
                commit.delete(*mode, predicate);
            }
        });
        if scope == Scope::Partition {
            // Which rows it spares depends on their files, which only the writer knows.
            let scanned = rows_of(&[self.table.scan()]);
            assert!(minus(&self.rows, &scanned).is_empty());
            self.rows = scanned;
        }
        self.record(format!("{scope:?} equality delete on {key:?}, then {also:?}"), parent);
    }

    /// Moves rows between files without changing them.
    fn rewrite(&mut self, rng: &mut StdRng) {
        if rng.random_bool(0.4) {
            return self.commit("compact".to_owned(), TestTable::compact);
        }
        let operation = *["replace", "overwrite"].choose(rng).unwrap();
        let chosen = self.some_files(rng, 0.6);
        self.commit(format!("{operation} that copies files"), |table| {
            table.commit_as(Some(operation), |commit| commit.rewrite_files(chosen))
        });
    }

    /// Drops data files, and delete files, whose rows come back.
    fn remove_files(&mut self, rng: &mut StdRng) {
        let (chosen, parent) = (self.some_files(rng, 0.3), self.table.head());
        self.table.commit_as(Some("overwrite"), |commit| commit.remove_files(chosen));
        self.rows = rows_of(&[self.table.scan()]);
        self.record("remove files".to_owned(), parent);
    }

    fn rollback(&mut self, rng: &mut StdRng) {
        let target = *self.table.snapshot_ids().choose(rng).unwrap();
        self.table.rollback(target);
        self.rows = self.snapshots[&target].rows.iter().map(|row| project(row, &COLUMNS)).collect();
        self.log.push(format!("roll back to {target}"));
    }

    fn expire(&mut self, rng: &mut StdRng) {
        let keep = rng.random_range(2..8);
        self.table.expire(keep);
        // With two clocks, only the older metadata files tell where commits end.
        if self.table.metadata_log_length == LONG_LOG && self.table.catalog_skew_ms == 0 {
            self.table.remove_orphans();
        }
        self.snapshots.retain(|id, _| self.table.snapshot_ids().contains(id));
        self.log.push(format!("expire all but {keep}"));
    }

    fn repartition(&mut self, rng: &mut StdRng) {
        let specs: [&[_]; 4] =
            [&[], &[], &[("country", Transform::Identity)], &[("id", Transform::Bucket(2))]];
        let spec = specs.choose(rng).unwrap();
        self.table.partition_by(spec);
        self.log.push(format!("partition by {spec:?}"));
    }

    fn commit(&mut self, what: String, commit: impl FnOnce(&mut TestTable) -> i64) {
        let parent = self.table.head();
        commit(&mut self.table);
        self.record(what, parent);
    }

    /// Keeps the new snapshot's state, once the files and the rows in memory agree on it.
    fn record(&mut self, what: String, parent: Option<i64>) {
        let (id, rows) = (self.table.head().unwrap(), rows_of(&[self.table.scan_with_lineage()]));
        self.log.push(format!("{id}: {what}"));
        let values = rows.iter().map(|row| project(row, &COLUMNS)).collect_vec();
        if let Err(problem) = same_rows(&self.rows, &values) {
            panic!("the writer and the model disagree\n{}\n{problem}", self.log.join("\n"));
        }
        self.commits += 1;
        let sequence_number = if self.table.version() == 1 { 0 } else { self.commits };
        let columns = self.columns();
        let shares_commit = self.transaction_base.is_some_and(|base| Some(base) != parent);
        self.snapshots
            .insert(id, Snapshot { parent, shares_commit, sequence_number, columns, rows });
    }

    fn mode(&self, rng: &mut StdRng) -> Mode {
        let modes = [Mode::CopyOnWrite, Mode::MergeOnRead, Mode::MergeOnReadByPartition];
        let copies = self.table.version() == 1 || rng.random_bool(0.3);
        if copies { Mode::CopyOnWrite } else { *modes.choose(rng).unwrap() }
    }

    /// Mostly one that holds for a minority of the rows.
    fn predicate(&self, rng: &mut StdRng) -> Predicate {
        let predicates = Predicates { domain: self.domain, columns: self.columns(), parent: None };
        match rng.random_bool(0.7) {
            true => Predicate::And([predicates.any(rng), predicates.any(rng)].into()),
            false => predicates.any(rng),
        }
    }

    /// Up to `most` rows, some of them copies of rows that the table has.
    fn some_rows(&self, rng: &mut StdRng, most: usize) -> Vec<Row> {
        let nulls = *[0.0, 0.1, 0.3].choose(rng).unwrap();
        let count = rng.random_range(1..=most);
        let mut row = || match self.rows.choose(rng) {
            Some(row) if rng.random_bool(0.3) => row.clone(),
            _ => (self.columns().iter())
                .filter_map(|name| {
                    let value = match *name {
                        NESTED => self.place(rng.random_range(0..self.places.len())),
                        _ => self.domain.value(rng, name),
                    };
                    (!rng.random_bool(nulls)).then(|| (name.to_string(), value))
                })
                .collect(),
        };
        (0..count).map(|_| row()).collect()
    }

    fn some_files(&self, rng: &mut StdRng, share: f64) -> impl Fn(&TableFile) -> bool + use<> {
        let files = self.table.files().into_iter().filter(|_| rng.random_bool(share));
        let paths: HashSet<String> = files.map(|file| file.path().to_owned()).collect();
        move |file| paths.contains(file.path())
    }

    fn place(&self, at: usize) -> String {
        array_value_to_string(&self.places, at).unwrap()
    }

    /// Flat columns are text, which the writer casts.
    fn batch(&self, rows: &[Row]) -> RecordBatch {
        let column = |name: &str| -> ArrayRef {
            if name == NESTED {
                let texts = (0..self.places.len()).map(|at| self.place(at)).collect_vec();
                let at = |row: &Row| texts.iter().position(|text| Some(text) == row.get(name));
                let indices: UInt32Array = rows.iter().map(|row| Some(at(row)? as u32)).collect();
                return take(&self.places, &indices, None).unwrap();
            }
            Arc::new(rows.iter().map(|row| row.get(name)).collect::<StringArray>())
        };
        RecordBatch::try_from_iter(self.columns().iter().map(|name| (name, column(name)))).unwrap()
    }
}
