//! A field of a row as a column of its own, even if it lies inside structs.

use arrow::array::{Array, ArrayRef, AsArray, StructArray};
use arrow::compute::{is_null, nullif};
use arrow::datatypes::Field;

use crate::model::{Error, Result};

pub(crate) struct NestedColumn {
    /// With the field's dotted name.
    pub field: Field,
    /// NULL wherever a struct around the field is.
    pub values: ArrayRef,
}

pub(crate) fn nested_column(rows: &StructArray, path: &[usize]) -> Result<NestedColumn> {
    let lost = || Error::bug("a path leads to no field");
    let (&at, rest) = path.split_first().ok_or_else(lost)?;
    let field = rows.fields().get(at).ok_or_else(lost)?;
    let mut column =
        NestedColumn { field: field.as_ref().clone(), values: rows.column(at).clone() };
    if !rest.is_empty() {
        let inner = nested_column(rows.column(at).as_struct_opt().ok_or_else(lost)?, rest)?;
        let name = format!("{}.{}", field.name(), inner.field.name());
        column = NestedColumn { field: inner.field.with_name(name), values: inner.values };
    }
    if rows.null_count() > 0 {
        column.values = nullif(&column.values, &is_null(rows)?)?;
    }
    Ok(column)
}
