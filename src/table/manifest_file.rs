//! An entry of a manifest list.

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
    pub added_by: Option<i64>,
    pub live_files: Option<u64>,
    pub added_files: Option<u64>,
    /// The entries that it has for files that its snapshot removed.
    pub removed_files: u64,
    pub added_rows: Option<u64>,
    pub existing_rows: Option<u64>,
    pub first_row_id: Option<i64>,
    pub partitions: Vec<PartitionSummary>,
    /// Stands for the manifest less the files that this snapshot added.
    pub undoing: Option<i64>,
    /// Stands for only those of its files that are of the kind that `holds_deletes` says.
    pub is_one_kind_of_it: bool,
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
    pub fn identity(&self) -> (&str, i64, Option<i64>, Option<i64>, bool) {
        (&self.path, self.sequence_number, self.first_row_id, self.undoing, self.holds_deletes)
    }

    pub(super) fn memory_size(&self) -> usize {
        let bounds =
            self.partitions.iter().flat_map(|summary| [&summary.lower, &summary.upper]).flatten();
        let summaries =
            size_of_val(&self.partitions[..]) + bounds.map(|bound| bound.len() + 16).sum::<usize>();
        size_of::<Self>() + 64 + self.path.len() + summaries
    }
}
