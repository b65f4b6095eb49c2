//! The parts of a table metadata file that a feed needs.
//!
//! `iceberg`'s own type hides the list of refs, takes a snapshot without a summary for an
//! append, and refuses upgraded tables that still hold v1 snapshots.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::io::Read;

use flate2::read::GzDecoder;
use iceberg::spec::{SchemaRef, Transform};
use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value as Json;
use serde_json::value::RawValue;

use super::schema::{Properties, parse_schema};
use crate::model::{Error, Result};

/// The most that a metadata file may hold once unpacked.
const MAX_BYTES: u64 = 1 << 30;

/// What some writers record in place of a missing snapshot id.
const NO_SNAPSHOT: i64 = -1;

/// One state of a table's rows. A commit adds one snapshot, or several in a transaction.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub struct Snapshot {
    /// Unique in the table, and in no order.
    pub snapshot_id: i64,
    /// The snapshot that this one follows. It may have expired.
    pub parent_snapshot_id: Option<i64>,
    /// Grows with each commit; 0 in format v1.
    #[serde(default, deserialize_with = "null_as_zero")]
    pub sequence_number: i64,
    /// The commit time, in milliseconds since the Unix epoch.
    pub timestamp_ms: i64,
    /// The table's schema at the commit, if the writer recorded it.
    pub schema_id: Option<i32>,
    pub(crate) manifest_list: Option<String>,
    /// What format v1 may hold in place of a manifest list.
    pub(crate) manifests: Option<Vec<String>>,
    pub(crate) key_id: Option<String>,
    summary: Option<BTreeMap<Box<str>, Json>>,
}

fn null_as_zero<'de, D: Deserializer<'de>>(json: D) -> Result<i64, D::Error> {
    Ok(Option::deserialize(json)?.unwrap_or(0))
}

impl Snapshot {
    /// `append`, `overwrite`, `delete` or `replace`, if the writer recorded it.
    pub fn operation(&self) -> Option<&str> {
        self.summary("operation")
    }

    /// An entry of the writer's summary, such as `added-records`.
    pub fn summary(&self, key: &str) -> Option<&str> {
        self.summary.as_ref()?.get(key)?.as_str()
    }

    /// A snapshot that is known only by its manifest list, and the number of files in that.
    pub(crate) fn of_list(snapshot_id: i64, list: String, total_files: Option<u64>) -> Self {
        let total = |files: u64| [("total-data-files".into(), files.to_string().into())].into();
        Self {
            snapshot_id,
            parent_snapshot_id: None,
            sequence_number: 0,
            timestamp_ms: 0,
            schema_id: None,
            manifest_list: Some(list),
            manifests: None,
            key_id: None,
            summary: total_files.map(total),
        }
    }

    /// A number in the summary. Writers leave some out when they are 0.
    pub(crate) fn count(&self, key: &str) -> Option<u64> {
        self.summary(key)?.parse().ok()
    }

    /// Its data and delete files, by the summary.
    pub(crate) fn total_files(&self) -> Option<u64> {
        let deletes = self.count("total-delete-files").unwrap_or(0);
        self.count("total-data-files")?.checked_add(deletes)
    }

    /// Whether Iceberg's Java library wrote it, whose bounds and transforms are the reference.
    pub(crate) fn is_by_iceberg_java(&self) -> bool {
        self.summary("iceberg-version").is_some_and(|name| name.starts_with("Apache Iceberg "))
    }

    pub(crate) fn summary_entries(&self) -> impl Iterator<Item = (&str, &Json)> {
        self.summary.iter().flatten().map(|(key, value)| (&**key, value))
    }
}

/// A branch or a tag.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub struct SnapshotRef {
    /// The snapshot that it points at.
    pub snapshot_id: i64,
    #[serde(rename = "type")]
    kind: String,
}

