//! A Hadoop-style table in a local folder: its history, refs, schemas and metadata files.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef as ArrowSchemaRef;
use arrow::json::{ReaderBuilder, StructMode};
use futures::executor::block_on;
use iceberg::metadata_columns::{last_updated_sequence_number_field, row_id_field};
use iceberg::spec::{
    NestedField, NestedFieldRef, PartitionSpec, PrimitiveType, Schema, SchemaRef, Transform,
};
use itertools::Itertools;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use serde_json::{Value, json};
use tempfile::TempDir;
use uuid::Uuid;

use super::commit::{Commit, live_rows};
use super::files::{Layout, TableFile, arrow_schema};
use super::manifests::{Manifest, Removed, Stamp};
use super::rows::{assemble, conform, evaluate};

/// A table that publishes a new metadata file at each change.
///
/// Its clock starts at 2024-01-01T00:00:00Z and moves a second at each commit or rollback.
pub struct TestTable {
    pub layout: Layout,
    /// How many earlier metadata files each one lists.
    pub metadata_log_length: usize,
    /// How far the clock that stamps metadata files is ahead of the one that stamps snapshots.
    pub catalog_skew_ms: i64,
    /// Whether summaries name Iceberg Java as their writer.
    pub is_by_iceberg_java: bool,
    pub(super) version: u8,
    /// Spec 0 is unpartitioned.
    pub(super) specs: Vec<PartitionSpec>,
    pub(super) spec_id: usize,
    pub(super) next_row_id: i64,
    location: String,
    uuid: Uuid,
    schemas: Vec<SchemaRef>,
    snapshots: Vec<Snapshot>,
    /// Each time that `main` moved, and where to.
    log: Vec<(i64, i64)>,
    tags: BTreeMap<String, i64>,
    last_sequence_number: i64,
    clock_ms: i64,
    files_named: u64,
    metadata_version: u64,
    /// The metadata log's entry for each file so far.
    versions: Vec<Value>,
    publishing: bool,
    temporary: Option<TempDir>,
}

struct Snapshot {
    id: i64,
    manifests: Vec<Arc<Manifest>>,
    json: Value,
}

impl TestTable {
    /// An empty table of format `version` in a temporary folder, which goes when it is dropped.
    pub fn new(version: u8, schema: Schema) -> Self {
        let folder = TempDir::new().unwrap();
        let table = Self::create_in(folder.path().join("table"), version, schema);
        TestTable { temporary: Some(folder), ..table }
    }

    /// An empty table at an absolute path.
    pub fn create_in(folder: impl AsRef<Path>, version: u8, schema: Schema) -> Self {
        fs::create_dir_all(folder.as_ref().join("metadata")).unwrap();
        let mut table = TestTable {
            layout: Layout::default(),
            version,
            specs: vec![PartitionSpec::unpartition_spec()],
            spec_id: 0,
            next_row_id: 0,
            location: folder.as_ref().to_str().unwrap().to_owned(),
            uuid: Uuid::new_v4(),
            schemas: vec![Arc::new(schema)],
            snapshots: Vec::new(),
            log: Vec::new(),
            tags: BTreeMap::new(),
            last_sequence_number: 0,
            clock_ms: 1_704_067_200_000,
            files_named: 0,
            metadata_version: 0,
            metadata_log_length: 100,
            catalog_skew_ms: 0,
            is_by_iceberg_java: true,
            versions: Vec::new(),
            publishing: true,
            temporary: None,
        };
        table.publish();
        table
    }

    /// The table's folder, which is also its recorded location.
    pub fn path(&self) -> &str {
        &self.location
    }

    /// The latest metadata file.
    pub fn metadata_path(&self) -> String {
        format!("{}/metadata/v{}.metadata.json", self.location, self.metadata_version)
    }

    pub fn manifest_list_path(&self, snapshot_id: i64) -> &str {
        self.snapshot(snapshot_id).json["manifest-list"].as_str().unwrap()
    }

    pub fn version(&self) -> u8 {
        self.version
    }

