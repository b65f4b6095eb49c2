//! Writes a commit's manifests and manifest list, reusing untouched manifests as Iceberg Java does.

use std::collections::HashSet;
use std::sync::Arc;

use futures::executor::block_on;
use iceberg::spec::{
    DataContentType, DataFileBuilder, DataFileFormat, ManifestContentType, ManifestFile,
    ManifestListWriter, ManifestWriterBuilder, UNASSIGNED_SEQUENCE_NUMBER,
};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::files::{TableFile, output};
use super::table::TestTable;

/// A written manifest and its live files.
pub(super) struct Manifest {
    listed: ManifestFile,
    pub files: Vec<Arc<TableFile>>,
}

impl Manifest {
    pub fn path(&self) -> &str {
        &self.listed.manifest_path
    }

    pub fn is_data(&self) -> bool {
        self.listed.content == ManifestContentType::Data
    }
}

/// The snapshot being written.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub snapshot_id: i64,
    pub sequence_number: i64,
}

/// The identities of the files that a commit removes.
pub(super) type Removed = HashSet<(String, Option<i64>)>;

impl TestTable {
    /// The manifests of the snapshot after the current one.
    pub(super) fn next_manifests(
        &mut self,
        stamp: Stamp,
        added: Vec<Arc<TableFile>>,
        removed: &Removed,
    ) -> Vec<Arc<Manifest>> {
        let mut previous = self.manifests().to_vec();
        previous.retain(|manifest| !manifest.files.is_empty());
        let mut kept = Vec::new();
        let mut groups = vec![added];
        let merge = previous.len() >= self.layout.most_manifests;
        for manifest in previous {
            let loses_file = || manifest.files.iter().any(|f| removed.contains(&f.identity()));
            if merge {
                groups[0].extend(manifest.files.iter().cloned());
            } else if !removed.is_empty() && loses_file() {
                groups.push(manifest.files.clone());
            } else {
                kept.push(manifest);
            }
        }
        let kind = |file: &Arc<TableFile>| (!file.is_data(), file.partition.0);
        let mut written = Vec::new();
        for mut group in groups {
            group.sort_by_key(kind);
            for files in group.chunk_by(|a, b| kind(a) == kind(b)) {
                written.push(Arc::new(self.write_manifest(stamp, files, removed)));
            }
        }
        written.into_iter().chain(kept).collect()
    }

    /// `files` are all data or all deletes, and of one spec.
    fn write_manifest(
        &mut self,
        stamp: Stamp,
        files: &[Arc<TableFile>],
        removed: &Removed,
    ) -> Manifest {
        let is_data = files[0].is_data();
        let builder = ManifestWriterBuilder::new(
            output(&self.new_path("metadata", "manifest.avro")),
            Some(stamp.snapshot_id),
            self.schema().clone(),
            self.specs[files[0].partition.0 as usize].clone(),
        );
        let mut writer = match (self.version, is_data) {
            (1, _) => builder.build_v1(),
            (2, true) => builder.build_v2_data(),
            (2, false) => builder.build_v2_deletes(),
            (_, true) => builder.build_v3_data(),
            (_, false) => builder.build_v3_deletes(),
        };
        let first_row_id = (self.version >= 3 && is_data).then_some(self.next_row_id);
        let mut inherited_row_id = first_row_id;
        let mut live = Vec::new();
        let seed = self.layout.wrong_statistics;
        let mut lies = seed.map(|seed| StdRng::seed_from_u64(seed ^ stamp.sequence_number as u64));
        for file in files {
            let mut entry = file.builder.clone();
            if let Some(rng) = &mut lies {
                self.misdescribe(file, &mut entry, rng);
            }
            let entry = entry.first_row_id(file.first_row_id).build().unwrap();
            let sequence = file.sequence_number;
            if removed.contains(&file.identity()) {
                writer.add_delete_file(entry, sequence, Some(sequence)).unwrap();
                continue;
            }
            if file.snapshot_id == stamp.snapshot_id {
                writer.add_file(entry, UNASSIGNED_SEQUENCE_NUMBER).unwrap();
            } else {
                writer
                    .add_existing_file(entry, file.snapshot_id, sequence, Some(sequence))
                    .unwrap();
            }
            let mut file = file.clone();
            if let (None, Some(next)) = (file.first_row_id, &mut inherited_row_id) {
                Arc::make_mut(&mut file).first_row_id = Some(*next);
                *next += file.entry.record_count() as i64;
            }
            live.push(file);
        }
        let mut listed = block_on(writer.write_manifest_file()).unwrap();
        listed.sequence_number = stamp.sequence_number;
        listed.min_sequence_number =
            live.iter().map(|file| file.sequence_number).min().unwrap_or(stamp.sequence_number);
        listed.first_row_id = first_row_id.map(|id| id as u64);
        self.next_row_id = inherited_row_id.unwrap_or(self.next_row_id);
        Manifest { listed, files: live }
    }

    /// Records some of the statistics of `file` wrongly.
    fn misdescribe(&self, file: &TableFile, entry: &mut DataFileBuilder, rng: &mut StdRng) {
        let truth = &file.entry;
        if truth.file_format() != DataFileFormat::Parquet {
            return;
        }
        // The bounds of a position delete file are paths, which say what it reaches.
        if truth.content_type() != DataContentType::PositionDeletes {
            match rng.random_range(0..4) {
                0 => entry.upper_bounds(truth.lower_bounds().clone()),
                1 => entry.lower_bounds(truth.upper_bounds().clone()),
                2 => entry.null_value_counts(
                    truth.null_value_counts().keys().map(|id| (*id, 0)).collect(),
                ),
                _ => entry,
            };
        }
        // In format v3 the counts hand out row ids.
        if self.version < 3 {
            let rows = truth.record_count();
            entry.record_count(*[0, 1, rows / 2, rows, rows * 1000].choose(rng).unwrap());
        }
        let size = truth.file_size_in_bytes();
        entry.file_size_in_bytes(*[0, size / 2, size, size << 16].choose(rng).unwrap());
    }

    /// Returns the list's path.
    pub(super) fn write_manifest_list(
        &mut self,
        stamp: Stamp,
        manifests: &[Arc<Manifest>],
        first_row_id: i64,
    ) -> String {
        let path = self.new_path("metadata", "list.avro");
        let file = block_on(output(&path).writer()).unwrap();
        let (id, parent, sequence) = (stamp.snapshot_id, self.head(), stamp.sequence_number);
        let mut writer = match self.version {
            1 => ManifestListWriter::v1(file, id, parent),
            2 => ManifestListWriter::v2(file, id, parent, sequence),
            _ => ManifestListWriter::v3(file, id, parent, sequence, Some(first_row_id as u64)),
        };
        writer.add_manifests(manifests.iter().map(|manifest| manifest.listed.clone())).unwrap();
        block_on(writer.close()).unwrap();
        path
    }

    /// The paths of the current snapshot's manifests, newest first.
    pub fn manifest_paths(&self) -> Vec<String> {
        self.manifests().iter().map(|manifest| manifest.path().to_owned()).collect()
    }
}
