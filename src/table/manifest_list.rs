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
            list.check_whole(self, snapshot, location).await?;
            let size = list.manifests.iter().map(|manifest| manifest.memory_size()).sum();
            Ok((list.manifests, size))
        };
        let key = files.cache_key(location, "");
        files.caches.manifest_lists.get_or_load(key, &files.metrics.manifest_cache_hits, load).await
    }

    /// Whether the header of a snapshot's manifest list names a parent, if it is there and tells.
    /// Catalogs and expiry take a parent out of the metadata, and leave that.
    pub(crate) async fn list_names_a_parent(&self, snapshot: &Snapshot) -> Result<Option<bool>> {
        Ok(StoredList::unless_lost(&self.files, Some(snapshot)).await?.and_then(|at| at.has_parent))
    }
}

/// A list as its file holds it, which may be cut short.
struct StoredList {
    manifests: Vec<Arc<ManifestFile>>,
    blocks: Vec<BlockSize>,
    has_parent: Option<bool>,
}

impl StoredList {
    async fn read(files: &Files, location: &str) -> Result<Self> {
        let bytes = files.read(location).await?;
        Self::decode(&bytes).map_err(|problem| problem.in_file(files, location))
    }

    async fn unless_lost(files: &Files, snapshot: Option<&Snapshot>) -> Result<Option<Self>> {
        let location = snapshot.and_then(|snapshot| snapshot.manifest_list.as_ref());
        let Some(location) = location else { return Ok(None) };
        match Self::read(files, location).await {
            Err(Error::Damaged(_)) => Ok(None),
            list => list.map(Some),
        }
    }

    fn decode(bytes: &[u8]) -> Decoded<Self> {
        let mut manifests = Vec::new();
        let container = Container::open(bytes, Records::ManifestFiles)?;
        let has_parent = container.header.has_parent;
        let blocks = container.for_each(|kind, cursor| {
            manifests.push(Arc::new(manifest_file(kind, cursor)?));
            Ok(())
        })?;
        Ok(Self { manifests, blocks, has_parent })
    }

    fn live_files(&self) -> Option<i128> {
        self.manifests.iter().map(|manifest| manifest.live_files.map(i128::from)).sum()
    }

    /// Holds it to the summary's totals, or without those to its parent's list and its commit's counts.
    async fn check_whole(
        &self,
        table: &LoadedTable,
        snapshot: &Snapshot,
        location: &str,
    ) -> Result<()> {
        let Some(listed) = self.live_files() else { return Ok(()) };
        let has_own_counts = sum_of(snapshot, &ADDED_FILES) + sum_of(snapshot, &REMOVED_FILES) > 0;
        let has_totals = snapshot.summary(TOTAL_FILES[0]).is_some();
        let total = (has_totals || !has_own_counts || self.ends_in_a_short_block())
            .then(|| sum_of(snapshot, &TOTAL_FILES));
        if total.is_some_and(|total| listed >= total) {
            return Ok(());
        }
        let parent = snapshot.parent_snapshot_id.and_then(|id| table.snapshot(id));
        let parent = Self::unless_lost(&table.files, parent).await?;
        let before = parent.as_ref().and_then(Self::live_files);
        let total = total.unwrap_or(before.unwrap_or(0) + growth(snapshot));
        if listed >= total
            || self.is_whole(table, snapshot, parent.as_ref()).await?
            || self.count_entries(table).await? >= total
        {
            return Ok(());
        }
        Err(table
            .files
            .corrupt(location, format!("it lists {listed} of its snapshot's {total} files")))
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
    async fn is_whole(
        &self,
        table: &LoadedTable,
        snapshot: &Snapshot,
        parent: Option<&Self>,
    ) -> Result<bool> {
        let is_first = snapshot.parent_snapshot_id.is_none()
            && snapshot.sequence_number <= 1
            && self.has_parent != Some(true)
            && !table.is_recalled(snapshot.snapshot_id);
        let before = parent.map_or(is_first.then_some(0), Self::live_files);
        let (listed, added) = (self.live_files(), sum_of(snapshot, &ADDED_FILES));
        let own = || self.manifests.iter().filter(|at| at.added_by == Some(snapshot.snapshot_id));
        let removed: i128 = own().map(|manifest| i128::from(manifest.removed_files)).sum();
        let leads_here = |growth| before.is_some_and(|before| listed == Some(before + growth));
        if leads_here(growth(snapshot)) || (removed > 0 && leads_here(added - removed)) {
            return Ok(true);
        }
        // Some writers drop a manifest and count that nowhere. The parent's list shows their blocks.
        let has_own_files =
            own().filter_map(|at| at.added_files).map(i128::from).sum::<i128>() >= added;
        let may_have_dropped =
            matches!(snapshot.operation(), Some("overwrite" | "delete" | "replace"))
                && has_own_files
                && parent.is_some_and(|parent| parent.blocks.len() == 1);
        if may_have_dropped && self.ends_in_a_short_block() {
            return Ok(true);
        }
        let is_child = |other: &&Snapshot| other.parent_snapshot_id == Some(snapshot.snapshot_id);
        let child = table.snapshots().iter().find(is_child);
        let after =
            Self::unless_lost(&table.files, child).await?.and_then(|list| list.live_files());
        Ok(match child.zip(after) {
            Some((child, after)) => listed == Some(after - growth(child)),
            None => before.is_none() && self.ends_in_a_short_block(),
        })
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

/// How many more files than its parent a snapshot has, by its own counts.
fn growth(snapshot: &Snapshot) -> i128 {
    sum_of(snapshot, &ADDED_FILES) - sum_of(snapshot, &REMOVED_FILES)
}

/// Writers leave a count of 0 out of the summary.
fn sum_of(snapshot: &Snapshot, keys: &[&str]) -> i128 {
    let counts = keys.iter().filter_map(|key| snapshot.count(key));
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
            ids::DELETED_FILES => manifest.removed_files = cursor.quantity(kind)?.unwrap_or(0),
            ids::ADDED_ROWS => manifest.added_rows = cursor.quantity(kind)?,
            ids::EXISTING_ROWS => manifest.existing_rows = cursor.quantity(kind)?,
            ids::PARTITIONS => manifest.partitions = cursor.list(kind, partition_summary)?,
            ids::MANIFEST_SEQUENCE_NUMBER => {
                manifest.sequence_number = cursor.integer(kind)?.unwrap_or(0)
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
    manifest.added_files = added;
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
