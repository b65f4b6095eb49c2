//! The changes that one commit can make.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, StringArray, UInt64Array,
    new_null_array,
};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{cast, concat_batches, filter_record_batch, not, take_record_batch};
use arrow::datatypes::Int64Type;
use arrow::row::{RowConverter, SortField};
use iceberg::arrow::RecordBatchPartitionSplitter;
use iceberg::metadata_columns::{
    RESERVED_COL_NAME_LAST_UPDATED_SEQUENCE_NUMBER as LAST_UPDATED,
    RESERVED_COL_NAME_ROW_ID as ROW_ID, delete_file_path_field, delete_file_pos_field,
};
use iceberg::spec::{DataContentType, DataFileBuilder, Schema, SchemaRef, Struct};
use itertools::Itertools;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use super::files::{
    Partition, Positions, TableFile, arrow_schema, read_parquet, write_parquet, write_vectors,
};
use super::manifests::{Removed, Stamp};
use super::rows::{assemble, conform, evaluate, matches};
use super::table::TestTable;

/// How a delete or an update takes rows out of their files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    CopyOnWrite,
    /// A position delete file (v2) or vector (v3) for each data file, which replaces the last one.
    MergeOnRead,
    /// A position delete file for each partition, with the new positions only. Vectors in v3.
    MergeOnReadByPartition,
}

/// The rows that an equality delete reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Global,
    /// Those in the key row's own partition of the current spec.
    Partition,
}

/// A commit in the making. Each change sees those before it.
pub struct Commit<'a> {
    pub(super) table: &'a mut TestTable,
    pub(super) stamp: Stamp,
    pub(super) added: Vec<Arc<TableFile>>,
    pub(super) removed: Removed,
}

