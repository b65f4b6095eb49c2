//! Manifest lists that call a manifest of deletes one of data, or the reverse.
//!
//! Planning finds a file's deletes by those labels, without reading every manifest. So at the first
//! sign of a wrong one, it starts again and reads them all.

use std::sync::Arc;

use itertools::Itertools;

use super::live::load;
use crate::model::Result;
use crate::table::{LoadedTable, ManifestFile, ManifestList, Snapshot};

/// Whether `list` has fewer delete files than its snapshot's summary, and more data files.
pub(super) fn disagrees_with_summary(list: &ManifestList, snapshot: &Snapshot) -> bool {
    let listed = |holds_deletes: bool| {
        let of_kind = list.iter().filter(|manifest| manifest.holds_deletes == holds_deletes);
        of_kind.filter_map(|manifest| manifest.live_files).fold(0, u64::saturating_add)
    };
    snapshot.count("total-delete-files").is_some_and(|total| listed(true) < total)
        && snapshot.count("total-data-files").is_some_and(|total| listed(false) > total)
}

/// `list`, with an entry for each kind of file that each of its manifests holds.
pub(super) async fn relabelled(table: &LoadedTable, list: &ManifestList) -> Result<ManifestList> {
    let manifests = load(table, list, (0..list.len()).collect()).await?;
    let entries = manifests.iter().flat_map(|(at, files)| {
        let (listed, kinds) = (&list[*at], files.iter().map(|file| file.is_deletes()).unique());
        kinds.map(|holds_deletes| {
            Arc::new(ManifestFile {
                holds_deletes,
                is_one_kind_of_it: true,
                ..ManifestFile::clone(listed)
            })
        })
    });
    Ok(Arc::new(entries.collect()))
}
