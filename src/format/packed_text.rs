//! Text that stays as its file packs it, in a dictionary, until a filter has judged it.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use itertools::Itertools;

use crate::model::{Result, batch_of};

pub(super) fn packed_if(field: &FieldRef, is_packed: bool) -> FieldRef {
    if is_packed && *field.data_type() == DataType::Utf8 {
        let packed = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
        return Arc::new(Field::clone(field).with_data_type(packed));
    }
    field.clone()
}

pub(super) fn is_packed(column: &ArrayRef) -> bool {
    matches!(column.data_type(), DataType::Dictionary(..))
}

/// A batch of `schema`, but that some of its text `columns` may be packed.
pub(super) fn batch_with(
    schema: &SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    if !columns.iter().any(is_packed) {
        return batch_of(schema, columns, rows);
    }
    let fields = schema.fields().iter().zip(&columns);
    let fields = fields.map(|(field, column)| packed_if(field, is_packed(column)));
    batch_of(&Arc::new(Schema::new(fields.collect::<Fields>())), columns, rows)
}

/// `batch` with plain text in its packed columns.
pub(crate) fn unpacked(batch: RecordBatch) -> Result<RecordBatch> {
    if !batch.columns().iter().any(is_packed) {
        return Ok(batch);
    }
    let plain = |(field, column): (&FieldRef, &ArrayRef)| match is_packed(column) {
        true => cast(column, &DataType::Utf8)
            .map(|text| (Arc::new(Field::clone(field).with_data_type(DataType::Utf8)), text)),
        false => Ok((field.clone(), column.clone())),
    };
    let (fields, columns): (Vec<_>, Vec<_>) = (batch.schema_ref().fields().iter())
        .zip(batch.columns())
        .map(plain)
        .process_results(|plain| plain.unzip())?;
    batch_of(&Arc::new(Schema::new(fields)), columns, batch.num_rows())
}