impl Commit<'_> {
    /// Adds rows. Columns match by name, and missing ones are NULL.
    pub fn add(&mut self, rows: &RecordBatch) {
        self.write_data(rows, self.table.schema().clone());
    }

    /// Deletes the rows where a SQL predicate is true.
    pub fn delete(&mut self, mode: Mode, predicate: &str) {
        self.edit(mode, predicate, None);
    }

    /// Sets columns to SQL expressions where a SQL predicate is true. Rows keep their v3 ids.
    pub fn update(&mut self, mode: Mode, predicate: &str, set: &[(&str, &str)]) {
        self.edit(mode, predicate, Some(set));
    }

    /// Adds equality deletes on the `key` columns of `rows`. A nested key is named `a.b`.
    pub fn delete_keys(&mut self, scope: Scope, key: &[&str], rows: &RecordBatch) {
        let schema = self.table.schema().clone();
        let ids = key.iter().map(|name| schema.field_id_by_name(name).unwrap()).collect_vec();
        let is_stored = |name: &str| key.iter().any(|path| path.split('.').next() == Some(name));
        let fields = schema.as_struct().fields().iter().filter(|field| is_stored(&field.name));
        let stored = Arc::new(Schema::builder().with_fields(fields.cloned()).build().unwrap());
        let parts = match scope {
            Scope::Global => vec![((0, Struct::empty()), rows.clone())],
            Scope::Partition => self.split(&conform(rows, &arrow_schema(&schema))),
        };
        for (partition, rows) in parts.into_iter().filter(|(_, rows)| rows.num_rows() > 0) {
            let path = self.table.new_path("data", "keys.parquet");
            let mut builder = write_parquet(&path, &stored, &rows, &self.table.layout);
            builder.content(DataContentType::EqualityDeletes).equality_ids(Some(ids.clone()));
            let key = Some((key.iter().map(ToString::to_string).collect(), stored.clone()));
            self.added.push(Arc::new(TableFile { key, ..self.describe(builder, partition) }));
        }
    }

    /// Replaces the rows with the same `key`, as Flink does: an equality delete and an insert.
    pub fn upsert(&mut self, key: &[&str], rows: &RecordBatch) {
        self.delete_keys(Scope::Global, key, rows);
        self.add(rows);
    }

    /// Removes whole files, and the deletes that are scoped to a removed data file.
    pub fn remove_files(&mut self, choose: impl Fn(&TableFile) -> bool) {
        let files = self.files();
        let chosen: HashSet<_> = files.iter().filter(|f| choose(f)).map(|f| f.identity()).collect();
        let orphaned = |file: &TableFile| {
            file.entry.referenced_data_file().is_some_and(|path| chosen.contains(&(path, None)))
        };
        let gone = files.iter().filter(|f| chosen.contains(&f.identity()) || orphaned(f));
        self.removed.extend(gone.map(|file| file.identity()));
        self.added.retain(|file| !self.removed.contains(&file.identity()));
    }

    /// Copies the live rows of the chosen data files to new ones.
    pub fn rewrite_files(&mut self, choose: impl Fn(&TableFile) -> bool) {
        let files = self.files();
        let chosen = files.iter().filter(|file| file.is_data() && choose(file)).collect_vec();
        let schema = self.table.lineage_schema();
        let mut pooled = Vec::new();
        for file in &chosen {
            self.copy(live_rows(file, &files, &schema).0, &mut pooled);
        }
        self.write_copies(&pooled);
        self.remove_paths(&chosen.iter().map(|file| file.path()).collect());
    }

    /// Changes the manifest entries of the files added so far, to describe them wrongly.
    pub fn edit_entries(&mut self, edit: impl Fn(&mut DataFileBuilder)) {
        for file in self.added.iter_mut().map(Arc::make_mut) {
            edit(&mut file.builder);
            file.entry = file.builder.build().unwrap();
        }
    }

    fn files(&self) -> Vec<Arc<TableFile>> {
        let files = self.table.files().into_iter().chain(self.added.iter().cloned());
        files.filter(|file| !self.removed.contains(&file.identity())).collect()
    }

    fn remove_paths(&mut self, paths: &HashSet<&str>) {
        self.remove_files(|file| paths.contains(file.path()));
    }

    fn edit(&mut self, mode: Mode, predicate: &str, set: Option<&[(&str, &str)]>) {
        let (files, schema) = (self.files(), self.table.lineage_schema());
        let mut pooled = Vec::new();
        let mut deleted = Positions::new();
        for file in files.iter().filter(|file| file.is_data()) {
            let (rows, positions) = live_rows(file, &files, &schema);
            let hit = matches(predicate, &rows);
            if hit.true_count() == 0 {
                continue;
            }
            let hit_positions = hit.values().set_indices().map(|row| positions[row]);
            deleted.insert(file.path().to_owned(), hit_positions.collect());
            let written = match (mode, set.map(|set| updated(&rows, &hit, set))) {
                (Mode::CopyOnWrite, Some(rows)) => rows,
                (Mode::CopyOnWrite, None) => {
                    filter_record_batch(&rows, &not(&hit).unwrap()).unwrap()
                }
                (_, Some(rows)) => filter_record_batch(&rows, &hit).unwrap(),
                (_, None) => continue,
            };
            self.copy(written, &mut pooled);
        }
        self.write_copies(&pooled);
        match mode {
            Mode::CopyOnWrite => self.remove_paths(&deleted.keys().map(String::as_str).collect()),
            _ if deleted.is_empty() => {}
            _ => self.delete_positions(mode, deleted, &files),
        }
    }

    fn delete_positions(&mut self, mode: Mode, mut deleted: Positions, files: &[Arc<TableFile>]) {
        assert!(self.table.version >= 2, "format v1 has no delete files");
        let partition_of =
            |path: &str| files.iter().find(|file| file.path() == path).unwrap().partition.clone();
        if self.table.version == 2 && mode == Mode::MergeOnReadByPartition {
            let groups = deleted.into_iter().into_group_map_by(|(path, _)| partition_of(path));
            for (partition, group) in groups.into_iter().sorted_by_key(|(_, g)| g[0].0.clone()) {
                self.write_positions(partition, group.into_iter().collect(), None);
            }
            return;
        }
        for (path, positions) in &mut deleted {
            positions.extend(files.iter().filter_map(|file| file.positions.get(path)).flatten());
        }
        self.remove_files(|file| {
            file.entry.referenced_data_file().is_some_and(|path| deleted.contains_key(&path))
        });
        if self.table.version == 2 {
            for (path, positions) in deleted {
                let only = Positions::from([(path.clone(), positions)]);
                self.write_positions(partition_of(&path), only, Some(path));
            }
            return;
        }
        let vectors = write_vectors(&self.table.new_path("data", "vectors.puffin"), &deleted);
        for (builder, (path, positions)) in vectors.into_iter().zip(deleted) {
            let file = self.describe(builder, partition_of(&path));
            self.added.push(Arc::new(TableFile { positions: [(path, positions)].into(), ..file }));
        }
    }

    fn write_positions(&mut self, partition: Partition, positions: Positions, of: Option<String>) {
        let fields = [delete_file_path_field().clone(), delete_file_pos_field().clone()];
        let schema = Arc::new(Schema::builder().with_fields(fields).build().unwrap());
        let (paths, rows): (Vec<&str>, Vec<i64>) = positions
            .iter()
            .flat_map(|(path, rows)| rows.iter().map(move |row| (path.as_str(), row as i64)))
            .unzip();
        let columns: Vec<ArrayRef> =
            vec![Arc::new(StringArray::from(paths)), Arc::new(Int64Array::from(rows))];
        let rows = RecordBatch::try_new(arrow_schema(&schema), columns).unwrap();
        let path = self.table.new_path("data", "positions.parquet");
        let mut builder = write_parquet(&path, &schema, &rows, &self.table.layout);
        builder.content(DataContentType::PositionDeletes).referenced_data_file(of);
        self.added.push(Arc::new(TableFile { positions, ..self.describe(builder, partition) }));
    }

    /// Writes one file's copied rows now, or pools them if the layout merges files.
    fn copy(&mut self, rows: RecordBatch, pooled: &mut Vec<RecordBatch>) {
        if self.table.layout.merge_files { pooled.push(rows) } else { self.write_copies(&[rows]) }
    }

    fn write_copies(&mut self, batches: &[RecordBatch]) {
        let schema = self.table.lineage_schema();
        let mut rows = concat_batches(&arrow_schema(&schema), batches).unwrap();
        if let Some(seed) = self.table.layout.shuffle {
            let mut order = (0..rows.num_rows() as u64).collect_vec();
            order.shuffle(&mut StdRng::seed_from_u64(seed));
            rows = take_record_batch(&rows, &UInt64Array::from(order)).unwrap();
        }
        let stored = if self.table.version >= 3 { schema } else { self.table.schema().clone() };
        self.write_data(&rows, stored);
    }

    fn write_data(&mut self, rows: &RecordBatch, schema: SchemaRef) {
        let file_rows = self.table.layout.file_rows;
        for (partition, rows) in self.split(&conform(rows, &arrow_schema(&schema))) {
            for start in (0..rows.num_rows()).step_by(file_rows) {
                let rows = rows.slice(start, file_rows.min(rows.num_rows() - start));
                let path = self.table.new_path("data", "data.parquet");
                let builder = write_parquet(&path, &schema, &rows, &self.table.layout);
                self.added.push(Arc::new(self.describe(builder, partition.clone())));
            }
        }
    }

    /// `rows` by partition of the current spec.
    fn split(&self, rows: &RecordBatch) -> Vec<(Partition, RecordBatch)> {
        let spec = &self.table.specs[self.table.spec_id];
        if spec.is_unpartitioned() {
            return vec![((spec.spec_id(), Struct::empty()), rows.clone())];
        }
        let splitter = RecordBatchPartitionSplitter::try_new_with_computed_values(
            self.table.schema().clone(),
            Arc::new(spec.clone()),
        );
        let parts = splitter.unwrap().split(rows).unwrap().into_iter();
        let parts = parts.sorted_by_key(|(key, _)| key.to_path());
        parts.map(|(key, rows)| ((spec.spec_id(), key.data().clone()), rows)).collect()
    }

    fn describe(&self, mut builder: DataFileBuilder, partition: Partition) -> TableFile {
        builder.partition_spec_id(partition.0).partition(partition.1.clone());
        TableFile {
            entry: builder.build().unwrap(),
            builder,
            sequence_number: self.stamp.sequence_number,
            snapshot_id: self.stamp.snapshot_id,
            partition,
            first_row_id: None,
            positions: Positions::new(),
            key: None,
        }
    }
}

