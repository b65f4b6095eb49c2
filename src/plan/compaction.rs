//! Decides whether a commit that is labelled `replace` can be skipped, for those who trust it.

use std::collections::HashSet;

use itertools::Itertools;

use super::live::{Difference, File, Live};
use crate::model::Compactions;
use crate::request::Window;
use crate::table::{Content, Layouts};

/// Whether the step at `ordinal` is a compaction that the caller trusts.
pub(super) fn is_trusted(window: &Window, ordinal: usize) -> bool {
    window.compactions == Compactions::Trust
        && window.heads[ordinal].operation() == Some("replace")
        && window.base(ordinal).is_some()
        && window.is_one_snapshot(ordinal)
}

/// Whether nothing in its manifests speaks against a compaction. `base` has read its deletes.
pub(super) fn seems_faithful(base: &Live, difference: &Difference, layouts: &Layouts) -> bool {
    counts_agree(base, difference) && !may_revive_rows(base, difference, layouts)
}

fn rows<'a>(files: impl Iterator<Item = &'a File>) -> u128 {
    files.map(|file| u128::from(file.record_count)).sum()
}

/// Whether it wrote the rows that it removed, less as many as their deletes explain.
fn counts_agree(base: &Live, difference: &Difference) -> bool {
    let deletes = |files: &[File]| rows(files.iter().filter(|file| file.content != Content::Data));
    let lost = rows(difference.removed_data()).checked_sub(rows(difference.added_data()));
    let Some(lost) = lost.filter(|_| deletes(&difference.added) <= deletes(&difference.removed))
    else {
        return false;
    };
    let applied = difference.removed_data().flat_map(|data| base.position_deletes(data));
    let applied = applied.collect_vec();
    // Position delete files may repeat a row, or name other files; a vector does neither.
    let vectors = applied.iter().filter(|file| matches!(file.content, Content::DeletionVector(_)));
    let oldest = difference.removed_data().map(|data| data.sequence_number).min();
    let has_equality_deletes = oldest.is_some_and(|oldest| {
        base.equality_deletes().iter().any(|delete| delete.sequence_number > oldest)
    });
    rows(vectors) <= lost && (has_equality_deletes || lost <= rows(applied.iter()))
}

/// Whether it may have freed rows from an equality delete that raced it: the delete is newer than
/// a file it wrote, and is dropped or does not reach that file's spec.
fn may_revive_rows(base: &Live, difference: &Difference, layouts: &Layouts) -> bool {
    let written =
        difference.added_data().map(|file| (file.partition.spec_id, file.sequence_number));
    let oldest_by_spec = written.into_grouping_map().min();
    let removed: HashSet<_> = difference.removed_equality().map(|file| file.identity()).collect();
    base.equality_deletes().iter().any(|delete| {
        let is_scoped = !layouts.is_global(delete);
        oldest_by_spec.iter().any(|(spec_id, oldest)| {
            delete.sequence_number > *oldest
                && (removed.contains(&delete.identity())
                    || (is_scoped && delete.partition.spec_id != *spec_id))
        })
    })
}
