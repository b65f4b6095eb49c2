//! Works out a `from` that has expired from the snapshot after it: an append, or a trusted compaction.

use std::sync::Arc;

use crate::model::{Error, Result};
use crate::table::{ManifestFile, ManifestList, Snapshot};

/// Checks that, by its summary, `next` did no more than its label says.
pub(super) fn check_summary(next: &Snapshot) -> Result<()> {
    if next.operation() == Some("replace") {
        return check_compaction(next);
    }
    let counts = ["deleted-data-files", "removed-delete-files", "deleted-records"];
    let removes = counts.into_iter().filter_map(|key| next.summary(key)).any(|count| count != "0");
    if removes { Err(removed_files(next)) } else { Ok(()) }
}

/// The manifests of the snapshot before `next`, whose own are `list`.
pub(super) fn list_before(next: &Snapshot, list: ManifestList) -> Result<ManifestList> {
    // A compaction has the rows of its parent as it stands.
    if next.operation() == Some("replace") {
        return Ok(list);
    }
    let undoing = Some(next.snapshot_id);
    if list.iter().any(|manifest| manifest.added_by == undoing && manifest.removed_files > 0) {
        return Err(removed_files(next));
    }
    let undo = |manifest: &Arc<ManifestFile>| {
        if manifest.added_by.is_some() && manifest.added_by != undoing {
            return manifest.clone();
        }
        Arc::new(ManifestFile { undoing, ..ManifestFile::clone(manifest) })
    };
    Ok(Arc::new(list.iter().map(undo).collect()))
}

fn removed_files(append: &Snapshot) -> Error {
    Error::needs_full_reload(format_args!(
        "`from` has expired, and the append after it (snapshot {}) also removed files",
        append.snapshot_id
    ))
}

fn check_compaction(compaction: &Snapshot) -> Result<()> {
    let count = |key| compaction.count(key);
    let sum =
        |keys: [&'static str; 2]| keys.into_iter().filter_map(count).fold(0, u64::saturating_add);
    // Without a count of the removed rows, nothing shows that they were written again.
    let removes_files = count("deleted-data-files").is_some_and(|files| files > 0);
    let removed = count("deleted-records").or((!removes_files).then_some(0));
    let lost = removed.and_then(|removed| removed.checked_sub(count("added-records").unwrap_or(0)));
    let positions = sum(["removed-position-deletes", "total-position-deletes"]);
    let has_equality_deletes = sum(["removed-equality-deletes", "total-equality-deletes"]) > 0;
    let adds_deletes = sum(["added-position-deletes", "added-equality-deletes"])
        > sum(["removed-position-deletes", "removed-equality-deletes"]);
    if !adds_deletes && lost.is_some_and(|lost| has_equality_deletes || lost <= positions) {
        return Ok(());
    }
    Err(Error::needs_full_reload(format_args!(
        "`from` has expired, and the row counts of the compaction after it (snapshot {}) disagree or are missing",
        compaction.snapshot_id
    )))
}
