//! A replica's values in SQLite's storage classes.

use arrow::array::{Array, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use itertools::Itertools;
use rusqlite::types::Value;

use crate::model::{Error, Result};
use crate::sink::database::replica::{Column, ColumnValues, Rows, ValueKind, as_text, quoted};

pub(super) fn cells(rows: &Rows, column: &ColumnValues) -> Result<Vec<Value>> {
    let values = &column.values;
    Ok(match column.column.kind {
        ValueKind::Boolean | ValueKind::Int | ValueKind::Long => {
            let numbers = cast(values, &DataType::Int64)?;
            let numbers = numbers.as_primitive::<Int64Type>().iter();
            numbers.map(|number| number.map_or(Value::Null, Value::Integer)).collect()
        }
        ValueKind::Float | ValueKind::Double => {
            let cell = |number: Option<f64>| match number {
                None => Value::Null,
                // SQLite would store NULL.
                Some(number) if number.is_nan() => Value::Text("NaN".to_owned()),
                Some(number) => Value::Real(number),
            };
            cast(values, &DataType::Float64)?
                .as_primitive::<Float64Type>()
                .iter()
                .map(cell)
                .collect()
        }
        ValueKind::Binary => {
            let blobs = cast(values, &DataType::LargeBinary)?;
            let blobs = blobs.as_binary::<i64>().iter();
            blobs.map(|blob| blob.map_or(Value::Null, |blob| Value::Blob(blob.to_vec()))).collect()
        }
        _ => {
            let (mut encode, nulls) = (as_text(column)?, values.logical_nulls());
            let cell = |row| {
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    return Ok(Value::Null);
                }
                let mut text = Vec::new();
                encode(row, &mut text)
                    .map_err(|what| rows.cannot_hold("SQLite", &column.column, row, what))?;
                String::from_utf8(text)
                    .map(Value::Text)
                    .map_err(|_| Error::bug("text is not UTF-8"))
            };
            (0..rows.count).map(cell).try_collect()?
        }
    })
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