/// `rows` with `set` applied where `hit`. Updated rows inherit the commit's sequence number.
fn updated(rows: &RecordBatch, hit: &BooleanArray, set: &[(&str, &str)]) -> RecordBatch {
    assemble(&rows.schema(), rows.num_rows(), |field| {
        let old = rows.column_by_name(field.name())?;
        let new = match set.iter().find(|(name, _)| name == field.name()) {
            Some((_, sql)) => cast(&evaluate(sql, rows), field.data_type()).unwrap(),
            None if field.name() == LAST_UPDATED => new_null_array(old.data_type(), old.len()),
            None => return Some(old.clone()),
        };
        Some(zip(hit, &new, old).unwrap())
    })
}

/// The rows of `file` that no delete among `files` reaches, with lineage, and their positions.
pub(super) fn live_rows(
    file: &TableFile,
    files: &[Arc<TableFile>],
    schema: &Schema,
) -> (RecordBatch, Vec<u64>) {
    let rows = with_lineage(file, &read_parquet(file.path(), schema));
    let mut live = vec![true; rows.num_rows()];
    for deletes in files {
        for position in deletes.positions.get(file.path()).into_iter().flatten() {
            live[position as usize] = false;
        }
        let Some((key, stored)) = &deletes.key else { continue };
        let in_scope = deletes.partition.0 == 0 || deletes.partition == file.partition;
        if in_scope && deletes.sequence_number > file.sequence_number {
            let deleted = key_columns(&read_parquet(deletes.path(), stored), key);
            let fields = deleted.iter().map(|column| SortField::new(column.data_type().clone()));
            let converter = RowConverter::new(fields.collect()).unwrap();
            let deleted = converter.convert_columns(&deleted).unwrap();
            let deleted: HashSet<_> = deleted.iter().collect();
            let keys = key_columns(&read_parquet(file.path(), stored), key);
            for (live, key) in live.iter_mut().zip(&converter.convert_columns(&keys).unwrap()) {
                *live &= !deleted.contains(&key);
            }
        }
    }
    let positions = live.iter().positions(|live| *live).map(|row| row as u64).collect();
    (filter_record_batch(&rows, &live.into()).unwrap(), positions)
}

fn key_columns(rows: &RecordBatch, key: &[String]) -> Vec<ArrayRef> {
    let column = |path: &String| {
        let mut names = path.split('.');
        let top = rows.column_by_name(names.next()?)?;
        names.try_fold(top, |parent, name| parent.as_struct().column_by_name(name)).cloned()
    };
    key.iter().map(|path| column(path).unwrap()).collect()
}

/// Fills in the row ids and sequence numbers that the file's rows inherit.
fn with_lineage(file: &TableFile, rows: &RecordBatch) -> RecordBatch {
    let Some(first_row_id) = file.first_row_id else { return rows.clone() };
    assemble(&rows.schema(), rows.num_rows(), |field| {
        let stored = rows.column_by_name(field.name())?;
        let (first, step) = match field.name().as_str() {
            ROW_ID => (first_row_id, 1),
            LAST_UPDATED => (file.sequence_number, 0),
            _ => return Some(stored.clone()),
        };
        let values = stored.as_primitive::<Int64Type>().iter().zip(0..);
        let values = values.map(|(value, position)| value.unwrap_or(first + position * step));
        Some(Arc::new(Int64Array::from_iter_values(values)))
    })
}
