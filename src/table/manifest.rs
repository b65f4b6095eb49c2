//! Reads the live files of a manifest, with what they inherit from its manifest list entry.

use std::sync::Arc;

use iceberg::metadata_columns::RESERVED_FIELD_ID_DELETE_FILE_PATH;
use iceberg::spec::Transform;
use itertools::Itertools;

use super::avro::{AvroType, Container, Cursor, Decoded, Problem, Records, ids};
use super::statistics::{Statistic, Statistics};
use super::{
    Content, ContentFile, FileFormat, ManifestFile, Partition, PartitionField, Snapshot,
    TableMetadata,
};
use crate::model::{Result, Value};
use crate::storage::Files;

pub(crate) type Manifest = Vec<Arc<ContentFile>>;

const EXISTING: u8 = 0;
const ADDED: u8 = 1;
const DELETED: u8 = 2;

const DATA: u8 = 0;
const POSITION_DELETES: u8 = 1;
const EQUALITY_DELETES: u8 = 2;

pub(crate) async fn read_manifest(
    files: &Files,
    table: &TableMetadata,
    manifest: &ManifestFile,
) -> Result<Arc<Manifest>> {
    let load = async {
        let bytes = files.read(&manifest.path).await?;
        files.metrics.manifests_read.add(1);
        let live = decode(&bytes, table, manifest)
            .map_err(|problem| problem.in_file(files, &manifest.path))?;
        let size = live.iter().map(|file| file.memory_size()).sum();
        Ok((live, size))
    };
    let inherited = format!("{} {:?}", manifest.sequence_number, manifest.first_row_id);
    let key = files.cache_key(&manifest.path, inherited);
    let live: Arc<Manifest> =
        files.caches.manifests.get_or_load(key, &files.metrics.manifest_cache_hits, load).await?;
    if manifest.undoing.is_none() && !manifest.is_one_kind_of_it {
        return Ok(live);
    }
    let is_meant = |file: &&Arc<ContentFile>| {
        (manifest.undoing.is_none() || file.added_by != manifest.undoing)
            && (!manifest.is_one_kind_of_it || file.is_deletes() == manifest.holds_deletes)
    };
    Ok(Arc::new(live.iter().filter(is_meant).cloned().collect()))
}

fn decode(bytes: &[u8], table: &TableMetadata, manifest: &ManifestFile) -> Decoded<Manifest> {
    let container = Container::open(bytes, Records::ManifestEntries)?;
    let spec_id = manifest.spec_id.or(container.header.spec_id).unwrap_or(0);
    let spec = table
        .specs
        .get(&spec_id)
        .ok_or_else(|| format!("the table has no partition spec {spec_id}"))?;
    let mut live = Vec::new();
    let mut next_row_id = manifest.first_row_id;
    container.for_each(|kind, cursor| {
        let (mut status, mut snapshot_id, mut sequence_number, mut file) = (None, None, None, None);
        cursor.record(kind, |id, kind, cursor| {
            match id {
                ids::STATUS => status = cursor.integer(kind)?,
                ids::SNAPSHOT_ID => snapshot_id = cursor.integer(kind)?,
                ids::DATA_FILE => file = Some(content_file(kind, cursor, spec_id, spec)?),
                ids::SEQUENCE_NUMBER => sequence_number = cursor.integer(kind)?,
                _ => cursor.skip(kind)?,
            }
            Ok(())
        })?;
        let mut file = file.ok_or("an entry has no file")?;
        match status {
            Some(DELETED) => return Ok(()),
            Some(ADDED) => file.added_by = snapshot_id.or(manifest.added_by),
            Some(EXISTING) if sequence_number.is_some() || manifest.sequence_number == 0 => {}
            // Against the spec, it has no age. Only an equality delete needs that exactly.
            Some(EXISTING) => match file.content {
                Content::Data => {
                    (sequence_number, file.at_latest) = (Some(0), Some(manifest.sequence_number))
                }
                Content::PositionDeletes | Content::DeletionVector(_) => {}
                Content::EqualityDeletes(_) => {
                    let reason = format!("the entry of {} lacks a sequence number", file.path);
                    return Err(Problem::unsupported(reason));
                }
            },
            _ => return Err("an entry lacks its status".into()),
        }
        if file.equality_ids().is_some() && !file.partition.is_known() {
            let reason = format!("it does not say which partition {} deletes from", file.path);
            return Err(Problem::unsupported(reason));
        }
        let commit =
            snapshot_id.or(manifest.added_by).and_then(|id| table.snapshot_positions.get(&id));
        let commit = commit.and_then(|at| table.snapshots.get(*at));
        file.schema_id = commit.and_then(|commit| commit.schema_id);
        file.is_by_iceberg_java = commit.is_some_and(Snapshot::is_by_iceberg_java);
        file.sequence_number = sequence_number.unwrap_or(manifest.sequence_number);
        if file.first_row_id.is_none() {
            file.first_row_id = next_row_id;
            next_row_id = next_row_id.and_then(|id| id.checked_add_unsigned(file.record_count));
        }
        live.push(Arc::new(file));
        Ok(())
    })?;
    let is_short = manifest.length.is_some_and(|length| (bytes.len() as u64) < length);
    if is_short && !has_what_was_counted(&live, manifest) {
        return Err("it is shorter than its manifest list says".into());
    }
    Ok(live)
}

