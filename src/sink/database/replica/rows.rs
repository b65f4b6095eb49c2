//! A feed's rows in the columns of a replica, and how messages name one of them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, NullArray, RecordBatch, StructArray};
use arrow::compute::kernels::length::length;
use arrow::compute::{cast, filter_record_batch, is_not_null};
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type};
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;

use super::refusal::{KEY_REMEDY, Refusal};
use super::row_hash::row_hashes;
use super::schema::{Column, ValueKind};
use crate::model::{Error, Result, path_to_field};
use crate::output::{Flavour, encoder_in, nested_column};

/// How many columns name a row that has no key.
const NAMING_COLUMNS: usize = 4;
const LONGEST_SHOWN_VALUE: usize = 200;

pub(crate) struct Rows {
    pub columns: Vec<ColumnValues>,
    pub count: usize,
    /// The field ids of the key.
    key: Vec<i32>,
}

#[derive(Clone)]
pub(crate) struct ColumnValues {
    pub column: Column,
    pub field: FieldRef,
    pub values: ArrayRef,
}

impl ColumnValues {
    pub fn new(column: &Column, values: ArrayRef) -> Self {
        let field = Field::new(&column.name, values.data_type().clone(), true);
        ColumnValues { column: column.clone(), field: Arc::new(field), values }
    }

    fn show(&self, row: usize) -> String {
        let mut json = Vec::new();
        match encoder_in(Flavour::Plain, &self.field, &self.values) {
            Ok(mut encoder) if !encoder.is_null(row) => encoder.encode(row, &mut json),
            _ => json.extend(b"NULL"),
        }
        shown(&self.column, &String::from_utf8_lossy(&json))
    }
}

/// A column and its value, for a message.
pub(crate) fn shown(column: &Column, value: &str) -> String {
    match value.char_indices().nth(LONGEST_SHOWN_VALUE) {
        Some((end, _)) => format!("{}={}…", column.name, &value[..end]),
        None => format!("{}={value}", column.name),
    }
}

/// The events that have a row in `side`, which is `before` or `after`, and those rows.
pub(crate) fn events_with(
    side: &str,
    events: &RecordBatch,
) -> Result<Option<(RecordBatch, StructArray)>> {
    let at = events.schema_ref().index_of(side)?;
    let events = match events.column(at).null_count() {
        nulls if nulls == events.num_rows() => return Ok(None),
        0 => events.clone(),
        _ => filter_record_batch(events, &is_not_null(events.column(at))?)?,
    };
    let rows = events.column(at).as_struct().clone();
    Ok(Some((events, rows)))
}

impl Rows {
    /// The `columns` of `rows`, whose fields are `fields`.
    pub fn new(
        rows: &StructArray,
        fields: &[NestedFieldRef],
        columns: &[&Column],
        key: &[i32],
    ) -> Result<Self> {
        let values = |column: &&Column| {
            if column.is_row_hash() {
                return Ok(ColumnValues::new(column, row_hashes(rows)?));
            }
            let path = path_to_field(fields, column.field_id);
            let path = path.ok_or_else(|| Error::bug("a step lacks a column of the replica"))?;
            let found = nested_column(rows, &path)?;
            let (field, values) = (Arc::new(found.field), found.values);
            Ok::<_, Error>(ColumnValues { column: (*column).clone(), field, values })
        };
        let columns = columns.iter().map(values).try_collect()?;
        Ok(Rows { columns, count: rows.len(), key: key.to_vec() })
    }

    pub fn of_one_column(column: ColumnValues) -> Self {
        Rows { count: column.values.len(), columns: vec![column], key: Vec::new() }
    }

    /// The same rows in all of `columns`, with NULL in those that they lack.
    pub fn padded_to(mut self, columns: &[&Column]) -> Self {
        let (given, nulls): (_, ArrayRef) = (self.columns, Arc::new(NullArray::new(self.count)));
        let values = |column: &&Column| {
            given.iter().find(|values| values.column == **column).cloned().unwrap_or_else(|| {
                let column = Column { kind: ValueKind::Unknown, ..(*column).clone() };
                ColumnValues::new(&column, nulls.clone())
            })
        };
        self.columns = columns.iter().map(values).collect();
        self
    }

    /// The most bytes that a key's texts have together, and that row.
    pub fn longest_key(&self) -> Result<Option<(i64, usize)>> {
        let mut totals = Vec::new();
        for key in self.key_columns() {
            if matches!(key.column.kind, ValueKind::String | ValueKind::Binary) {
                let lengths = cast(&length(&key.values)?, &DataType::Int64)?;
                totals.resize(self.count, 0);
                let lengths = lengths.as_primitive::<Int64Type>().values();
                totals.iter_mut().zip(lengths).for_each(|(total, length)| *total += length);
            }
        }
        Ok(totals.into_iter().zip(0..).max())
    }

    pub fn column_list(&self) -> Vec<&Column> {
        self.columns.iter().map(|values| &values.column).collect()
    }

    fn key_columns(&self) -> impl Iterator<Item = &ColumnValues> {
        self.columns.iter().filter(|values| self.key.contains(&values.column.field_id))
    }

    /// A row by its key, or else by its first columns.
    pub fn describe(&self, row: usize) -> String {
        if self.key.is_empty() {
            return self.first_columns(row);
        }
        format!("({})", self.key_columns().map(|values| values.show(row)).join(", "))
    }

    fn first_columns(&self, row: usize) -> String {
        let columns = self.columns.iter().filter(|values| !values.column.is_row_hash());
        format!("({})", columns.take(NAMING_COLUMNS).map(|values| values.show(row)).join(", "))
    }

    pub fn check_no_key_is_null(&self) -> Result<()> {
        let mut with_nulls = self.key_columns().filter(|key| key.values.null_count() > 0);
        let null = with_nulls.find_map(|key| (0..self.count).find(|row| key.values.is_null(*row)));
        let Some(row) = null else { return Ok(()) };
        Err(Refusal::Other.error(format!(
            "the key {} is NULL in the row {}; {KEY_REMEDY}",
            self.describe(row),
            self.first_columns(row)
        )))
    }

    /// The error for a value that `database` has no room for.
    pub fn cannot_hold(&self, database: &str, column: &Column, row: usize, what: &str) -> Error {
        Refusal::Other.error(format!(
            "the column `{}` of the row {} has {what}, which {database} cannot hold; \
             repair the row, or leave it out with `filter` or `columns`",
            column.name,
            self.describe(row)
        ))
    }
}
