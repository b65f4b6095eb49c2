//! What a feed must hold, worked out from whole table states in memory.

use std::collections::{BTreeMap, HashMap};

use arrow::array::{Array, RecordBatch};
use arrow::util::display::array_value_to_string;
use itertools::Itertools;

/// A row's values as text, by column. A NULL is an absent column.
pub type Row = BTreeMap<String, String>;

pub const ROW_ID: &str = "_row_id";

pub fn rows_of(batches: &[RecordBatch]) -> Vec<Row> {
    let row = |batch: &RecordBatch, index: usize| -> Row {
        let columns = batch.schema_ref().fields().iter().zip(batch.columns());
        columns
            .filter(|(_, column)| column.is_valid(index))
            .map(|(field, column)| {
                (field.name().clone(), array_value_to_string(column, index).unwrap())
            })
            .collect()
    };
    batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |i| row(batch, i))).collect()
}

pub fn project(row: &Row, columns: &[impl AsRef<str>]) -> Row {
    let entries = columns.iter().filter_map(|name| row.get_key_value(name.as_ref()));
    entries.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// The multiset difference `rows − other`.
pub fn minus(rows: &[Row], other: &[Row]) -> Vec<Row> {
    let mut unmatched = other.iter().counts();
    let mut is_left = |row: &Row| match unmatched.get_mut(row) {
        Some(count @ 1..) => {
            *count -= 1;
            false
        }
        _ => true,
    };
    rows.iter().filter(|row| is_left(row)).cloned().collect()
}

/// Compares multisets, and describes a few of the rows that differ.
pub fn same_rows(expected: &[Row], actual: &[Row]) -> Result<(), String> {
    let describe = |what: &str, rows: Vec<Row>| {
        let some = rows.iter().take(5).map(|row| format!("\n  {row:?}")).join("");
        (!rows.is_empty()).then(|| format!("{} rows {what}:{some}", rows.len()))
    };
    let missing = describe("missing", minus(expected, actual));
    let extra = describe("too many", minus(actual, expected));
    let problems = missing.into_iter().chain(extra).join("\n");
    if problems.is_empty() { Ok(()) } else { Err(problems) }
}

/// What pairs a delete with an insert.
#[derive(Clone, Debug, PartialEq)]
pub enum Pairing {
    None,
    Key(Vec<&'static str>),
    RowId,
}

/// A row's old and new values. One of them is absent unless it is an update.
pub type Event = (Option<Row>, Option<Row>);

/// The events that lead from one state to another.
///
/// `None` if they are not determined: when equal rows with different ids cancel, any of them may.
pub fn events(base: &[Row], head: &[Row], pairing: &Pairing) -> Option<Vec<Event>> {
    let (deleted, inserted) = (minus(base, head), minus(head, base));
    let key = match pairing {
        Pairing::None => return Some(unpaired(deleted, inserted).collect()),
        Pairing::Key(key) => key.clone(),
        Pairing::RowId => {
            let values = |rows: &[Row]| rows.iter().map(without_row_id).collect_vec();
            if minus(&values(&deleted), &values(&inserted)).len() < deleted.len() {
                return None;
            }
            vec![ROW_ID]
        }
    };
    let mut groups: HashMap<Row, (Vec<Row>, Vec<Row>)> = HashMap::new();
    for row in deleted {
        groups.entry(project(&row, &key)).or_default().0.push(row);
    }
    for row in inserted {
        groups.entry(project(&row, &key)).or_default().1.push(row);
    }
    let mut events = Vec::new();
    for (mut deleted, mut inserted) in groups.into_values() {
        if deleted.len() == 1 && inserted.len() == 1 {
            events.push((deleted.pop(), inserted.pop()));
        }
        events.extend(unpaired(deleted, inserted));
    }
    Some(events)
}

fn unpaired(deleted: Vec<Row>, inserted: Vec<Row>) -> impl Iterator<Item = Event> {
    let deletes = deleted.into_iter().map(|row| (Some(row), None));
    deletes.chain(inserted.into_iter().map(|row| (None, Some(row))))
}

fn without_row_id(row: &Row) -> Row {
    let mut values = row.clone();
    values.remove(ROW_ID);
    values
}