/// A file cut between two blocks is valid Avro, and its recorded length can be wrong. So can its
/// counts: ClickHouse gives each manifest those of its whole commit. One that holds is enough.
fn has_what_was_counted(live: &Manifest, counted: &ManifestFile) -> bool {
    let files = live.len() as u64;
    let rows = live.iter().fold(0u64, |rows, file| rows.saturating_add(file.record_count));
    let counted_rows = counted.added_rows.zip(counted.existing_rows).map(|(new, old)| new + old);
    counted.live_files.is_some_and(|expected| files >= expected)
        || (rows > 0 && counted_rows == Some(rows))
        || (counted.added_files == Some(files) && counted.existing_rows == Some(0))
}

fn content_file(
    kind: &AvroType,
    cursor: &mut Cursor,
    spec_id: i32,
    spec: &[PartitionField],
) -> Decoded<ContentFile> {
    let mut file = ContentFile::default();
    let (mut content, mut format) = (DATA, "");
    let (mut equality_ids, mut offset, mut length) = (Vec::new(), None, None);
    let (mut stored_partition, mut maps) = (Vec::new(), Vec::new());
    cursor.record(kind, |id, kind, cursor| {
        match id {
            ids::FILE_PATH => file.path = cursor.text(kind)?.unwrap_or_default().to_owned(),
            ids::FILE_FORMAT => format = cursor.text(kind)?.unwrap_or_default(),
            ids::PARTITION => cursor.record(kind, |id, kind, cursor| {
                stored_partition.push((id, cursor.value(kind)?));
                Ok(())
            })?,
            ids::RECORD_COUNT => file.record_count = cursor.quantity(kind)?.unwrap_or(0),
            ids::FILE_SIZE => file.size = cursor.quantity(kind)?.unwrap_or(0),
            ids::VALUE_COUNTS => maps.push((Statistic::Values, encoded_map(kind, cursor, false)?)),
            ids::NULL_COUNTS => maps.push((Statistic::Nulls, encoded_map(kind, cursor, false)?)),
            ids::LOWER_BOUNDS => maps.push((Statistic::Lower, encoded_map(kind, cursor, true)?)),
            ids::UPPER_BOUNDS => maps.push((Statistic::Upper, encoded_map(kind, cursor, true)?)),
            ids::NAN_COUNTS => maps.push((Statistic::Nans, encoded_map(kind, cursor, false)?)),
            ids::KEY_METADATA => {
                file.is_encrypted = cursor.bytes(kind)?.is_some_and(|key| !key.is_empty())
            }
            ids::FILE_CONTENT => content = cursor.integer(kind)?.unwrap_or(DATA),
            ids::EQUALITY_IDS => {
                equality_ids =
                    cursor.list(kind, |kind, cursor| Ok(cursor.integer(kind)?.unwrap_or(-1)))?
            }
            ids::FILE_FIRST_ROW_ID => file.first_row_id = cursor.integer(kind)?,
            ids::REFERENCED_DATA_FILE => {
                file.referenced_file = cursor.text(kind)?.map(str::to_owned)
            }
            ids::CONTENT_OFFSET => offset = cursor.quantity(kind)?,
            ids::CONTENT_SIZE => length = cursor.quantity(kind)?,
            _ => cursor.skip(kind)?,
        }
        Ok(())
    })?;
    if file.path.is_empty() {
        return Err("an entry lacks its file's path".into());
    }
    file.format = FileFormat::named(format);
    file.statistics = Statistics::new(&maps);
    file.partition = partition(stored_partition, spec_id, spec);
    file.referenced_file.take_if(|path| path.is_empty());
    equality_ids.sort_unstable();
    equality_ids.dedup();

    file.content = match (content, offset) {
        (DATA, _) => Content::Data,
        (POSITION_DELETES, _) if file.format != FileFormat::Puffin => Content::PositionDeletes,
        (POSITION_DELETES, Some(offset)) if file.referenced_file.is_some() => {
            Content::DeletionVector(offset..offset + length.unwrap_or(0))
        }
        (EQUALITY_DELETES, _) if !equality_ids.is_empty() => Content::EqualityDeletes(equality_ids),
        _ => return Err(format!("the entry of the delete file {} is incomplete", file.path).into()),
    };
    if file.content == Content::PositionDeletes && file.referenced_file.is_none() {
        let bound = |which| file.statistics.bound(which, RESERVED_FIELD_ID_DELETE_FILE_PATH);
        let only = bound(Statistic::Lower).filter(|lower| Some(*lower) == bound(Statistic::Upper));
        let only = only.and_then(|path| str::from_utf8(path).ok());
        file.referenced_file = only.filter(|path| is_whole_path(path)).map(str::to_owned);
    }
    Ok(file)
}

