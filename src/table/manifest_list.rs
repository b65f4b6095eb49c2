//! Reads the list of a snapshot's manifests.
//!
//! A list cut between two blocks is valid Avro, and nothing records its length. Only the totals
//! in the snapshot's summary show the loss, and writers get those wrong too. So a list that falls
//! short of them is read only if other evidence shows that it is whole.

use std::sync::Arc;

use super::avro::{AvroType, BlockSize, Container, Cursor, Decoded, Records, ids};
use super::manifest::read_manifest;
use super::manifest_file::{ManifestFile, PartitionSummary};
use super::{LoadedTable, Snapshot};
use crate::model::{Error, Result, Value};
use crate::storage::Files;

const TOTAL_FILES: [&str; 2] = ["total-data-files", "total-delete-files"];
const ADDED_FILES: [&str; 2] = ["added-data-files", "added-delete-files"];
const REMOVED_FILES: [&str; 2] = ["deleted-data-files", "removed-delete-files"];

pub(crate) type ManifestList = Arc<Vec<Arc<ManifestFile>>>;

impl LoadedTable {
    /// The manifests of one of this table's snapshots.
    pub(crate) async fn manifest_list(&self, snapshot: &Snapshot) -> Result<ManifestList> {
        let files = &self.files;
        let Some(location) = &snapshot.manifest_list else {
            let problem = || {
                files
                    .corrupt(&format!("snapshot {}", snapshot.snapshot_id), "it names no manifests")
            };
            let paths = snapshot.manifests.as_ref().ok_or_else(problem)?;
            let named =
                |path: &String| Arc::new(ManifestFile { path: path.clone(), ..Default::default() });
            return Ok(Arc::new(paths.iter().map(named).collect()));
        };
        let load = async {
            let list = StoredList::read(files, location).await?;
            let total = list.expected_files(self, snapshot).await?;
            if let Some(listed) = list.live_files()
                && listed < total
                && !list.is_whole(self, snapshot).await?
                && list.count_entries(self).await? < total
            {
                return Err(files.corrupt(
                    location,
                    format!("it lists {listed} of its snapshot's {total} files"),
                ));
            }
            let size = list.manifests.iter().map(|manifest| manifest.memory_size()).sum();
            Ok((list.manifests, size))
        };
        let key = files.cache_key(location, "");
        files.caches.manifest_lists.get_or_load(key, &files.metrics.manifest_cache_hits, load).await
    }
}

/// A list as its file holds it, which may be cut short.
struct StoredList {
    manifests: Vec<Arc<ManifestFile>>,
    blocks: Vec<BlockSize>,
}

impl StoredList {
    async fn read(files: &Files, location: &str) -> Result<Self> {
        let bytes = files.read(location).await?;
        Self::decode(&bytes).map_err(|problem| files.corrupt(location, problem))
    }

    fn decode(bytes: &[u8]) -> Decoded<Self> {
        let mut manifests = Vec::new();
        let blocks = Container::open(bytes, Records::ManifestFiles)?.for_each(|kind, cursor| {
            manifests.push(Arc::new(manifest_file(kind, cursor)?));
            Ok(())
        })?;
        Ok(Self { manifests, blocks })
    }

    fn live_files(&self) -> Option<i128> {
        self.manifests.iter().map(|manifest| manifest.live_files.map(i128::from)).sum()
    }

    /// The summary's totals. Without them, a list that may be cut is held to its commit's own counts.
    async fn expected_files(&self, table: &LoadedTable, snapshot: &Snapshot) -> Result<i128> {
        let has_own_counts = sum_of(snapshot, &ADDED_FILES) + sum_of(snapshot, &REMOVED_FILES) > 0;
        if snapshot.summary(TOTAL_FILES[0]).is_some()
            || !has_own_counts
            || self.ends_in_a_short_block()
        {
            return Ok(sum_of(snapshot, &TOTAL_FILES));
        }
        let before = match snapshot.parent_snapshot_id.and_then(|id| table.snapshot(id)) {
            Some(parent) => live_files_of(&table.files, parent).await?,
            None => None,
        };
        Ok(before.unwrap_or(0) + growth(snapshot))
    }

    /// The live files in its manifests, whatever it counts.
    async fn count_entries(&self, table: &LoadedTable) -> Result<i128> {
        let mut count = 0;
        for manifest in &self.manifests {
            count += read_manifest(&table.files, &table.metadata, manifest).await?.len() as i128;
        }
        Ok(count)
    }

