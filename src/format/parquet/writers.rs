//! Whose footers to believe about the order of a column's values.
//!
//! No writer confuses the order of signed integers. Decimals have been compared as unsigned bytes,
//! text as signed ones, and floats with a NaN among them. So other bounds count only from the
//! libraries that are known to be right, in releases after their own such faults.

use arrow::datatypes::DataType;
use parquet::basic::Type as Physical;
use parquet::file::metadata::ParquetMetaData;

/// How a footer names the library, and its first release that is believed.
const KNOWN_WRITERS: [(&str, [u32; 2]); 4] = [
    ("parquet-mr", [1, 10]),
    ("parquet-mr-trino", [430, 0]),
    ("parquet-cpp-arrow", [5, 0]),
    ("parquet-rs", [54, 0]),
];

/// Whether the bounds of the column `leaf`, which is decoded as `stored`, are in its values' order.
pub(super) fn has_ordered_bounds(file: &ParquetMetaData, leaf: usize, stored: &DataType) -> bool {
    let physical = file.file_metadata().schema_descr().column(leaf).physical_type();
    let is_signed = stored.is_signed_integer() || stored.is_temporal();
    let mut chunks = file.row_groups().iter().filter_map(|group| group.column(leaf).statistics());
    match physical {
        Physical::INT96 => false,
        Physical::BOOLEAN => true,
        Physical::INT32 | Physical::INT64 if is_signed => true,
        // In the old fields, even known writers ordered bytes and unsigned numbers as signed.
        _ => {
            let is_ordered_as_signed = stored.is_floating()
                || (stored.is_decimal() && matches!(physical, Physical::INT32 | Physical::INT64));
            file.file_metadata().created_by().is_some_and(is_known)
                && (is_ordered_as_signed
                    || !chunks.any(|at| at.is_min_max_deprecated() && at.min_bytes_opt().is_some()))
        }
    }
}

/// `created_by` is like `parquet-mr version 1.13.1 (build db41831)`.
fn is_known(created_by: &str) -> bool {
    let Some((name, version)) = created_by.split_once(" version ") else { return false };
    let mut numbers = version.split(|c: char| !c.is_ascii_digit());
    let version = [(); 2].map(|()| numbers.next().and_then(|n| n.parse().ok()).unwrap_or(0));
    KNOWN_WRITERS.iter().any(|(known, first)| name == *known && version >= *first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_is_known_by_its_name_and_release() {
        for (created_by, expected) in [
            ("parquet-mr version 1.13.1 (build db41831)", true),
            ("parquet-mr version 1.9.0", false),
            ("parquet-mr-trino version 476 (build n/a)", true),
            ("parquet-cpp-arrow version 27.0.0", true),
            ("parquet-cpp version 1.5.1-SNAPSHOT", false),
            ("Polars", false),
        ] {
            assert_eq!(is_known(created_by), expected, "{created_by}");
        }
    }
}
