//! The field ids that Iceberg's spec gives to manifests and manifest lists, and their names.

/// What a file's records are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Records {
    ManifestEntries,
    ManifestFiles,
    /// Those of a data or delete file.
    Rows,
}

/// A field that has no id, and no name that we know.
pub const UNKNOWN: i32 = -1;

pub const STATUS: i32 = 0;
pub const SNAPSHOT_ID: i32 = 1;
pub const DATA_FILE: i32 = 2;
pub const SEQUENCE_NUMBER: i32 = 3;

pub const FILE_PATH: i32 = 100;
pub const FILE_FORMAT: i32 = 101;
pub const PARTITION: i32 = 102;
pub const RECORD_COUNT: i32 = 103;
pub const FILE_SIZE: i32 = 104;
pub const VALUE_COUNTS: i32 = 109;
pub const NULL_COUNTS: i32 = 110;
pub const LOWER_BOUNDS: i32 = 125;
pub const UPPER_BOUNDS: i32 = 128;
pub const KEY_METADATA: i32 = 131;
pub const FILE_CONTENT: i32 = 134;
pub const EQUALITY_IDS: i32 = 135;
pub const NAN_COUNTS: i32 = 137;
pub const FILE_FIRST_ROW_ID: i32 = 142;
pub const REFERENCED_DATA_FILE: i32 = 143;
pub const CONTENT_OFFSET: i32 = 144;
pub const CONTENT_SIZE: i32 = 145;

pub const MANIFEST_PATH: i32 = 500;
pub const MANIFEST_LENGTH: i32 = 501;
pub const SPEC_ID: i32 = 502;
pub const ADDED_SNAPSHOT_ID: i32 = 503;
pub const ADDED_FILES: i32 = 504;
pub const EXISTING_FILES: i32 = 505;
pub const DELETED_FILES: i32 = 506;
pub const PARTITIONS: i32 = 507;
pub const ADDED_ROWS: i32 = 512;
pub const EXISTING_ROWS: i32 = 513;
pub const MANIFEST_SEQUENCE_NUMBER: i32 = 515;
pub const MANIFEST_CONTENT: i32 = 517;
pub const MANIFEST_FIRST_ROW_ID: i32 = 520;

pub const CONTAINS_NULL: i32 = 509;
pub const LOWER_BOUND: i32 = 510;
pub const UPPER_BOUND: i32 = 511;

/// The id of the field `name` within the field `parent`, for writers that leave ids out.
pub(super) fn by_name(records: Records, parent: Option<i32>, name: &str) -> i32 {
    match (records, parent) {
        (Records::ManifestEntries, None) => match name {
            "status" => STATUS,
            "snapshot_id" => SNAPSHOT_ID,
            "data_file" => DATA_FILE,
            "sequence_number" => SEQUENCE_NUMBER,
            _ => UNKNOWN,
        },
        (Records::ManifestEntries, Some(DATA_FILE)) => match name {
            "file_path" => FILE_PATH,
            "file_format" => FILE_FORMAT,
            "partition" => PARTITION,
            "record_count" => RECORD_COUNT,
            "file_size_in_bytes" => FILE_SIZE,
            "value_counts" => VALUE_COUNTS,
            "null_value_counts" => NULL_COUNTS,
            "lower_bounds" => LOWER_BOUNDS,
            "upper_bounds" => UPPER_BOUNDS,
            "key_metadata" => KEY_METADATA,
            "content" => FILE_CONTENT,
            "equality_ids" => EQUALITY_IDS,
            "nan_value_counts" => NAN_COUNTS,
            "first_row_id" => FILE_FIRST_ROW_ID,
            "referenced_data_file" => REFERENCED_DATA_FILE,
            "content_offset" => CONTENT_OFFSET,
            "content_size_in_bytes" => CONTENT_SIZE,
            _ => UNKNOWN,
        },
        (Records::ManifestFiles, None) => match name {
            "manifest_path" => MANIFEST_PATH,
            "manifest_length" => MANIFEST_LENGTH,
            "partition_spec_id" => SPEC_ID,
            "added_snapshot_id" => ADDED_SNAPSHOT_ID,
            "added_files_count" | "added_data_files_count" => ADDED_FILES,
            "existing_files_count" | "existing_data_files_count" => EXISTING_FILES,
            "deleted_files_count" | "deleted_data_files_count" => DELETED_FILES,
            "added_rows_count" => ADDED_ROWS,
            "existing_rows_count" => EXISTING_ROWS,
            "partitions" => PARTITIONS,
            "sequence_number" => MANIFEST_SEQUENCE_NUMBER,
            "content" => MANIFEST_CONTENT,
            "first_row_id" => MANIFEST_FIRST_ROW_ID,
            _ => UNKNOWN,
        },
        (Records::ManifestFiles, Some(PARTITIONS)) => match name {
            "contains_null" => CONTAINS_NULL,
            "lower_bound" => LOWER_BOUND,
            "upper_bound" => UPPER_BOUND,
            _ => UNKNOWN,
        },
        _ => UNKNOWN,
    }
}
