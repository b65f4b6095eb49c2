//! A feed's rows in the columns of a replica, and how messages name one of them.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, StructArray};
use arrow::datatypes::{Field, FieldRef};
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;

use super::layout::Column;
use super::row_hash::row_hashes;
use crate::model::{Error, Result};
use crate::output::{Flavour, encoder_in, nested_column, path_to_field};

/// How many columns name a row that has no key.
const NAMING_COLUMNS: usize = 4;
const LONGEST_SHOWN_VALUE: usize = 200;

pub(super) struct Rows {
    pub columns: Vec<ColumnValues>,
    pub count: usize,
    /// The field ids of the key.
    key: Vec<i32>,
}

pub(super) struct ColumnValues {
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
pub(super) fn shown(column: &Column, value: &str) -> String {
    match value.char_indices().nth(LONGEST_SHOWN_VALUE) {
        Some((end, _)) => format!("{}={}…", column.name, &value[..end]),
        None => format!("{}={value}", column.name),
    }
}

pub(super) const KEY_REMEDY: &str = "repair the table, choose another key, or sync without one";

pub(super) fn duplicate_key(key: &str) -> Error {
    Error::destination(format!("the key {key} is a duplicate; {KEY_REMEDY}"))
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
        Err(Error::destination(format!(
            "the key {} is NULL in the row {}; {KEY_REMEDY}",
            self.describe(row),
            self.first_columns(row)
        )))
    }

    /// The error for a value that `database` has no room for.
    pub fn cannot_hold(&self, database: &str, column: &Column, row: usize, what: &str) -> Error {
        Error::destination(format!(
            "the column `{}` of the row {} has {what}, which {database} cannot hold; \
             repair the row, or leave it out with `filter` or `columns`",
            column.name,
            self.describe(row)
        ))
    }
}