    /// Whether the commit that leads to this list, or one that leads on from it, adds up.
    async fn is_whole(&self, table: &LoadedTable, snapshot: &Snapshot) -> Result<bool> {
        let is_first =
            snapshot.parent_snapshot_id.is_none_or(|id| id == -1) && snapshot.sequence_number <= 1;
        let before = match snapshot.parent_snapshot_id.and_then(|id| table.snapshot(id)) {
            Some(parent) => live_files_of(&table.files, parent).await?,
            None => is_first.then_some(0),
        };
        if before.is_some_and(|before| self.live_files() == Some(before + growth(snapshot))) {
            return Ok(true);
        }
        let is_child = |other: &&Snapshot| other.parent_snapshot_id == Some(snapshot.snapshot_id);
        if let Some(child) = table.snapshots().iter().find(is_child)
            && let Some(after) = live_files_of(&table.files, child).await?
        {
            return Ok(self.live_files() == Some(after - growth(child)));
        }
        Ok(before.is_none() && self.ends_in_a_short_block())
    }

    /// A cut follows the header or a full block. Writers fill theirs to 16,000 bytes or
    /// 100 records at least, unless the file's other blocks show otherwise.
    fn ends_in_a_short_block(&self) -> bool {
        match &self.blocks[..] {
            [] => false,
            [only] => only.bytes < 16_000 && only.records < 100,
            [earlier @ .., last] => earlier
                .iter()
                .all(|full| last.records < full.records && last.bytes < full.bytes / 10 * 9),
        }
    }
}

/// The files that a snapshot's list counts, unless that list is lost.
async fn live_files_of(files: &Files, snapshot: &Snapshot) -> Result<Option<i128>> {
    let Some(location) = &snapshot.manifest_list else { return Ok(None) };
    match StoredList::read(files, location).await {
        Ok(list) => Ok(list.live_files()),
        Err(Error::Damaged(_)) => Ok(None),
        Err(error) => Err(error),
    }
}

/// How many more files than its parent a snapshot has, by its own counts.
fn growth(snapshot: &Snapshot) -> i128 {
    sum_of(snapshot, &ADDED_FILES) - sum_of(snapshot, &REMOVED_FILES)
}

/// Writers leave a count of 0 out of the summary.
fn sum_of(snapshot: &Snapshot, keys: &[&str]) -> i128 {
    let counts = keys.iter().filter_map(|key| snapshot.summary(key)?.parse::<u64>().ok());
    counts.map(i128::from).sum()
}

fn manifest_file(kind: &AvroType, cursor: &mut Cursor) -> Decoded<ManifestFile> {
    let mut manifest = ManifestFile::default();
    let (mut added, mut existing) = (None, None);
    cursor.record(kind, |id, kind, cursor| {
        match id {
            ids::MANIFEST_PATH => manifest.path = cursor.text(kind)?.unwrap_or_default().to_owned(),
            ids::MANIFEST_LENGTH => manifest.length = cursor.quantity(kind)?,
            ids::SPEC_ID => manifest.spec_id = cursor.integer(kind)?,
            ids::ADDED_SNAPSHOT_ID => manifest.added_by = cursor.integer(kind)?,
            ids::ADDED_FILES => added = cursor.quantity(kind)?,
            ids::EXISTING_FILES => existing = cursor.quantity(kind)?,
            ids::DELETED_FILES => manifest.records_removals = cursor.quantity(kind)? > Some(0),
            ids::PARTITIONS => manifest.partitions = cursor.list(kind, partition_summary)?,
            ids::MANIFEST_SEQUENCE_NUMBER => {
                manifest.sequence_number = cursor.integer(kind)?.unwrap_or(0)
            }
            ids::MIN_SEQUENCE_NUMBER => {
                manifest.min_sequence_number = cursor.integer(kind)?.unwrap_or(0)
            }
            ids::MANIFEST_CONTENT => match cursor.integer(kind)?.unwrap_or(0) {
                content @ (0 | 1) => manifest.holds_deletes = content == 1,
                _ => return Err("a manifest has an unknown kind of content".into()),
            },
            ids::MANIFEST_FIRST_ROW_ID => manifest.first_row_id = cursor.integer(kind)?,
            _ => cursor.skip(kind)?,
        }
        Ok(())
    })?;
    if manifest.path.is_empty() || manifest.spec_id.is_none() {
        return Err("an entry lacks its manifest's path or partition spec".into());
    }
    manifest.live_files = added.zip(existing).map(|(added, existing)| added + existing);
    Ok(manifest)
}

fn partition_summary(kind: &AvroType, cursor: &mut Cursor) -> Decoded<PartitionSummary> {
    let mut summary = PartitionSummary { contains_null: true, ..Default::default() };
    cursor.record(kind, |id, kind, cursor| {
        match id {
            ids::CONTAINS_NULL => {
                summary.contains_null = cursor.value(kind)? != Some(Value::Int(0))
            }
            ids::LOWER_BOUND => summary.lower = cursor.bytes(kind)?.map(Into::into),
            ids::UPPER_BOUND => summary.upper = cursor.bytes(kind)?.map(Into::into),
            _ => cursor.skip(kind)?,
        }
        Ok(())
    })?;
    Ok(summary)
}
