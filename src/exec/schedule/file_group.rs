//! Files whose rows are compared, with a hint at which new file continues which old ones.
//!
//! The hint comes from bounds. A wrong one costs time, and changes no row.

use std::cmp::Reverse;

use iceberg::spec::NestedFieldRef;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::model::{ColumnBounds, ordered_type};
use crate::plan::{FileChange, common_prefix};
use crate::table::ContentFile;

/// Opening a file costs about as much as reading this many bytes.
pub(super) const OPENING_BYTES: u64 = 32 << 10;

/// About how many bytes reading the changed rows takes.
pub(super) fn cost<'a>(changes: impl IntoIterator<Item = &'a FileChange>) -> u64 {
    /// A page of each column, for a row that a position delete names.
    const ROW_BYTES: u64 = 1 << 20;
    let bytes = |change: &FileChange| match (&change.base, &change.head) {
        (Some(base), Some(head)) if !change.has_equality_deletes => {
            let common = common_prefix(base, head);
            let named = base[common..].iter().chain(&head[common..]).map(|file| file.record_count);
            change.file.size.min(named.fold(0, u64::saturating_add).saturating_mul(ROW_BYTES))
        }
        _ => change.file.size,
    };
    let costs = changes.into_iter().map(|change| bytes(change).saturating_add(OPENING_BYTES));
    costs.fold(0, u64::saturating_add)
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FileGroup {
    /// The output column whose bounds tell the old files apart best, if any does.
    pub guide: Option<usize>,
    /// Each file with its bounds of that column.
    pub files: Vec<(FileChange, ColumnBounds)>,
}

impl FileGroup {
    pub fn new(changes: Vec<FileChange>, columns: &[NestedFieldRef]) -> Self {
        let old =
            changes.iter().filter(|change| change.may_have.deletes).map(|change| &*change.file);
        let guide = most_telling(&old.collect_vec(), columns);
        let with_bounds = |change: FileChange| {
            let bounds = guide
                .map_or(ColumnBounds::UNKNOWN, |guide| bounds_of(&change.file, &columns[guide]));
            (change, bounds)
        };
        Self { guide, files: changes.into_iter().map(with_bounds).collect() }
    }

    pub fn changes(&self) -> impl Iterator<Item = &FileChange> {
        self.files.iter().map(|(change, _)| change)
    }

    /// Up to `count` shares of about one size, each new file with the old files that it seems
    /// to continue. They are not independent: what is left of them must be compared again.
    pub fn split(self, count: usize) -> Vec<FileGroup> {
        let (old, new): (Vec<_>, Vec<_>) =
            self.files.into_iter().partition(|(change, _)| change.may_have.deletes);
        // A rewritten file shares its lower bound with one of its origins, and its upper with one.
        let by_lower = new
            .iter()
            .enumerate()
            .filter_map(|(at, (_, bounds))| Some((bounds.lower.clone()?, at)));
        let by_upper = new
            .iter()
            .enumerate()
            .filter_map(|(at, (_, bounds))| Some((bounds.upper.clone()?, at)));
        let (by_lower, by_upper) = (by_lower.into_group_map(), by_upper.into_group_map());
        let mut families = new.into_iter().map(|file| vec![file]).collect_vec();
        let mut unplaced = Vec::new();
        for file in old {
            let ends = [(&by_lower, &file.1.lower), (&by_upper, &file.1.upper)];
            match ends.iter().find_map(|(by_end, end)| by_end.get(end.as_ref()?)?.first().copied())
            {
                Some(at) if file.0.head.is_none() => families[at].push(file),
                _ => unplaced.push(file),
            }
        }
        place_by_rows(&mut families, unplaced);
        let size =
            |files: &[(FileChange, ColumnBounds)]| cost(files.iter().map(|(change, _)| change));
        let mut shares = (0..count).map(|_| (0u64, vec![])).collect_vec();
        for mut family in families.into_iter().sorted_by_key(|family| Reverse(size(family))) {
            if let Some((load, files)) = shares.iter_mut().min_by_key(|(load, _)| *load) {
                *load = load.saturating_add(size(&family));
                files.append(&mut family);
            }
        }
        let shares = shares.into_iter().filter(|(_, files)| !files.is_empty());
        shares.map(|(_, files)| FileGroup { guide: self.guide, files }).collect()
    }
}

/// Gives each `old` file to a family whose new file, its first, has that many rows unaccounted for.
fn place_by_rows(
    families: &mut Vec<Vec<(FileChange, ColumnBounds)>>,
    old: Vec<(FileChange, ColumnBounds)>,
) {
    const MOST_TRIED: usize = 256;
    let rows = |(change, _): &(FileChange, ColumnBounds)| change.file.record_count;
    let lacking = families.iter().enumerate().filter_map(|(at, family)| {
        let (new, origins) = family.split_first()?;
        Some((at, origins.iter().map(rows).fold(rows(new), u64::saturating_sub)))
    });
    let mut lacking = lacking.filter(|(_, rows)| *rows > 0).collect_vec();
    for file in old {
        let fits = |(at, lacks): &(usize, u64)| {
            file.0.head.is_none()
                && *lacks > rows(&file) / 2
                && families[*at][0].1.overlaps(&file.1)
        };
        let Some(found) = lacking.iter().take(MOST_TRIED).position(fits) else {
            families.push(vec![file]);
            continue;
        };
        let (at, lacks) = &mut lacking[found];
        *lacks = lacks.saturating_sub(rows(&file));
        families[*at].push(file);
        if *lacks == 0 {
            lacking.swap_remove(found);
        }
    }
}

fn bounds_of(file: &ContentFile, column: &NestedFieldRef) -> ColumnBounds {
    let kind = ordered_type(column);
    kind.map_or(ColumnBounds::UNKNOWN, |kind| file.summary(column.id, kind))
}

/// The index of the one of `columns` whose bounds tell the `files` apart best, if any does.
fn most_telling(files: &[&ContentFile], columns: &[NestedFieldRef]) -> Option<usize> {
    /// Wide tables keep bounds for their leading columns, if any.
    const COLUMNS_TRIED: usize = 32;
    if files.len() < 2 {
        return None;
    }
    let scored = columns.iter().take(COLUMNS_TRIED).enumerate().map(|(column, field)| {
        let bounds = files.iter().map(|file| bounds_of(file, field));
        let bounds = bounds.sorted_by(|a, b| a.lower.cmp(&b.lower)).collect_vec();
        let neighbours = || bounds.iter().tuple_windows();
        let apart = neighbours().filter(|(a, b)| a.upper.is_some() && a.upper < b.lower).count();
        let distinct =
            neighbours().filter(|(a, b)| a.lower.is_some() && a.lower != b.lower).count();
        ((apart, distinct), column)
    });
    let best = scored.rev().max_by_key(|(score, _)| *score);
    best.filter(|((_, distinct), _)| *distinct > 0).map(|(_, column)| column)
}
