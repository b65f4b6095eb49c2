//! A replica's values in SQLite's storage classes.

use arrow::array::{Array, AsArray, Float64Array, Int64Array, LargeBinaryArray};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use itertools::Itertools;
use rusqlite::types::ValueRef;

use crate::model::Result;
use crate::sink::database::replica::{Column, ColumnValues, Rows, ValueKind, as_text, quoted};

/// The values of one column.
pub(super) enum Cells {
    Integers(Int64Array),
    Reals(Float64Array),
    Blobs(LargeBinaryArray),
    Texts(LargeBinaryArray),
}

impl Cells {
    pub fn of_each_column(rows: &Rows) -> Result<Vec<Self>> {
        rows.columns.iter().map(|column| Self::new(rows, column)).collect()
    }

    fn new(rows: &Rows, column: &ColumnValues) -> Result<Self> {
        let to = |kind| cast(&column.values, &kind);
        Ok(match column.column.kind {
            ValueKind::Boolean | ValueKind::Int | ValueKind::Long => {
                Self::Integers(to(DataType::Int64)?.as_primitive().clone())
            }
            ValueKind::Float | ValueKind::Double => {
                Self::Reals(to(DataType::Float64)?.as_primitive().clone())
            }
            ValueKind::Binary => Self::Blobs(to(DataType::LargeBinary)?.as_binary().clone()),
            ValueKind::String => Self::Texts(to(DataType::LargeBinary)?.as_binary().clone()),
            _ => Self::Texts(texts(rows, column)?),
        })
    }

    pub fn get(&self, row: usize) -> ValueRef<'_> {
        match self {
            Self::Integers(all) if all.is_valid(row) => ValueRef::Integer(all.value(row)),
            Self::Reals(all) if all.is_valid(row) => match all.value(row) {
                // SQLite would store NULL.
                number if number.is_nan() => ValueRef::Text(b"NaN"),
                number => ValueRef::Real(number),
            },
            Self::Blobs(all) if all.is_valid(row) => ValueRef::Blob(all.value(row)),
            Self::Texts(all) if all.is_valid(row) => ValueRef::Text(all.value(row)),
            _ => ValueRef::Null,
        }
    }
}

fn texts(rows: &Rows, column: &ColumnValues) -> Result<LargeBinaryArray> {
    let (mut encode, nulls) = (as_text(column)?, column.values.logical_nulls());
    let (mut bytes, mut ends) = (Vec::new(), vec![0]);
    for row in 0..rows.count {
        if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
            encode(row, &mut bytes)
                .map_err(|what| rows.cannot_hold("SQLite", &column.column, row, what))?;
        }
        ends.push(bytes.len() as i64);
    }
    Ok(LargeBinaryArray::try_new(OffsetBuffer::new(ends.into()), bytes.into(), nulls)?)
}

pub(super) fn definitions(columns: &[&Column]) -> String {
    let define = |column: &&Column| format!("{} {}", quoted(&column.name), sql_type(&column.kind));
    columns.iter().map(define).join(", ")
}

pub(super) fn sql_type(kind: &ValueKind) -> &'static str {
    match kind {
        ValueKind::Boolean | ValueKind::Int | ValueKind::Long => "INTEGER",
        // A column that is declared REAL turns -0.0 into 0.0.
        ValueKind::Float | ValueKind::Double => "",
        ValueKind::Binary => "BLOB",
        _ => "TEXT",
    }
}