    pub fn schema(&self) -> &SchemaRef {
        self.schemas.last().unwrap()
    }

    pub fn arrow_schema(&self) -> ArrowSchemaRef {
        arrow_schema(self.schema())
    }

    /// The current snapshot.
    pub fn head(&self) -> Option<i64> {
        self.log.last().map(|(_, id)| *id)
    }

    /// The retained snapshots, oldest first, abandoned ones included.
    pub fn snapshot_ids(&self) -> Vec<i64> {
        self.snapshots.iter().map(|snapshot| snapshot.id).collect()
    }

    /// The current snapshot's data and delete files, oldest first.
    pub fn files(&self) -> Vec<Arc<TableFile>> {
        let files = self.manifests().iter().flat_map(|manifest| &manifest.files);
        files.cloned().sorted_by(|a, b| a.path().cmp(b.path())).collect()
    }

    /// The current snapshot's rows, by a full scan that ignores initial defaults.
    pub fn scan(&self) -> RecordBatch {
        conform(&self.scan_with_lineage(), &self.arrow_schema())
    }

    /// [`scan`](Self::scan), then `_row_id` and `_last_updated_sequence_number` (NULL before v3).
    pub fn scan_with_lineage(&self) -> RecordBatch {
        let (files, schema) = (self.files(), self.lineage_schema());
        let data = files.iter().filter(|file| file.is_data());
        let batches = data.map(|file| live_rows(file, &files, &schema).0).collect_vec();
        concat_batches(&arrow_schema(&schema), &batches).unwrap()
    }

    /// Rows from JSON such as `[[1, "Ada", "SE", 10]]`. Structs are arrays too, and bytes hex.
    pub fn batch(&self, rows: Value) -> RecordBatch {
        let text = rows.as_array().unwrap().iter().join("\n");
        let reader = ReaderBuilder::new(self.arrow_schema()).with_struct_mode(StructMode::ListOnly);
        let batches = reader.build(text.as_bytes()).unwrap().map(Result::unwrap).collect_vec();
        concat_batches(&self.arrow_schema(), &batches).unwrap()
    }

