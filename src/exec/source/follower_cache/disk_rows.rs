//! All rows of a data file on local disk, in Arrow's row format, so that any one is cheap to get.

use std::io;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, BinaryBuilder, Int64Array, RecordBatch, make_array,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;
use arrow::row::{RowConverter, SortField};
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;

use super::disk_values::{Disk, DiskValues};
use crate::format::{Selection, position_field};
use crate::model::{arrow_type, batch_of};

pub(super) struct KeptRows {
    pub fields: Vec<NestedFieldRef>,
    converter: RowConverter,
    values: DiskValues,
    widest_row: usize,
}

impl KeptRows {
    pub fn new(fields: Vec<NestedFieldRef>) -> io::Result<Self> {
        let stored = fields
            .iter()
            .map(|field| SortField::new(maps_as_lists(&arrow_type(&field.field_type))));
        let converter = RowConverter::new(stored.collect()).map_err(io::Error::other)?;
        Ok(Self { fields, converter, values: DiskValues::default(), widest_row: 1 })
    }

    /// Adds the file's next rows.
    pub fn append(&mut self, disk: &Disk, batch: &RecordBatch) -> io::Result<()> {
        let stored = batch
            .columns()
            .iter()
            .map(|column| retyped(column, &maps_as_lists(column.data_type())));
        let rows = stored
            .try_collect()
            .and_then(|columns: Vec<_>| self.converter.convert_columns(&columns));
        let rows = rows.map_err(io::Error::other)?;
        self.widest_row = rows.lengths().fold(self.widest_row, usize::max);
        self.values.append(disk, rows.iter().map(|row| row.data()))
    }

    /// How many of its rows surely fit in `bytes`, but at least one.
    pub fn rows_within(&self, bytes: usize) -> usize {
        (bytes / self.widest_row).max(1)
    }

    pub fn count(&self) -> u32 {
        self.values.count()
    }

    pub fn has(&self, fields: &[NestedFieldRef]) -> bool {
        fields.iter().all(|field| self.fields.contains(field) || *field == position_field())
    }

    /// The rows at the ascending `positions`, with columns that it [has](Self::has).
    pub fn read(&self, positions: &[u32], selection: &Selection) -> io::Result<RecordBatch> {
        let mut rows = BinaryBuilder::new();
        self.values.read(positions, |_, row| rows.append_value(row))?;
        let rows = self.converter.from_binary(rows.finish());
        let stored = self.converter.convert_rows(&rows).map_err(io::Error::other)?;
        let column = |(field, wanted): (&NestedFieldRef, &FieldRef)| match self
            .fields
            .iter()
            .position(|kept| kept == field)
        {
            Some(at) => {
                cast(&retyped(&stored[at], &arrow_type(&field.field_type))?, wanted.data_type())
            }
            None => Ok(Arc::new(Int64Array::from_iter_values(
                positions.iter().map(|row| i64::from(*row)),
            )) as ArrayRef),
        };
        let columns = selection.fields.iter().zip(selection.schema.fields()).map(column);
        let columns = columns.try_collect().map_err(io::Error::other)?;
        batch_of(&selection.schema, columns, positions.len()).map_err(io::Error::other)
    }
}

/// The row format has no maps, but a list of entries is laid out as one is.
fn maps_as_lists(data_type: &DataType) -> DataType {
    let field = |field: &FieldRef| {
        Arc::new(Field::clone(field).with_data_type(maps_as_lists(field.data_type())))
    };
    match data_type {
        DataType::Map(child, _) | DataType::List(child) => DataType::List(field(child)),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(field).collect()),
        other => other.clone(),
    }
}

/// `array` as a type with the same layout.
fn retyped(array: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    fn retype(data: &ArrayData, to: &DataType) -> Result<ArrayData, ArrowError> {
        let fields = match to {
            _ if data.data_type() == to => return Ok(data.clone()),
            DataType::Map(child, _) | DataType::List(child) => std::slice::from_ref(child),
            DataType::Struct(fields) => fields,
            _ => &[],
        };
        let children = data.child_data().iter().zip(fields);
        let children =
            children.map(|(child, field)| retype(child, field.data_type())).try_collect()?;
        data.clone().into_builder().data_type(to.clone()).child_data(children).build()
    }
    retype(&array.to_data(), to).map(make_array)
}
