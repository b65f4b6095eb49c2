//! A reader's place in a table's history. It is stored data: fields are only ever added.

use serde::{Deserialize, Serialize};
use url::Url;

use crate::model::{ChangesOptions, Deletes, Dialect, Shape};
use crate::request::Commit;
use crate::table::{LoadedTable, Snapshot};

/// Where a reader is: a replica that has applied every step so far equals the table at
/// [`snapshot_id`](Self::snapshot_id).
///
/// Store it with serde beside the replica, or in a [`CursorFile`](crate::CursorFile).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cursor {
    /// The version of this format: 1 for a table, and 2 for a view.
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
    /// That snapshot's manifest list, from which a reader goes on once the table no longer shows it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manifest_list: Option<String>,
    /// How many data and delete files that list should have, by the snapshot's summary.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub total_files: Option<u64>,
    /// Its place in a view. The fields above are then those of the latest commit among its tables.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub view: Option<Box<ViewCursor>>,
}

/// Where a reader is in a view.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ViewCursor {
    /// A checksum of the query.
    pub query: String,
    /// A checksum of the ids and types of the columns that it reads.
    pub columns: String,
    /// Its place in each table, in the order of their names; `None` before the view's first rows.
    pub tables: Option<Vec<TableCursor>>,
}

/// Where a reader of a view is in one of its tables.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TableCursor {
    /// The table's name in a bound of the view.
    pub name: String,
    /// The table's [full name](crate::TableSource::full_name).
    pub source: Option<String>,
    /// The place.
    pub cursor: Cursor,
}

impl Cursor {
    pub(super) const VERSION: u32 = 1;
    pub(super) const VERSION_OF_VIEW: u32 = 2;

    pub(in crate::feed) fn at(
        table: &LoadedTable,
        snapshot_id: Option<i64>,
        schema_id: i32,
        options: &ChangesOptions,
    ) -> Self {
        let snapshot = snapshot_id.and_then(|id| table.snapshot(id));
        let manifest_list = snapshot.and_then(|snapshot| snapshot.manifest_list.clone());
        Cursor {
            version: Self::VERSION,
            table_uuid: table.uuid().map(str::to_owned),
            snapshot_id,
            sequence_number: snapshot.map_or(0, |snapshot| snapshot.sequence_number),
            timestamp_ms: snapshot.map_or(0, |snapshot| snapshot.timestamp_ms),
            schema_id,
            options_fingerprint: fingerprint(options),
            fell_back: Vec::new(),
            manifest_list: manifest_list.filter(|location| !may_hold_a_secret(location)),
            total_files: snapshot.and_then(Snapshot::total_files),
            view: None,
        }
    }

    /// Labels a step that no reader goes on from.
    pub(crate) fn of_commit(commit: Commit) -> Self {
        Cursor {
            version: Self::VERSION,
            table_uuid: None,
            snapshot_id: Some(commit.snapshot_id),
            sequence_number: commit.sequence_number,
            timestamp_ms: commit.timestamp_ms,
            schema_id: 0,
            options_fingerprint: String::new(),
            fell_back: Vec::new(),
            manifest_list: None,
            total_files: None,
            view: None,
        }
    }

    /// What it remembers of its snapshot, if that is sure to be one of `table`.
    pub(in crate::feed) fn snapshot_in(&self, table: &LoadedTable) -> Option<Snapshot> {
        self.table_uuid
            .as_ref()
            .filter(|ours| table.uuid().is_some_and(|theirs| theirs.eq_ignore_ascii_case(ours)))?;
        let mut snapshot =
            Snapshot::of_list(self.snapshot_id?, self.manifest_list.clone()?, self.total_files);
        snapshot.sequence_number = self.sequence_number;
        snapshot.timestamp_ms = self.timestamp_ms;
        snapshot.schema_id = Some(self.schema_id);
        Some(snapshot)
    }
}

fn may_hold_a_secret(location: &str) -> bool {
    Url::parse(location).is_ok_and(|url| url.password().is_some() || url.query().is_some())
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
        plain_sql: _,
        policy: _,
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
