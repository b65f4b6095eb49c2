//! The columns for which Iceberg reserves field ids.

use iceberg::metadata_columns::{
    RESERVED_COL_NAME_POS, RESERVED_COL_NAME_ROW_ID, RESERVED_FIELD_ID_POS,
    RESERVED_FIELD_ID_ROW_ID, delete_file_path_field, delete_file_pos_field,
};
use iceberg::spec::{NestedField, NestedFieldRef, PrimitiveType};

use crate::table::reserved_name;

/// A row's position in its file, as a column to read.
pub(crate) fn position_field() -> NestedFieldRef {
    reserved_long(RESERVED_FIELD_ID_POS, RESERVED_COL_NAME_POS)
}

/// A row's v3 id, stored or inherited, as a column to read.
pub(crate) fn row_id_field() -> NestedFieldRef {
    reserved_long(RESERVED_FIELD_ID_ROW_ID, RESERVED_COL_NAME_ROW_ID)
}

fn reserved_long(id: i32, name: &str) -> NestedFieldRef {
    NestedField::optional(id, reserved_name(name), PrimitiveType::Long.into()).into()
}

/// The columns of a position delete file: a data file's path, and a position in it.
pub(super) fn position_delete_fields() -> Vec<NestedFieldRef> {
    vec![delete_file_path_field().clone(), delete_file_pos_field().clone()]
}
