//! Decides whether a step's equality deletes can come out as keys alone.
//!
//! A replica applies a key-only row to all of its rows, and knows nothing of files, partitions
//! or sequence numbers. That is right only if the delete reaches the same rows in the table.

use iceberg::spec::{NestedFieldRef, Transform};

use super::live::Difference;
use crate::request::Window;
use crate::table::{Layouts, ManifestList};

/// Why the step at `ordinal` must resolve its equality deletes to whole rows, if it must.
/// `base` lists the manifests of its base, and `columns` are the output's.
pub(super) fn obstacle(
    window: &Window,
    ordinal: usize,
    base: &ManifestList,
    difference: &Difference,
    columns: &[NestedFieldRef],
    layouts: &Layouts,
) -> Option<&'static str> {
    let head = window.heads[ordinal];
    if window.net {
        return Some("`net` is on");
    }
    if window.base(ordinal) != head.parent_snapshot_id {
        return Some("the step is a bridge");
    }
    if difference.removed_data().chain(difference.removed_equality()).next().is_some() {
        return Some("the step also removes files");
    }
    difference.added_equality().find_map(|file| {
        let key = file.equality_ids().unwrap_or_default();
        let mut fields = layouts
            .partition(file)
            .map(|(field, _)| field)
            .filter(|field| field.transform != Transform::Void);
        let mut data = base
            .iter()
            .filter(|manifest| !manifest.holds_deletes && manifest.live_files != Some(0));
        if !key.iter().all(|id| columns.iter().any(|column| column.id == *id)) {
            Some("a key column is outside the output")
        } else if file.sequence_number != head.sequence_number {
            Some("a delete file is older than its commit")
        } else if layouts.is_global(file) {
            None
        } else if !fields.all(|field| field.source_id.is_some_and(|source| key.contains(&source))) {
            Some("a delete reaches one partition, which its key does not fix")
        } else if data.any(|manifest| manifest.spec_id != Some(file.partition.spec_id)) {
            Some("a delete reaches one partition spec, and data files of another are live")
        } else {
            None
        }
    })
}
