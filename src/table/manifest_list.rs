//! Reads the list of a snapshot's manifests.

use std::sync::Arc;

use super::Snapshot;
use super::avro::{AvroType, Container, Cursor, Decoded};
use crate::model::{Result, Value};
use crate::storage::Files;

pub(crate) type ManifestList = Arc<Vec<Arc<ManifestFile>>>;

/// A manifest, as a manifest list describes it.
#[derive(Clone, Debug, Default)]
pub(crate) struct ManifestFile {
    pub path: String,
    pub length: Option<u64>,
    /// `None` only for v1 snapshots that name their manifests directly.
    pub spec_id: Option<i32>,
    pub holds_deletes: bool,
    /// No live file in it is newer than this.
    pub sequence_number: i64,
    /// No live file in it is older than this.
    pub min_sequence_number: i64,
    pub added_by: Option<i64>,
    pub live_files: Option<u64>,
    pub first_row_id: Option<i64>,
    pub partitions: Vec<PartitionSummary>,
    /// Stands for the manifest less the files that this snapshot added.
    pub undoing: Option<i64>,
}

/// The values of one partition field in a manifest.
#[derive(Clone, Debug, Default)]
pub(crate) struct PartitionSummary {
    pub contains_null: bool,
    pub lower: Option<Box<[u8]>>,
    pub upper: Option<Box<[u8]>>,
}

impl ManifestFile {
    /// Equal for two entries exactly when they stand for the same files with the same inherited values.
    pub fn identity(&self) -> (&str, i64, Option<i64>, Option<i64>) {
        (&self.path, self.sequence_number, self.first_row_id, self.undoing)
    }

    fn memory_size(&self) -> usize {
        let bounds =
            self.partitions.iter().flat_map(|summary| [&summary.lower, &summary.upper]).flatten();
        let summaries =
            size_of_val(&self.partitions[..]) + bounds.map(|bound| bound.len() + 16).sum::<usize>();
        size_of::<Self>() + 64 + self.path.len() + summaries
    }
}

pub(crate) async fn read_manifest_list(files: &Files, snapshot: &Snapshot) -> Result<ManifestList> {
    let Some(location) = &snapshot.manifest_list else {
        let problem = || {
            files.corrupt(&format!("snapshot {}", snapshot.snapshot_id), "it names no manifests")
        };
        let paths = snapshot.manifests.as_ref().ok_or_else(problem)?;
        let named =
            |path: &String| Arc::new(ManifestFile { path: path.clone(), ..Default::default() });
        return Ok(Arc::new(paths.iter().map(named).collect()));
    };
    let load = async {
        let bytes = files.read(location).await?;
        let manifests =
            decode(&bytes, snapshot).map_err(|problem| files.corrupt(location, problem))?;
        let size = manifests.iter().map(|manifest| manifest.memory_size()).sum();
        Ok((manifests, size))
    };
    let key = files.cache_key(location, "");
    files.caches.manifest_lists.get_or_load(key, &files.metrics.manifest_cache_hits, load).await
}

fn decode(bytes: &[u8], snapshot: &Snapshot) -> Decoded<Vec<Arc<ManifestFile>>> {
    let mut manifests = Vec::new();
    let last_block = Container::open(bytes)?.for_each(|kind, cursor| {
        manifests.push(Arc::new(manifest_file(kind, cursor)?));
        Ok(())
    })?;
    // A file cut between two blocks is valid Avro, and nothing records a list's length. Such a
    // cut follows the header or a full block. Summaries can be wrong, so only then do they count.
    const FULL_BLOCK: usize = 16_000;
    let total =
        |key| snapshot.summary(key).and_then(|total| total.parse::<u64>().ok()).unwrap_or(0);
    let expected = total("total-data-files").saturating_add(total("total-delete-files"));
    let listed =
        manifests.iter().try_fold(0u64, |sum, manifest| sum.checked_add(manifest.live_files?));
    if let Some(listed) = listed
        && listed < expected
        && (manifests.is_empty() || last_block >= FULL_BLOCK)
    {
        return Err(format!("it lists {listed} of its snapshot's {expected} files").into());
    }
    Ok(manifests)
}

fn manifest_file(kind: &AvroType, cursor: &mut Cursor) -> Decoded<ManifestFile> {
    let mut manifest = ManifestFile::default();
    let (mut added, mut existing) = (None::<u32>, None::<u32>);
    cursor.record(kind, |id, kind, cursor| {
        match id {
            500 => manifest.path = cursor.text(kind)?.unwrap_or_default().to_owned(),
            501 => manifest.length = cursor.integer(kind)?,
            502 => manifest.spec_id = cursor.integer(kind)?,
            503 => manifest.added_by = cursor.integer(kind)?,
            504 => added = cursor.integer(kind)?,
            505 => existing = cursor.integer(kind)?,
            507 => manifest.partitions = cursor.list(kind, partition_summary)?,
            515 => manifest.sequence_number = cursor.integer(kind)?.unwrap_or(0),
            516 => manifest.min_sequence_number = cursor.integer(kind)?.unwrap_or(0),
            517 => match cursor.integer(kind)?.unwrap_or(0) {
                content @ (0 | 1) => manifest.holds_deletes = content == 1,
                _ => return Err("a manifest has an unknown kind of content".into()),
            },
            520 => manifest.first_row_id = cursor.integer(kind)?,
            _ => cursor.skip(kind)?,
        }
        Ok(())
    })?;
    if manifest.path.is_empty() || manifest.spec_id.is_none() {
        return Err("an entry lacks its manifest's path or partition spec".into());
    }
    manifest.live_files =
        added.zip(existing).map(|(added, existing)| u64::from(added) + u64::from(existing));
    Ok(manifest)
}

fn partition_summary(kind: &AvroType, cursor: &mut Cursor) -> Decoded<PartitionSummary> {
    let mut summary = PartitionSummary { contains_null: true, ..Default::default() };
    cursor.record(kind, |id, kind, cursor| {
        match id {
            509 => summary.contains_null = cursor.value(kind)? != Some(Value::Int(0)),
            510 => summary.lower = cursor.bytes(kind)?.map(Into::into),
            511 => summary.upper = cursor.bytes(kind)?.map(Into::into),
            _ => cursor.skip(kind)?,
        }
        Ok(())
    })?;
    Ok(summary)
}