impl SnapshotRef {
    /// Whether commits move it.
    pub fn is_branch(&self) -> bool {
        self.kind.eq_ignore_ascii_case("branch")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PartitionField {
    pub field_id: i32,
    /// `None` for a transform of several columns.
    pub source_id: Option<i32>,
    pub transform: Transform,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct LogEntry {
    pub snapshot_id: i64,
    pub timestamp_ms: i64,
}

#[derive(Debug)]
pub(crate) struct TableMetadata {
    pub format_version: u8,
    pub uuid: Option<String>,
    pub location: String,
    pub last_sequence_number: i64,
    pub last_updated_ms: i64,
    pub current_schema_id: i32,
    /// Oldest first. A schema that cannot be read fails only the feeds that need it.
    pub schemas: Vec<(i32, Result<SchemaRef>)>,
    pub specs: BTreeMap<i32, Vec<PartitionField>>,
    pub name_mapping: Option<String>,
    /// The property `write.metadata.path`.
    pub metadata_path: Option<String>,
    pub snapshots: Vec<Snapshot>,
    pub snapshot_positions: HashMap<i64, usize>,
    pub current_snapshot_id: Option<i64>,
    pub refs: BTreeMap<String, SnapshotRef>,
    pub snapshot_log: Vec<LogEntry>,
    /// The latest of the earlier metadata files, oldest first.
    pub metadata_log: Vec<MetadataVersion>,
    /// Whether its catalog is Nessie, which shows only the current snapshot.
    pub is_from_nessie: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct MetadataJson {
    format_version: u8,
    table_uuid: Option<String>,
    location: String,
    last_sequence_number: Option<i64>,
    last_updated_ms: Option<i64>,
    current_schema_id: Option<i32>,
    schemas: Option<Vec<Box<RawValue>>>,
    schema: Option<Box<RawValue>>,
    partition_specs: Option<Vec<SpecJson>>,
    partition_spec: Option<Vec<PartitionFieldJson>>,
    properties: Option<HashMap<String, Json>>,
    current_snapshot_id: Option<i64>,
    snapshots: Option<Vec<Snapshot>>,
    refs: Option<BTreeMap<String, SnapshotRef>>,
    snapshot_log: Option<Vec<LogEntry>>,
    metadata_log: Option<Vec<MetadataVersion>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct SpecJson {
    spec_id: i32,
    fields: Vec<PartitionFieldJson>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct PartitionFieldJson {
    field_id: Option<i32>,
    source_id: Option<i32>,
    source_ids: Option<Vec<i32>>,
    transform: String,
}

/// An entry of the metadata log.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct MetadataVersion {
    pub metadata_file: String,
    pub timestamp_ms: i64,
}

/// All that is read of an earlier metadata file.
#[derive(Deserialize)]
pub(crate) struct MetadataLog {
    #[serde(rename = "table-uuid")]
    pub uuid: Option<String>,
    #[serde(rename = "metadata-log", default)]
    pub versions: Vec<MetadataVersion>,
    #[serde(rename = "current-snapshot-id")]
    pub current_snapshot_id: Option<i64>,
    snapshots: Option<Vec<LoggedSnapshot>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct LoggedSnapshot {
    snapshot_id: i64,
}

impl MetadataLog {
    pub fn has(&self, snapshot_id: Option<i64>) -> bool {
        self.snapshot_ids().any(|id| Some(id) == snapshot_id)
    }

    pub fn snapshot_ids(&self) -> impl Iterator<Item = i64> {
        self.snapshots.iter().flatten().map(|snapshot| snapshot.snapshot_id)
    }

    /// Parses the file read from `location`, gzipped or not. Also gives its size in memory.
    pub fn parse(location: &str, bytes: &[u8]) -> Result<(Self, usize)> {
        let log: Self = serde_json::from_slice(&unpacked(location, bytes)?)
            .map_err(|error| Error::corrupt(location, &error).caused_by(error))?;
        let size = |version: &MetadataVersion| size_of_val(version) + version.metadata_file.len();
        let size = log.versions.iter().map(size).sum::<usize>()
            + log.snapshots.as_deref().map_or(0, size_of_val);
        Ok((log, size))
    }
}

impl TableMetadata {
    /// Parses the file read from `location`, gzipped or not. Also gives its size in memory.
    pub fn parse(location: &str, bytes: &[u8]) -> Result<(Self, usize)> {
        let json = unpacked(location, bytes)?;
        let stored: MetadataJson = serde_json::from_slice(&json).map_err(|error| {
            #[derive(Deserialize)]
            #[serde(rename_all = "kebab-case")]
            struct Versioned {
                format_version: u64,
            }
            match serde_json::from_slice(&json) {
                Ok(Versioned { format_version: version @ 4.. }) => unsupported_version(version),
                _ => Error::corrupt(location, format_args!("not Iceberg table metadata: {error}"))
                    .caused_by(error),
            }
        })?;
        Ok((Self::from_stored(location, stored)?, json.len() * 4))
    }

    fn from_stored(location: &str, stored: MetadataJson) -> Result<Self> {
        if !(1..=3).contains(&stored.format_version) {
            return Err(unsupported_version(stored.format_version.into()));
        }
        let property =
            |name: &str| stored.properties.as_ref()?.get(name)?.as_str().map(str::to_owned);
        let mut snapshots = stored.snapshots.unwrap_or_default();
        if property("encryption.key-id").is_some() || snapshots.iter().any(|s| s.key_id.is_some()) {
            return Err(Error::unsupported(
                "the table is encrypted, which is not supported; follow an unencrypted copy",
            ));
        }
        for snapshot in &mut snapshots {
            snapshot.parent_snapshot_id.take_if(|id| *id == NO_SNAPSHOT);
        }
        snapshots.sort_by_key(|snapshot| (snapshot.sequence_number, snapshot.timestamp_ms));
        let snapshot_positions: HashMap<_, _> =
            snapshots.iter().enumerate().map(|(at, snapshot)| (snapshot.snapshot_id, at)).collect();

        let mut refs = stored.refs.unwrap_or_default();
        let current_snapshot_id = stored.current_snapshot_id.filter(|id| *id != NO_SNAPSHOT);
        let current_snapshot_id =
            current_snapshot_id.or(refs.get("main").map(|main| main.snapshot_id));
        if let Some(snapshot_id) = current_snapshot_id {
            if !snapshot_positions.contains_key(&snapshot_id) {
                return Err(Error::corrupt(location, "it lacks its current snapshot"));
            }
            refs.insert("main".to_owned(), SnapshotRef { snapshot_id, kind: "branch".to_owned() });
        }

        let current_schema_id =
            stored.current_schema_id.or(stored.schema.as_deref().and_then(id_of));
        let schemas = stored.schemas.unwrap_or_else(|| stored.schema.into_iter().collect());
        let mut schemas: Vec<_> = schemas
            .iter()
            .map(|schema| (id_of(schema).unwrap_or(0), read_schema(location, schema, &property)))
            .collect();
        schemas.sort_by_key(|(id, _)| *id);

        let only_spec =
            || vec![SpecJson { spec_id: 0, fields: stored.partition_spec.unwrap_or_default() }];
        let specs = stored.partition_specs.unwrap_or_else(only_spec);

        Ok(Self {
            format_version: stored.format_version,
            uuid: stored.table_uuid,
            location: stored.location,
            last_sequence_number: stored.last_sequence_number.unwrap_or(0),
            last_updated_ms: stored.last_updated_ms.unwrap_or(0),
            current_schema_id: current_schema_id.unwrap_or(0),
            schemas,
            specs: specs
                .into_iter()
                .map(|spec| (spec.spec_id, partition_fields(spec.fields)))
                .collect(),
            name_mapping: property("schema.name-mapping.default"),
            metadata_path: property("write.metadata.path"),
            snapshots,
            snapshot_positions,
            current_snapshot_id,
            refs,
            snapshot_log: stored.snapshot_log.unwrap_or_default(),
            metadata_log: stored.metadata_log.unwrap_or_default(),
            is_from_nessie: property("nessie.commit.id").is_some(),
        })
    }
}

fn unpacked<'a>(location: &str, bytes: &'a [u8]) -> Result<Cow<'a, [u8]>> {
    let mut json = Cow::Borrowed(bytes);
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let mut unpacked = Vec::new();
        let read = GzDecoder::new(bytes).take(MAX_BYTES).read_to_end(&mut unpacked);
        read.map_err(|error| Error::corrupt(location, &error).caused_by(error))?;
        json = Cow::Owned(unpacked);
    }
    if json.len() as u64 >= MAX_BYTES {
        return Err(Error::unsupported(format!(
            "{location} is over the limit of 1 GiB; expire some snapshots"
        )));
    }
    Ok(json)
}

fn id_of(schema: &RawValue) -> Option<i32> {
    #[derive(Deserialize)]
    #[serde(rename_all = "kebab-case")]
    struct Identified {
        schema_id: i32,
    }
    serde_json::from_str(schema.get()).ok().map(|schema: Identified| schema.schema_id)
}

fn read_schema(location: &str, schema: &RawValue, properties: Properties) -> Result<SchemaRef> {
    // The text is valid JSON, so this fails on its depth. A struct takes three levels.
    let json = serde_json::from_str(schema.get()).map_err(|error| {
        let problem = "a schema is over the limit of 40 levels of nesting; \
                       end the window at a snapshot with another schema";
        Error::unsupported(problem).caused_by(error)
    })?;
    parse_schema(location, json, properties)
}

fn unsupported_version(version: u64) -> Error {
    Error::unsupported(format!("format version {version} is not supported; versions 1 to 3 are"))
}

fn partition_fields(stored: Vec<PartitionFieldJson>) -> Vec<PartitionField> {
    // Format v1 may leave the ids out; they then count from 1000.
    let field = |(field, implied_id): (PartitionFieldJson, i32)| PartitionField {
        field_id: field.field_id.unwrap_or(implied_id),
        source_id: field.source_id.or(field.source_ids.into_iter().flatten().exactly_one().ok()),
        transform: field.transform.to_lowercase().parse().unwrap_or(Transform::Unknown),
    };
    stored.into_iter().zip(1000..).map(field).collect()
}
