//! Reads the live files of a manifest, with what they inherit from its manifest list entry.

use std::sync::Arc;

use iceberg::spec::Transform;

use super::avro::{AvroType, Container, Cursor, Decoded};
use super::content_file::Statistics;
use super::{
    Content, ContentFile, DELETE_PATH_ID, ManifestFile, Partition, PartitionField, TableMetadata,
};
use crate::model::{Result, Value};
use crate::storage::Files;

pub(crate) type Manifest = Vec<Arc<ContentFile>>;

const EXISTING: u8 = 0;
const ADDED: u8 = 1;
const DELETED: u8 = 2;

pub(crate) async fn read_manifest(
    files: &Files,
    table: &TableMetadata,
    manifest: &ManifestFile,
) -> Result<Arc<Manifest>> {
    let load = async {
        let bytes = files.read(&manifest.path).await?;
        files.metrics.manifests_read.add(1);
        let live = decode(&bytes, table, manifest)
            .map_err(|problem| files.corrupt(&manifest.path, problem))?;
        let size = live.iter().map(|file| file.memory_size()).sum();
        Ok((live, size))
    };
    let inherited = format!("{} {:?}", manifest.sequence_number, manifest.first_row_id);
    let key = files.cache_key(&manifest.path, inherited);
    let live: Arc<Manifest> =
        files.caches.manifests.get_or_load(key, &files.metrics.manifest_cache_hits, load).await?;
    Ok(match manifest.undoing {
        None => live,
        undone => Arc::new(live.iter().filter(|file| file.added_by != undone).cloned().collect()),
    })
}

fn decode(bytes: &[u8], table: &TableMetadata, manifest: &ManifestFile) -> Decoded<Manifest> {
    let container = Container::open(bytes)?;
    let spec_id = manifest.spec_id.or(container.spec_id).unwrap_or(0);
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
                0 => status = cursor.integer(kind)?,
                1 => snapshot_id = cursor.integer(kind)?,
                2 => file = Some(content_file(kind, cursor, spec_id, spec)?),
                3 => sequence_number = cursor.integer(kind)?,
                _ => cursor.skip(kind)?,
            }
            Ok(())
        })?;
        let mut file = file.ok_or("an entry has no file")?;
        match status {
            Some(DELETED) => return Ok(()),
            Some(ADDED) => file.added_by = snapshot_id.or(manifest.added_by),
            Some(EXISTING) if sequence_number.is_some() || manifest.sequence_number == 0 => {}
            _ => return Err("an entry lacks its status or sequence number".into()),
        }
        if manifest.holds_deletes == (file.content == Content::Data) {
            return Err("it mixes up data files and delete files".into());
        }
        file.sequence_number = sequence_number.unwrap_or(manifest.sequence_number);
        if file.first_row_id.is_none() {
            file.first_row_id = next_row_id;
            next_row_id = next_row_id.and_then(|id| id.checked_add_unsigned(file.record_count));
        }
        live.push(Arc::new(file));
        Ok(())
    })?;
    // A file cut between two blocks is valid Avro. A recorded length alone can be wrong.
    let is_short = manifest.length.is_some_and(|length| (bytes.len() as u64) < length);
    if is_short && manifest.live_files.is_none_or(|expected| (live.len() as u64) < expected) {
        return Err("it is shorter than its manifest list says".into());
    }
    Ok(live)
}

