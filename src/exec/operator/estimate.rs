//! About how many rows a feed has. Writers record wrong counts, so this is never more than a guess.

use std::sync::Arc;

use crate::exec::schedule::StepWork;
use crate::model::Side;
use crate::plan::FileChange;
use crate::table::ContentFile;

/// One in so many of the rows that a rewrite has on both sides is taken to have changed.
const ROWS_PER_CHANGE: u64 = 20;

pub(super) fn expected_rows(work: &StepWork) -> u64 {
    let mut rows = recorded(&work.key_deletes);
    for side in Side::BOTH {
        for part in &work.streamed[side] {
            let changed = changed_rows(&part.change, side);
            let share = part.rows.as_ref().map_or(changed, |range| {
                let all = part.change.file.record_count;
                let within = all.min(range.end.into()).saturating_sub(range.start.into());
                changed.saturating_mul(within) / all.max(1)
            });
            rows = rows.saturating_add(share);
        }
    }
    for group in work.compared.iter().filter(|_| !work.is_compaction) {
        let on = |side| total(group.changes().map(|change| changed_rows(change, side)));
        let (lost, gained) = (on(Side::Delete), on(Side::Insert));
        rows = total([rows, lost.abs_diff(gained), 2 * lost.min(gained).div_ceil(ROWS_PER_CHANGE)]);
    }
    rows.max(1)
}

fn changed_rows(change: &FileChange, side: Side) -> u64 {
    let live = |deletes: &Option<Vec<Arc<ContentFile>>>| {
        let live = |deletes: &Vec<_>| change.file.record_count.saturating_sub(recorded(deletes));
        deletes.as_ref().map_or(0, live)
    };
    match side {
        Side::Delete => live(&change.base).saturating_sub(live(&change.head)),
        Side::Insert if change.base.is_none() => {
            // A delete file may name rows of many data files, which would leave none of any.
            live(&change.head).max(change.file.record_count / 2)
        }
        Side::Insert => live(&change.head).saturating_sub(live(&change.base)),
    }
}

fn recorded(files: &[Arc<ContentFile>]) -> u64 {
    total(files.iter().map(|file| file.record_count))
}

pub(super) fn total(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}
