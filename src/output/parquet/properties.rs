//! Spares a row group the work that its first batch shows to be in vain.

use std::collections::HashSet;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Fields};
use arrow::row::{RowConverter, SortField};
use parquet::basic::Compression;
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};
use parquet::schema::types::ColumnPath;

use crate::model::Result;

/// Fewer rows say too little.
const SAMPLE_ROWS: usize = 4096;
/// The block that Snappy works in.
const SAMPLE_BYTES: usize = 64 << 10;

pub(super) fn defaults() -> WriterPropertiesBuilder {
    WriterProperties::builder().set_compression(Compression::SNAPPY)
}

/// No dictionary for values that would overflow it, and no compression for text, such as
/// hashes, that Snappy is slowest on and hardly shrinks.
pub(super) fn suited_to(sample: &RecordBatch) -> Result<WriterProperties> {
    if sample.num_rows() < SAMPLE_ROWS {
        return Ok(defaults().build());
    }
    Ok(suit(defaults(), &[], sample.schema_ref().fields(), sample.columns())?.build())
}

fn suit(
    mut properties: WriterPropertiesBuilder,
    parent: &[String],
    fields: &Fields,
    columns: &[ArrayRef],
) -> Result<WriterPropertiesBuilder> {
    for (field, column) in fields.iter().zip(columns) {
        let path = [parent, std::slice::from_ref(field.name())].concat();
        if let Some(record) = column.as_struct_opt() {
            properties = suit(properties, &path, record.fields(), record.columns())?;
        } else if is_nearly_unique(column)? {
            let path = ColumnPath::new(path);
            if is_incompressible(column) {
                properties =
                    properties.set_column_compression(path.clone(), Compression::UNCOMPRESSED);
            }
            properties = properties.set_column_dictionary_enabled(path, false);
        }
    }
    Ok(properties)
}

/// Under 1% of repeats in the sample means 200,000 values or more, and a dictionary holds 1 MiB.
fn is_nearly_unique(column: &ArrayRef) -> Result<bool> {
    let data_type = column.data_type();
    if !data_type.is_primitive() && !matches!(data_type, DataType::Utf8 | DataType::LargeBinary) {
        return Ok(false);
    }
    let converter = RowConverter::new(vec![SortField::new(data_type.clone())])?;
    let rows = converter.convert_columns(&[column.slice(0, SAMPLE_ROWS)])?;
    Ok(rows.iter().collect::<HashSet<_>>().len() > SAMPLE_ROWS * 99 / 100)
}

fn is_incompressible(column: &ArrayRef) -> bool {
    let bytes = if let Some(texts) = column.as_string_opt::<i32>() {
        &texts.value_data()[texts.value_offsets()[0] as usize..]
    } else if let Some(values) = column.as_binary_opt::<i64>() {
        &values.value_data()[values.value_offsets()[0] as usize..]
    } else {
        return false;
    };
    let compressed =
        bytes.get(..SAMPLE_BYTES).map(|sample| snap::raw::Encoder::new().compress_vec(sample));
    matches!(compressed, Some(Ok(compressed)) if compressed.len() > SAMPLE_BYTES * 9 / 10)
}
