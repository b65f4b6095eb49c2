//! A reader's place in a table's history. It is stored data: fields are only ever added.

use serde::{Deserialize, Serialize};

use crate::model::{ChangesOptions, Deletes, Dialect, Shape};

/// Where a reader is: a replica that has applied every step so far equals the table at
/// [`snapshot_id`](Self::snapshot_id).
///
/// Store it with serde beside the replica, or in a [`CursorFile`](crate::CursorFile).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cursor {
    /// The version of this format: 1.
    pub version: u32,
    /// The table's UUID, which a v1 table may lack.
    pub table_uuid: Option<String>,
    /// The head of the last step; `None` for the empty table.
    pub snapshot_id: Option<i64>,
    /// That snapshot's sequence number.
    pub sequence_number: i64,
    /// That snapshot's commit time.
    pub timestamp_ms: i64,
    /// The table schema that the last step's rows were in.
    pub schema_id: i32,
    /// A checksum of the options that decide what the replica holds.
    pub options_fingerprint: String,
    /// The reason for each fallback of the last step.
    pub fell_back: Vec<String>,
}

impl Cursor {
    pub(super) const VERSION: u32 = 1;
}

/// Leaves out options at their default, so that adding an option changes no fingerprint, and
/// those that change only the steps, so that a reload with `net` can go on without it.
pub(super) fn fingerprint(options: &ChangesOptions) -> String {
    use serde_json::json;
    let ChangesOptions {
        key,
        updates,
        net: _,
        columns,
        filter,
        deletes,
        dialect,
        shape,
        steps: _,
        compactions: _,
    } = options;
    let set = [
        key.as_ref().map(|key| json!(["key", key])),
        updates.map(|updates| json!(["updates", updates])),
        columns.as_ref().map(|columns| json!(["columns", columns])),
        filter.as_ref().map(|filter| json!(["filter", filter])),
        (*deletes != Deletes::Rows).then(|| json!(["deletes", deletes])),
        (*dialect != Dialect::Iceberg).then(|| json!(["dialect", dialect])),
        (*shape != Shape::Rows).then(|| json!(["shape", shape])),
    ];
    let text = serde_json::Value::from_iter(set.into_iter().flatten()).to_string();
    format!("{:08x}", crc32fast::hash(text.as_bytes()))
}
