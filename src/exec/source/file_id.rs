//! Tells one copy of a data file from all others, as the key of a map.

use crate::table::{ContentFile, Partition};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct FileId {
    path: String,
    sequence_number: i64,
    partition: Partition,
    first_row_id: Option<i64>,
}

impl FileId {
    pub fn of(file: &ContentFile) -> Self {
        Self {
            path: file.path.clone(),
            sequence_number: file.sequence_number,
            partition: file.partition.clone(),
            first_row_id: file.first_row_id,
        }
    }
}
