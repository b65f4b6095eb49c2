//! Spares a row group the work that its first batch shows to be in vain.

use std::collections::HashSet;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Fields};
use arrow::row::{RowConverter, SortField};
use parquet::basic::Compression;
use parquet::file::properties::{
    DEFAULT_DICTIONARY_PAGE_SIZE_LIMIT, WriterProperties, WriterPropertiesBuilder,
};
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
        } else if would_overflow_dictionary(column)? {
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

/// Among `n` rows drawn from `d` values, about `n² / 2d` repeat an earlier one.
fn would_overflow_dictionary(column: &ArrayRef) -> Result<bool> {
    let data_type = column.data_type();
    if !data_type.is_primitive() && !matches!(data_type, DataType::Utf8 | DataType::LargeBinary) {
        return Ok(false);
    }
    let converter = RowConverter::new(vec![SortField::new(data_type.clone())])?;
    let sample = column.slice(0, SAMPLE_ROWS);
    let rows = converter.convert_columns(std::slice::from_ref(&sample))?;
    let repeats = SAMPLE_ROWS - rows.iter().collect::<HashSet<_>>().len();
    let values = SAMPLE_ROWS * SAMPLE_ROWS / (2 * repeats.max(1));
    let value_bytes = sample.to_data().get_slice_memory_size()? / SAMPLE_ROWS;
    Ok(repeats < SAMPLE_ROWS / 4 && values * value_bytes > DEFAULT_DICTIONARY_PAGE_SIZE_LIMIT)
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Int32Array, StringArray};
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn a_dictionary_is_judged_by_the_number_and_the_size_of_the_values() {
        let mut rng = StdRng::seed_from_u64(1);
        let numbers: Vec<i32> = (0..SAMPLE_ROWS).map(|_| rng.random_range(0..100_000)).collect();
        let texts = |values| numbers.iter().map(move |number| format!("{:20}", number % values));
        let overflows = |column: ArrayRef| would_overflow_dictionary(&column).unwrap();
        assert!(!overflows(Arc::new(Int32Array::from(numbers.clone()))));
        assert!(!overflows(Arc::new(StringArray::from_iter_values(texts(10_000)))));
        assert!(overflows(Arc::new(StringArray::from_iter_values(texts(100_000)))));
    }
}