    /// A row for each `i` of a range, from a SQL expression for each leading column.
    pub fn generate(&self, range: Range<i64>, columns: &[&str]) -> RecordBatch {
        let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(range));
        let numbers = RecordBatch::try_from_iter([("i", numbers)]).unwrap();
        let schema = self.arrow_schema();
        assemble(&schema, numbers.num_rows(), |field| {
            Some(evaluate(columns.get(schema.index_of(field.name()).ok()?)?, &numbers))
        })
    }

    /// Commits `rows`, and returns the snapshot id.
    pub fn append(&mut self, rows: &RecordBatch) -> i64 {
        self.commit(|commit| commit.add(rows))
    }

    /// Commits what `change` does as an `append`, `delete` or `overwrite`, and returns the id.
    pub fn commit(&mut self, change: impl FnOnce(&mut Commit)) -> i64 {
        self.commit_as(None, change)
    }

    /// Commits a `replace` that rewrites every data file and removes every delete file.
    pub fn compact(&mut self) -> i64 {
        self.commit_as(Some("replace"), |commit| {
            commit.rewrite_files(|_| true);
            commit.remove_files(|file| !file.is_data());
        })
    }

    /// [`commit`](Self::commit) under the given operation's name.
    pub fn commit_as(&mut self, operation: Option<&str>, change: impl FnOnce(&mut Commit)) -> i64 {
        let stamp = Stamp {
            snapshot_id: (Uuid::new_v4().as_u64_pair().0 >> 1) as i64,
            sequence_number: if self.version == 1 { 0 } else { self.last_sequence_number + 1 },
        };
        let mut commit = Commit { table: self, stamp, added: Vec::new(), removed: Removed::new() };
        change(&mut commit);
        let Commit { added, removed, .. } = commit;
        let adds_rows = added.iter().any(|file| file.is_data());
        let takes_rows = !removed.is_empty() || added.iter().any(|file| !file.is_data());
        let operation = operation.unwrap_or(match (adds_rows, takes_rows) {
            (_, false) => "append",
            (false, true) => "delete",
            (true, true) => "overwrite",
        });

        let first_row_id = self.next_row_id;
        let manifests = self.next_manifests(stamp, added, &removed);
        let total_files = |is_data: bool| {
            let of_kind = manifests.iter().filter(|manifest| manifest.is_data() == is_data);
            of_kind.map(|manifest| manifest.files.len()).sum::<usize>().to_string()
        };
        self.clock_ms += 1000;
        let mut json = json!({
            "snapshot-id": stamp.snapshot_id,
            "timestamp-ms": self.clock_ms,
            "manifest-list": self.write_manifest_list(stamp, &manifests, first_row_id),
            "summary": {
                "operation": operation,
                "total-data-files": total_files(true),
                "total-delete-files": total_files(false),
            },
            "schema-id": self.schema().schema_id(),
        });
        if self.is_by_iceberg_java {
            json["summary"]["iceberg-version"] = "Apache Iceberg 1.10.2".into();
        }
        if let Some(parent) = self.head() {
            json["parent-snapshot-id"] = parent.into();
        }
        if self.version >= 2 {
            json["sequence-number"] = stamp.sequence_number.into();
        }
        if self.version >= 3 {
            json["first-row-id"] = first_row_id.into();
            json["added-rows"] = (self.next_row_id - first_row_id).into();
        }
        self.last_sequence_number = stamp.sequence_number;
        self.snapshots.push(Snapshot { id: stamp.snapshot_id, manifests, json });
        self.log.push((self.clock_ms, stamp.snapshot_id));
        self.publish();
        stamp.snapshot_id
    }

    /// Makes a retained snapshot current.
    pub fn rollback(&mut self, snapshot_id: i64) {
        self.clock_ms += 1000;
        self.log.push((self.clock_ms, self.snapshot(snapshot_id).id));
        self.publish();
    }

    /// Tags the current snapshot.
    pub fn tag(&mut self, name: &str) {
        self.tags.insert(name.to_owned(), self.head().unwrap());
        self.publish();
    }

    /// Forgets all but the newest `keep` snapshots, the current one and the tagged ones.
    /// Their manifest lists go, and their other files stay until [`remove_orphans`](Self::remove_orphans).
    pub fn expire(&mut self, keep: usize) {
        let newest = self.snapshot_ids().into_iter().rev().take(keep);
        let kept = newest.chain(self.head()).chain(self.tags.values().copied()).collect_vec();
        let expired = self.snapshots.extract_if(.., |at| !kept.contains(&at.id)).collect_vec();
        if let Some(last_gap) = self.log.iter().rposition(|(_, id)| !kept.contains(id)) {
            self.log.drain(..=last_gap);
        }
        self.publish();
        for snapshot in expired {
            fs::remove_file(snapshot.json["manifest-list"].as_str().unwrap()).unwrap();
        }
    }

    /// Forgets these snapshots as PyIceberg does, which cuts links and leaves holes in the log.
    pub fn expire_leaving_holes(&mut self, ids: &[i64]) {
        self.snapshots.retain(|snapshot| !ids.contains(&snapshot.id));
        self.log.retain(|(_, id)| !ids.contains(id));
        for snapshot in &mut self.snapshots {
            if snapshot.json["parent-snapshot-id"].as_i64().is_some_and(|id| ids.contains(&id)) {
                snapshot.json["parent-snapshot-id"] = Value::Null;
            }
        }
        self.publish();
    }

    /// Deletes the files that no retained snapshot uses, and older metadata files.
    pub fn remove_orphans(&self) {
        let mut used = HashSet::from([self.metadata_path(), self.hint_path()]);
        for snapshot in &self.snapshots {
            used.insert(self.manifest_list_path(snapshot.id).to_owned());
            for manifest in &snapshot.manifests {
                used.insert(manifest.path().to_owned());
                used.extend(manifest.files.iter().map(|file| file.path().to_owned()));
            }
        }
        for path in self.stored_files().into_iter().filter(|path| !used.contains(path)) {
            fs::remove_file(path).unwrap();
        }
    }

    /// Every file in the table's folder.
    pub fn stored_files(&self) -> Vec<String> {
        let folders = ["data", "metadata"].map(|name| Path::new(&self.location).join(name));
        let entries = folders.iter().flat_map(fs::read_dir).flatten();
        entries.map(|entry| entry.unwrap().path().to_str().unwrap().to_owned()).sorted().collect()
    }

    /// A store that holds a copy of the table's folder as `table/`.
    pub fn copy_to_memory(&self) -> InMemory {
        let store = InMemory::new();
        for path in self.stored_files() {
            let key = path.replacen(&self.location, "table", 1).into();
            block_on(store.put(&key, fs::read(&path).unwrap().into())).unwrap();
        }
        store
    }

    /// Partitions later files by these columns, or not at all.
    pub fn partition_by(&mut self, fields: &[(&str, Transform)]) {
        self.spec_id = if fields.is_empty() { 0 } else { self.specs.len() };
        if !fields.is_empty() {
            let mut spec = PartitionSpec::builder(self.schema().clone())
                .with_spec_id(self.spec_id as i32)
                .with_last_assigned_field_id(self.last_partition_id());
            for (column, transform) in fields {
                let name = format!("{column}_{}", self.spec_id);
                spec = spec.add_partition_field(column, name, *transform).unwrap();
            }
            self.specs.push(spec.build().unwrap());
        }
        self.publish();
    }

    /// Adds an optional last column, with a new field id.
    pub fn add_column(&mut self, name: &str, kind: PrimitiveType) {
        let field = NestedField::optional(self.last_column_id() + 1, name, kind.into());
        self.evolve(|fields| fields.push(Arc::new(field)));
    }

    pub fn drop_column(&mut self, name: &str) {
        self.evolve(|fields| fields.retain(|field| field.name != name));
    }

    /// Makes a new current schema by changing the list of top-level fields.
    pub fn evolve(&mut self, change: impl FnOnce(&mut Vec<NestedFieldRef>)) {
        let mut fields = self.schema().as_struct().fields().to_vec();
        change(&mut fields);
        let schema = Schema::builder()
            .with_schema_id(self.schema().schema_id() + 1)
            .with_identifier_field_ids(self.schema().identifier_field_ids())
            .with_fields(fields);
        self.schemas.push(Arc::new(schema.build().unwrap()));
        self.publish();
    }

    /// Makes many commits quickly: only the last gets a metadata file, and its log is empty.
    pub fn publish_once(&mut self, changes: impl FnOnce(&mut Self)) {
        self.versions.clear();
        self.transaction(changes);
    }

    /// Makes many changes in one commit.
    pub fn transaction(&mut self, changes: impl FnOnce(&mut Self)) {
        self.begin_transaction();
        changes(self);
        self.end_transaction();
    }

    pub fn begin_transaction(&mut self) {
        self.publishing = false;
    }

    pub fn end_transaction(&mut self) {
        self.publishing = true;
        self.publish();
    }

    /// Sets the clock, so that several tables can share one.
    pub fn set_clock(&mut self, time_ms: i64) {
        self.clock_ms = time_ms;
    }

    /// Publishes the metadata as `edit` changes it. The next change forgets the edit.
    pub fn publish_edited(&mut self, edit: impl FnOnce(&mut Value)) {
        let mut metadata = self.metadata();
        edit(&mut metadata);
        self.metadata_version += 1;
        replace_file(&self.metadata_path(), &metadata.to_string());
        replace_file(&self.hint_path(), &self.metadata_version.to_string());
        let file = self.metadata_path();
        let time = &metadata["last-updated-ms"];
        self.versions.push(json!({ "metadata-file": file, "timestamp-ms": time }));
    }

    /// Publishes only the current snapshot, with no parent and no log of metadata files.
    pub fn publish_as_nessie(&mut self) {
        let (time, id) = *self.log.last().unwrap();
        let mut head = self.snapshot(id).json.clone();
        head["parent-snapshot-id"] = Value::Null;
        self.publish_edited(|metadata| {
            metadata["snapshots"] = json!([head]);
            metadata["snapshot-log"] = json!([{ "timestamp-ms": time, "snapshot-id": id }]);
            metadata["metadata-log"] = json!([]);
        });
    }

    fn publish(&mut self) {
        if self.publishing {
            self.publish_edited(|_| ());
        }
    }

    fn metadata(&self) -> Value {
        let mut refs = json!({});
        for (name, id) in &self.tags {
            refs[name] = json!({ "snapshot-id": id, "type": "tag" });
        }
        if let Some(id) = self.head() {
            refs["main"] = json!({ "snapshot-id": id, "type": "branch" });
        }
        let log = self.log.iter().map(|(ms, id)| json!({ "timestamp-ms": ms, "snapshot-id": id }));
        let mut metadata = json!({
            "format-version": self.version,
            "table-uuid": self.uuid,
            "location": self.location,
            "last-updated-ms": self.clock_ms + self.catalog_skew_ms,
            "last-column-id": self.last_column_id(),
            "schemas": self.schemas,
            "current-schema-id": self.schema().schema_id(),
            "partition-specs": self.specs,
            "default-spec-id": self.spec_id,
            "last-partition-id": self.last_partition_id(),
            "sort-orders": [{ "order-id": 0, "fields": [] }],
            "default-sort-order-id": 0,
            "properties": {},
            "current-snapshot-id": self.head().unwrap_or(-1),
            "refs": refs,
            "snapshots": self.snapshots.iter().map(|snapshot| &snapshot.json).collect_vec(),
            "snapshot-log": log.collect_vec(),
            "metadata-log": self.versions[self.versions.len().saturating_sub(self.metadata_log_length)..],
        });
        if self.version == 1 {
            metadata["schema"] = json!(self.schema());
            metadata["partition-spec"] = json!(self.specs[self.spec_id].fields());
        } else {
            metadata["last-sequence-number"] = self.last_sequence_number.into();
        }
        if self.version >= 3 {
            metadata["next-row-id"] = self.next_row_id.into();
        }
        metadata
    }

    fn hint_path(&self) -> String {
        format!("{}/metadata/version-hint.text", self.location)
    }

    fn last_column_id(&self) -> i32 {
        self.schemas.iter().map(|schema| schema.highest_field_id()).max().unwrap()
    }

    fn last_partition_id(&self) -> i32 {
        self.specs.iter().filter_map(PartitionSpec::highest_field_id).max().unwrap_or(999)
    }

    fn snapshot(&self, id: i64) -> &Snapshot {
        self.snapshots.iter().rfind(|snapshot| snapshot.id == id).expect("a retained snapshot")
    }

    pub(super) fn manifests(&self) -> &[Arc<Manifest>] {
        self.head().map_or(&[], |id| &self.snapshot(id).manifests)
    }

    /// The current schema, then the two lineage columns.
    pub(super) fn lineage_schema(&self) -> SchemaRef {
        let lineage = [row_id_field(), last_updated_sequence_number_field()]
            .map(|field| NestedField::optional(field.id, &field.name, PrimitiveType::Long.into()));
        let schema = self.schema().as_ref().clone().into_builder();
        Arc::new(schema.with_fields(lineage.map(Arc::new)).build().unwrap())
    }

    /// A path that no table has used, and that sorts after the earlier ones of this table.
    pub(super) fn new_path(&mut self, folder: &str, suffix: &str) -> String {
        self.files_named += 1;
        format!("{}/{folder}/{:07}-{}-{suffix}", self.location, self.files_named, self.uuid)
    }
}

/// Readers see the old content or the new, never a part.
fn replace_file(path: &str, content: &str) {
    let staged = Path::new(path).with_file_name(".staged");
    fs::write(&staged, content).unwrap();
    fs::rename(staged, path).unwrap();
}