fn content_file(
    kind: &AvroType,
    cursor: &mut Cursor,
    spec_id: i32,
    spec: &[PartitionField],
) -> Decoded<ContentFile> {
    let mut file = ContentFile::default();
    let (mut content, mut format, mut record_count, mut encrypted) = (0u8, "", None, false);
    let (mut equality_ids, mut offset, mut length) = (Vec::new(), None::<u64>, None::<u64>);
    let mut stored_partition = Vec::new();
    let mut maps: [&[u8]; 4] = Default::default();
    cursor.record(kind, |id, kind, cursor| {
        match id {
            100 => file.path = cursor.text(kind)?.unwrap_or_default().to_owned(),
            101 => format = cursor.text(kind)?.unwrap_or_default(),
            102 => cursor.record(kind, |id, kind, cursor| {
                stored_partition.push((id, cursor.value(kind)?));
                Ok(())
            })?,
            103 => record_count = cursor.integer::<i64>(kind)?,
            104 => file.size = cursor.integer(kind)?.unwrap_or(0),
            110 => maps[Statistics::NULLS] = encoded_map(kind, cursor, false)?,
            137 => maps[Statistics::NANS] = encoded_map(kind, cursor, false)?,
            125 => maps[Statistics::LOWER] = encoded_map(kind, cursor, true)?,
            128 => maps[Statistics::UPPER] = encoded_map(kind, cursor, true)?,
            131 => encrypted = cursor.bytes(kind)?.is_some_and(|key| !key.is_empty()),
            134 => content = cursor.integer(kind)?.unwrap_or(0),
            135 => {
                equality_ids =
                    cursor.list(kind, |kind, cursor| Ok(cursor.integer(kind)?.unwrap_or(-1)))?
            }
            142 => file.first_row_id = cursor.integer(kind)?,
            143 => file.referenced_file = cursor.text(kind)?.map(str::to_owned),
            144 => offset = cursor.integer(kind)?,
            145 => length = cursor.integer(kind)?,
            _ => cursor.skip(kind)?,
        }
        Ok(())
    })?;
    file.record_count = record_count
        .and_then(|count| count.try_into().ok())
        .filter(|_| !file.path.is_empty())
        .ok_or("an entry lacks its file's path or record count")?;
    file.statistics = Statistics::new(maps);
    file.partition = partition(stored_partition, spec_id, spec)?;
    file.referenced_file.take_if(|path| path.is_empty());
    equality_ids.sort_unstable();
    equality_ids.dedup();

    let is_puffin = format.eq_ignore_ascii_case("puffin");
    file.content = match (content, offset.zip(length)) {
        (0, _) => Content::Data,
        (1, _) if !is_puffin => Content::PositionDeletes,
        (1, Some((offset, length))) if file.referenced_file.is_some() => {
            Content::DeletionVector(offset..offset + length)
        }
        (2, _) if !equality_ids.is_empty() => Content::EqualityDeletes(equality_ids),
        _ => return Err(format!("the entry of the delete file {} is incomplete", file.path).into()),
    };
    if file.content == Content::PositionDeletes && file.referenced_file.is_none() {
        let bound = |map| file.statistics.bound(map, DELETE_PATH_ID);
        let only =
            bound(Statistics::LOWER).filter(|lower| Some(*lower) == bound(Statistics::UPPER));
        file.referenced_file = only.and_then(|path| str::from_utf8(path).ok()).map(str::to_owned);
    }
    file.unreadable = match &file.content {
        _ if encrypted => Some("encrypted".to_owned()),
        Content::DeletionVector(_) => None,
        _ if !format.eq_ignore_ascii_case("parquet") => Some(format!("in the {format} format")),
        _ if file.record_count > u32::MAX.into() => Some(format!("over {} rows long", u32::MAX)),
        _ => None,
    };
    Ok(file)
}

/// The bytes of a map from field ids to counts or bounds; none if it has an unusual layout.
fn encoded_map<'a>(kind: &AvroType, cursor: &mut Cursor<'a>, of_bounds: bool) -> Decoded<&'a [u8]> {
    let kind = cursor.branch(kind)?;
    let start = cursor.rest();
    if let AvroType::Array(entry) = kind
        && let AvroType::Record(fields) = &**entry
        && let [(_, AvroType::Varint), (_, value)] = &fields[..]
        && matches!(
            (value, of_bounds),
            (AvroType::Varint, false) | (AvroType::Bytes { size: None, .. }, true)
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
) -> Decoded<Partition> {
    // Format v1 did not keep the ids stable, only the order.
    let by_position = stored.len() == spec.len()
        && !spec.iter().all(|field| stored.iter().any(|(id, _)| *id == field.field_id));
    let values = spec.iter().enumerate().map(|(position, field)| {
        let at = if by_position {
            Some(position)
        } else {
            stored.iter().position(|(id, _)| *id == field.field_id)
        };
        match at {
            Some(at) => Ok(stored[at].1.take()),
            None if field.transform == Transform::Void => Ok(None),
            None => Err(format!("an entry lacks the partition field {}", field.field_id).into()),
        }
    });
    Ok(Partition { spec_id, values: values.collect::<Decoded<_>>()? })
}
