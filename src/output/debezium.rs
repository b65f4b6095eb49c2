//! Events as Debezium's JSON envelope, without a schema, one message on each line.
//!
//! ```text
//! {"id":7}<TAB>{"before":{"id":7},"after":null,"source":{…},"op":"d","ts_ms":1748779200000}
//! {"id":7}<TAB>
//! ```
//!
//! The key comes on request. The second line is the tombstone that Debezium sends after a delete.
//! A reload starts with a truncate event, whose key is empty.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, StringArray, StructArray,
    new_null_array,
};
use arrow::compute::is_not_null;
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::{Field, FieldRef};
use itertools::Itertools;

use super::json::{self, Flavour};
use super::nested_column::nested_column;
use crate::feed::FeedStep;
use crate::model::{Error, Result, path_to_field};

const KEY: &str = "key";

/// Puts the events of one step into envelopes.
pub(super) struct Envelopes {
    step: FeedStep,
    /// The way from a row to each field of the message key, if there is to be one.
    key: Option<Vec<Vec<usize>>>,
}

impl Envelopes {
    pub fn new(step: &FeedStep, is_keyed: bool) -> Result<Self> {
        let key = is_keyed.then(|| key_paths(step)).transpose()?;
        Ok(Envelopes { step: step.clone(), key })
    }

    /// A column for each member of the envelope, after one for the key.
    pub fn wrap(&self, events: &RecordBatch) -> Result<RecordBatch> {
        let rows = |name| {
            let column = events.column_by_name(name).and_then(|column| column.as_struct_opt());
            column.ok_or_else(not_events)
        };
        self.of_rows(rows("before")?, rows("after")?)
    }

    /// The envelope that tells a consumer to drop all its rows.
    pub fn truncate(&self) -> Result<RecordBatch> {
        let field = self.step.schema.field_with_name("before").map_err(|_| not_events())?;
        let no_row = new_null_array(field.data_type(), 1);
        let no_row = no_row.as_struct_opt().ok_or_else(not_events)?;
        self.of_rows(no_row, no_row)
    }

    fn of_rows(&self, before: &StructArray, after: &StructArray) -> Result<RecordBatch> {
        let count = after.len();
        let op = |row| match (before.is_valid(row), after.is_valid(row)) {
            (true, true) => "u",
            (true, false) => "d",
            (false, true) if self.is_initial_load() => "r",
            (false, true) => "c",
            (false, false) => "t",
        };
        let now = chrono::Utc::now().timestamp_millis();
        let mut columns: Vec<(&str, ArrayRef)> = vec![
            ("before", Arc::new(before.clone())),
            ("after", Arc::new(after.clone())),
            ("source", self.source(count)?),
            ("op", Arc::new(StringArray::from_iter_values((0..count).map(op)))),
            ("ts_ms", Arc::new(Int64Array::from_value(now, count))),
        ];
        if let Some(paths) = &self.key {
            columns.insert(0, (KEY, message_keys(paths, before, after)?));
        }
        Ok(RecordBatch::try_from_iter(columns)?)
    }

    fn is_initial_load(&self) -> bool {
        self.step.base_snapshot_id.is_none()
    }

    fn source(&self, count: usize) -> Result<ArrayRef> {
        let text = |text: &str| Arc::new(StringArray::new_repeated(text, count)) as ArrayRef;
        let number = |number| Arc::new(Int64Array::from_value(number, count)) as ArrayRef;
        let cursor = &self.step.cursor;
        Ok(Arc::new(StructArray::try_from(vec![
            ("version", text(env!("CARGO_PKG_VERSION"))),
            ("connector", text("iceberg")),
            ("name", text("iceberg-changes")),
            ("ts_ms", number(cursor.timestamp_ms)),
            ("snapshot", text(&self.is_initial_load().to_string())),
            ("table", text(&self.step.table)),
            // As a number, JavaScript would round it.
            ("snapshot_id", text(&cursor.snapshot_id.iter().join(""))),
            ("sequence_number", number(cursor.sequence_number)),
        ])?))
    }
}

fn not_events() -> Error {
    Error::invalid("the debezium formats take events, not rows")
}

fn key_paths(step: &FeedStep) -> Result<Vec<Vec<usize>>> {
    let ids = match step.key_field_ids.as_slice() {
        [] => &step.identifier_field_ids,
        ids => ids,
    };
    let paths: Option<Vec<_>> = ids.iter().map(|id| path_to_field(&step.columns, *id)).collect();
    paths.filter(|paths| !paths.is_empty()).ok_or_else(|| {
        let problem = "a message key needs `key`, or identifier fields among the output's columns";
        Error::invalid(problem).in_table(&step.table)
    })
}

fn message_keys(
    paths: &[Vec<usize>],
    before: &StructArray,
    after: &StructArray,
) -> Result<ArrayRef> {
    let has_after: BooleanArray = is_not_null(after)?;
    let mut members: Vec<(FieldRef, ArrayRef)> = Vec::new();
    for path in paths {
        let (old, new) = (nested_column(before, path)?, nested_column(after, path)?);
        members.push((Arc::new(new.field), zip(&has_after, &new.values, &old.values)?));
    }
    Ok(Arc::new(StructArray::from(members)))
}

pub(super) fn encode_lines(envelopes: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
    let mut envelopes = envelopes.clone();
    let has_keys = envelopes.schema_ref().field(0).name() == KEY;
    let keys = has_keys.then(|| envelopes.remove_column(0));
    let ops = envelopes.column(envelopes.schema_ref().index_of("op")?).as_string::<i32>().clone();
    let envelopes = StructArray::from(envelopes);
    let field = Arc::new(Field::new("", envelopes.data_type().clone(), false));
    let mut envelope = json::encoder_in(Flavour::Debezium, &field, &envelopes)?;
    let key = keys.as_ref().map(|keys| json::encoder_in(Flavour::Debezium, &field, keys));
    let mut key = key.transpose()?;
    for row in 0..envelopes.len() {
        let start = out.len();
        if let Some(key) = &mut key {
            if ops.value(row) != "t" {
                key.encode(row, out);
            }
            out.push(b'\t');
        }
        let key_text = start..out.len();
        envelope.encode(row, out);
        out.push(b'\n');
        if has_keys && ops.value(row) == "d" {
            out.extend_from_within(key_text);
            out.push(b'\n');
        }
    }
    Ok(())
}

pub(super) fn encode_lines_for_terminal(envelopes: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
    let mut lines = Vec::new();
    encode_lines(envelopes, &mut lines)?;
    let parts = lines.split(|byte| *byte == b'\t').map(json::escape_for_terminal);
    out.extend_from_slice(parts.collect_vec().join("\t").as_bytes());
    Ok(())
}