/// Some writers cut both bounds alike, mostly to 16 bytes, and what is left names no file.
fn is_whole_path(bound: &str) -> bool {
    bound.len() > 16 && [".parquet", ".orc", ".avro"].iter().any(|end| bound.ends_with(end))
}

/// The bytes of a map from field ids to counts or bounds; none if it has an unusual layout.
fn encoded_map<'a>(kind: &AvroType, cursor: &mut Cursor<'a>, of_bounds: bool) -> Decoded<&'a [u8]> {
    let kind = cursor.branch(kind)?;
    let start = cursor.rest();
    let parts = match kind {
        AvroType::Map(entry) => Some((&entry.key.kind, &entry.value.kind)),
        // Some writers leave out the mark of a map.
        AvroType::Array(entry) if let AvroType::Record(fields) = &entry.kind => {
            fields.iter().map(|field| &field.kind).collect_tuple()
        }
        _ => None,
    };
    if let Some((AvroType::Varint(_), value)) = parts
        && matches!(
            (value, of_bounds),
            (AvroType::Varint(_), false) | (AvroType::Bytes { size: None, .. }, true)
        )
    {
        cursor.items(|cursor| {
            cursor.varint()?;
            if of_bounds { cursor.sized().map(drop) } else { cursor.varint().map(drop) }
        })?;
        return Ok(&start[..start.len() - cursor.rest().len()]);
    }
    cursor.skip(kind).map(|()| &[][..])
}

/// Orders stored values as the spec orders its fields. Avro mangles names, so ids find them.
fn partition(
    mut stored: Vec<(i32, Option<Value>)>,
    spec_id: i32,
    spec: &[PartitionField],
) -> Partition {
    // Format v1 did not keep the ids stable, only the order.
    let by_position = stored.len() == spec.len()
        && !spec.iter().all(|field| stored.iter().any(|(id, _)| *id == field.field_id));
    let mut unknown = Vec::new();
    let values = spec.iter().enumerate().map(|(position, field)| {
        let at = if by_position {
            Some(position)
        } else {
            stored.iter().position(|(id, _)| *id == field.field_id)
        };
        match at {
            Some(at) => stored[at].1.take(),
            None if field.transform == Transform::Void => None,
            None => {
                unknown.push(position);
                None
            }
        }
    });
    let values = values.collect();
    Partition { spec_id, values, unknown }
}
