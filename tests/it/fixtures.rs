//! Every fixture's feed leads to each state that its writer's engine read.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Int32Type};
use arrow::util::display::array_value_to_string;
use datafusion_iceberg_changes::variant_to_json;
use itertools::Itertools;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use crate::harness::{fixtures, rows, run, session};

const CHANGE_COLUMNS: usize = 4;

fn format_fixtures() -> PathBuf {
    fixtures().with_file_name("formats")
}

/// The table folder of a fixture in ORC or Avro files, or with variants.
pub fn format_fixture(case: &str) -> String {
    format_fixtures().join(case).join("table").to_str().unwrap().to_owned()
}

/// The folders of the cases in `parent` that this build can read.
fn readable_cases(parent: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let cases = fs::read_dir(parent).unwrap().map(Result::unwrap);
    let is_readable = |name: &str| cfg!(feature = "orc") || !name.starts_with("orc_");
    cases
        .filter(move |case| is_readable(case.file_name().to_str().unwrap()))
        .map(|case| case.path())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn replaying_a_feed_gives_each_recorded_state() {
    assert!(replay_all(&fixtures()).await > 150);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn replaying_other_formats_gives_each_recorded_state() {
    assert!(replay_all(&format_fixtures()).await > 15);
}

/// Returns the number of snapshots.
async fn replay_all(parent: &Path) -> usize {
    let ctx = session();
    let mut checked = 0;
    for case in readable_cases(parent) {
        let about: serde_json::Value =
            serde_json::from_slice(&fs::read(case.join("case.json")).unwrap()).unwrap();
        let table = case.join(about["metadata"].as_str().unwrap()).display().to_string();
        for id in rows(&ctx, &format!("SELECT snapshot_id FROM snapshots('{table}')")).await {
            let state = File::open(case.join(format!("states/{id}.parquet"))).unwrap();
            let state = ParquetRecordBatchReader::try_new(state, 1024).unwrap().map(Result::unwrap);
            let expected = state.flat_map(|batch| values(&batch, batch.num_columns())).counts();
            for net in [false, true] {
                let query = format!("SELECT * FROM changes('{table}', NULL, {id}, net => {net})");
                assert_eq!(replay(&run(&ctx, &query).await.batches, &query), expected, "{query}");
            }
            checked += 1;
        }
    }
    checked
}

/// Applies a feed to an empty replica. It may delete only what is there, and only what changed.
fn replay(feed: &[RecordBatch], query: &str) -> HashMap<String, usize> {
    let mut steps: BTreeMap<i32, [Vec<String>; 2]> = BTreeMap::new();
    for batch in feed {
        let labels = batch["_change_type"].as_string::<i32>();
        let ordinals = batch["_change_ordinal"].as_primitive::<Int32Type>();
        let rows = values(batch, batch.num_columns() - CHANGE_COLUMNS);
        for (index, row) in rows.into_iter().enumerate() {
            let side = ["DELETE", "INSERT"].iter().position(|label| *label == labels.value(index));
            steps.entry(ordinals.value(index)).or_default()[side.unwrap()].push(row);
        }
    }
    let mut replica: HashMap<String, usize> = HashMap::new();
    for [deleted, inserted] in steps.into_values() {
        for row in deleted {
            assert!(!inserted.contains(&row), "{query}: {row} did not change");
            let copies = replica.get_mut(&row).filter(|copies| **copies > 0);
            *copies.unwrap_or_else(|| panic!("{query}: {row} is not there to delete")) -= 1;
        }
        for row in inserted {
            *replica.entry(row).or_default() += 1;
        }
    }
    replica.retain(|_, copies| *copies > 0);
    replica
}

/// The first `width` columns of each row, as text.
fn values(batch: &RecordBatch, width: usize) -> Vec<String> {
    let row = |row| batch.columns()[..width].iter().map(|column| text(column, row)).join(" ");
    (0..batch.num_rows()).map(row).collect()
}

/// Equal for equal values, whatever the order of a map's entries.
fn text(array: &ArrayRef, row: usize) -> String {
    let each = |items: ArrayRef| (0..items.len()).map(move |item| text(&items, item));
    match array.data_type() {
        _ if array.is_null(row) => "NULL".to_owned(),
        // The states hold variants as JSON.
        DataType::Struct(parts) if parts.find("metadata").is_some() => {
            format!("'{}'", variant_to_json(array).unwrap().value(row))
        }
        DataType::Struct(_) => {
            format!("({})", array.as_struct().columns().iter().map(|c| text(c, row)).join(", "))
        }
        DataType::List(_) => format!("[{}]", each(array.as_list::<i32>().value(row)).join(", ")),
        DataType::Map(..) => {
            let entries = std::sync::Arc::new(array.as_map().value(row));
            format!("{{{}}}", each(entries).sorted().join(", "))
        }
        _ => format!("'{}'", array_value_to_string(array, row).unwrap()),
    }
}
