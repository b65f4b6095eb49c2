//! A replica keyed by `id`, and small histories of orders to feed it.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use arrow::json::WriterBuilder;
use arrow::json::writer::JsonArray;
use serde_json::{Value, json};

use crate::support::{Mode, TestTable, orders};

/// Rows by their `id`.
#[derive(Debug, Default, PartialEq)]
pub struct Replica(BTreeMap<i64, Value>);

impl Replica {
    /// Applies the lines of a feed, skipping those that a kill has torn.
    pub fn from_feed(jsonl: &str) -> Self {
        let mut replica = Replica::default();
        for mut row in jsonl.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
            let (id, change) = (row["id"].as_i64().unwrap(), row["_change_type"].take());
            row.as_object_mut().unwrap().retain(|name, _| !name.starts_with('_'));
            match change.as_str().unwrap() {
                "INSERT" => replica.0.insert(id, row),
                "DELETE" => replica.0.remove(&id),
                other => panic!("unexpected change type {other}"),
            };
        }
        replica
    }

    pub fn from_rows(rows: Vec<Value>) -> Self {
        Replica(rows.into_iter().map(|row| (row["id"].as_i64().unwrap(), row)).collect())
    }

    pub fn of(table: &TestTable) -> Self {
        Replica::from_rows(to_json(&table.scan()))
    }
}

pub fn to_json(batch: &RecordBatch) -> Vec<Value> {
    let mut writer = WriterBuilder::new().with_explicit_nulls(true).build::<_, JsonArray>(vec![]);
    writer.write(batch).unwrap();
    writer.finish().unwrap();
    serde_json::from_slice(&writer.into_inner()).unwrap()
}

/// Each row as its change type and id, like `DELETE 2`.
pub fn changes(rows: &[Value]) -> Vec<String> {
    rows.iter()
        .map(|row| format!("{} {}", row["_change_type"].as_str().unwrap(), row["id"]))
        .collect()
}

pub fn insert(table: &mut TestTable, id: i64) -> i64 {
    table.append(&table.generate(id..id + 1, &["i", "'Ada'", "'SE'", "i * 10"]))
}

/// Three commits: insert 1 and 2, update 1, delete 2.
pub fn three_commits(version: u8) -> (TestTable, [i64; 3]) {
    let mut table = TestTable::new(version, orders());
    let deletes = if version == 1 { Mode::CopyOnWrite } else { Mode::MergeOnRead };
    let commits = [
        table.append(&table.batch(json!([[1, "Ada", "SE", 10], [2, "Bo", null, 20]]))),
        table.commit(|c| c.update(Mode::CopyOnWrite, "id = 1", &[("amount", "11")])),
        table.commit(|c| c.delete(deletes, "id = 2")),
    ];
    (table, commits)
}

pub const THREE_COMMITS: [&str; 5] = ["INSERT 1", "INSERT 2", "DELETE 1", "INSERT 1", "DELETE 2"];
