//! A table as of one metadata file.

use std::hash::BuildHasher;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use foldhash::quality::FixedState;
use iceberg::spec::{NestedFieldRef, SchemaRef, prune_columns};

use super::metadata::{Snapshot, SnapshotRef, TableMetadata};
use crate::model::{Error, Result};
use crate::storage::Files;

/// An Iceberg table as of one commit, with the means to read its files. Clones are cheap.
#[derive(Clone)]
pub struct LoadedTable {
    pub(crate) name: String,
    pub(crate) metadata: Arc<TableMetadata>,
    pub(crate) location: Option<String>,
    pub(crate) files: Files,
    /// The metadata file, if it was picked for want of a version hint.
    pub(crate) guessed_file: Option<String>,
    /// What a bound such as '2 hours ago' counts from, so that it names one snapshot in a query.
    pub(crate) loaded_at: DateTime<Utc>,
    /// Snapshots that the metadata no longer shows, as a cursor remembers them.
    pub(crate) recalled: Vec<Snapshot>,
}

impl std::fmt::Debug for LoadedTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LoadedTable")
            .field("name", &self.name)
            .field("current_snapshot_id", &self.metadata.current_snapshot_id)
            .finish_non_exhaustive()
    }
}

impl LoadedTable {
    /// The name used in errors and plans.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A name that tells it, read in one schema, from other tables and versions of that name.
    pub(crate) fn versioned_name(&self, schema_id: i32) -> String {
        let current = self.metadata.current_snapshot_id;
        let identity = (self.uuid(), self.last_updated_ms(), current, schema_id);
        format!("{}@{:08x}", self.name, FixedState::default().hash_one(identity) as u32)
    }

    /// The metadata file that it was loaded from, unless it was built in memory.
    pub fn metadata_location(&self) -> Option<&str> {
        self.location.as_deref()
    }

    /// The table's identity, which a v1 table may lack.
    pub fn uuid(&self) -> Option<&str> {
        self.metadata.uuid.as_deref()
    }

    /// The highest sequence number of any commit; 0 in format v1.
    pub fn last_sequence_number(&self) -> i64 {
        self.metadata.last_sequence_number
    }

    /// When this metadata was written, in milliseconds since the Unix epoch.
    pub fn last_updated_ms(&self) -> i64 {
        self.metadata.last_updated_ms
    }

    /// The id of the table's current schema.
    pub fn current_schema_id(&self) -> i32 {
        self.metadata.current_schema_id
    }

    /// The schema with this id.
    pub fn schema(&self, id: i32) -> Result<SchemaRef> {
        let found = self.metadata.schemas.iter().find(|(other, _)| *other == id);
        let missing =
            || Err(Error::corrupt("the table's metadata", format_args!("it lacks schema {id}")));
        found
            .map_or_else(missing, |(_, schema)| schema.clone())
            .map_err(|error| error.in_table(&self.name))
    }

    /// The retained snapshots of all branches, oldest first.
    pub fn snapshots(&self) -> &[Snapshot] {
        &self.metadata.snapshots
    }

    /// The snapshot with this id, unless it has expired.
    pub fn snapshot(&self, id: i64) -> Option<&Snapshot> {
        match self.metadata.snapshot_positions.get(&id) {
            Some(at) => self.snapshots().get(*at),
            None => self.recalled.iter().find(|snapshot| snapshot.snapshot_id == id),
        }
    }

    /// Lets `snapshot` be read by its id, if the metadata lacks it and its manifest list is there.
    pub(crate) async fn recall(&mut self, snapshot: Snapshot) -> Result<()> {
        let is_shown = self.snapshot(snapshot.snapshot_id).is_some();
        let Some(list) = snapshot.manifest_list.as_ref().filter(|_| !is_shown) else {
            return Ok(());
        };
        // Without the right to list, a missing file is a forbidden one.
        match self.files.size(list).await {
            Ok(_) => self.recalled.push(snapshot),
            Err(error) if error.is_retryable() => return Err(error),
            Err(error) => tracing::debug!("snapshot {} is gone: {error}", snapshot.snapshot_id),
        }
        Ok(())
    }

    pub(crate) fn is_recalled(&self, id: i64) -> bool {
        self.recalled.iter().any(|snapshot| snapshot.snapshot_id == id)
    }

    /// The head of `main`, unless the table was never written to.
    pub fn current_snapshot(&self) -> Option<&Snapshot> {
        self.snapshot(self.metadata.current_snapshot_id?)
    }

    /// The branches and tags, by name.
    pub fn refs(&self) -> impl Iterator<Item = (&str, &SnapshotRef)> {
        self.metadata.refs.iter().map(|(name, reference)| (name.as_str(), reference))
    }

    /// The snapshot `id` and its retained ancestors, newest first.
    pub(crate) fn lineage(&self, id: Option<i64>) -> impl Iterator<Item = &Snapshot> {
        let first = id.and_then(|id| self.snapshot(id));
        // The limit ends a cycle in damaged metadata.
        std::iter::successors(first, |child| self.snapshot(child.parent_snapshot_id?))
            .take(self.snapshots().len() + self.recalled.len())
    }

    /// The columns that hold the fields `ids`, cut down to them, as the latest schema with all
    /// of them has them. Equality deletes outlive the columns of their keys.
    pub(crate) fn columns_down_to(&self, ids: &[i32]) -> Option<Vec<NestedFieldRef>> {
        let mut schemas =
            self.metadata.schemas.iter().rev().filter_map(|(_, schema)| schema.as_ref().ok());
        let schema =
            schemas.find(|schema| ids.iter().all(|id| schema.field_by_id(*id).is_some()))?;
        let pruned = prune_columns(schema, ids.iter().copied(), true).ok()?;
        Some(pruned.to_struct_type()?.fields().to_vec())
    }
}
