//! Fetches the footers of a step's remote files all at once, so that no scan waits for its own.

use futures::future::join_all;
use itertools::Itertools;

use super::row_source::RowSource;
use crate::exec::schedule::StepWork;
use crate::model::{Result, spawn};
use crate::plan::{FileChange, common_prefix};

/// More might push each other out of the cache before their scans.
const MOST_FILES: usize = 64;

/// The fetches run until the result is dropped.
pub(crate) fn fetch_footers_ahead(
    source: &RowSource,
    work: &StepWork,
) -> Option<impl Future<Output = Result<()>> + use<>> {
    let selections =
        [&source.streamed.deletes, &source.streamed.inserts].map(|spec| &spec.selection);
    let only_counts = selections.iter().all(|selection| selection.fields.is_empty());
    if source.resources.may_stop_early || only_counts {
        return None;
    }
    let is_filtered = selections.iter().any(|selection| selection.may_skip_rows());
    let files = work
        .changes()
        .filter(|change| source.reader.waits_for_footer(&change.file) && is_sure_to_be_read(change))
        .map(|change| {
            let has_deletes =
                change.base.iter().chain(&change.head).any(|deletes| !deletes.is_empty());
            (change.file.clone(), is_filtered || has_deletes)
        })
        .take(MOST_FILES)
        .collect_vec();
    if files.is_empty() {
        return None;
    }
    let reader = source.reader.clone();
    Some(spawn(async move {
        join_all(files.iter().map(|(file, skips_pages)| reader.fetch_footer(file, *skips_pages)))
            .await;
        Ok(())
    }))
}

/// A delete file that serves many data files may name no row of this one.
fn is_sure_to_be_read(change: &FileChange) -> bool {
    let (Some(base), Some(head)) = (&change.base, &change.head) else { return true };
    head[common_prefix(base, head)..].iter().any(|delete| delete.referenced_file.is_some())
}
