//! Splits a step's files into groups that share no row, by partition and by column bounds.
//!
//! Rows can only cancel or pair if they agree on certain columns. Files whose values of such
//! a column cannot meet need no comparing, and can be read on different cores or machines.

use std::collections::HashMap;

use iceberg::spec::{NestedFieldRef, Transform};
use itertools::Itertools;

use super::FileChange;
use super::evidence::may_be_off_by_one;
use crate::model::{ColumnBounds, Side};
use crate::table::{ContentFile, Layouts};

/// Wide tables keep bounds for their leading columns, if any.
const COLUMNS_TRIED: usize = 32;

pub(super) fn has_both_sides(files: &[FileChange]) -> bool {
    Side::BOTH.iter().all(|side| files.iter().any(|change| change.may_have(*side)))
}

/// Groups such that rows that agree on all of `columns` are in one group.
pub(super) fn independent(
    files: Vec<FileChange>,
    columns: &[NestedFieldRef],
    layouts: &Layouts,
) -> Vec<Vec<FileChange>> {
    let mut groups = by_partition(files, columns, layouts);
    for column in columns.iter().take(COLUMNS_TRIED) {
        let split = |group: Vec<FileChange>| match group.len() > 1 && has_both_sides(&group) {
            true => by_bounds(
                group.into_iter().map(|change| (bounds_of(&change.file, column), change)).collect(),
            ),
            false => vec![group],
        };
        groups = groups.into_iter().flat_map(split).collect();
    }
    groups
}

pub(crate) fn bounds_of(file: &ContentFile, column: &NestedFieldRef) -> ColumnBounds {
    column
        .field_type
        .as_primitive_type()
        .map_or(ColumnBounds::UNKNOWN, |kind| file.summary(column.id, kind))
}

fn by_partition(
    files: Vec<FileChange>,
    columns: &[NestedFieldRef],
    layouts: &Layouts,
) -> Vec<Vec<FileChange>> {
    let spec = files.iter().map(|change| change.file.partition.spec_id).all_equal_value().ok();
    let fields = spec.and_then(|id| layouts.specs.get(&id)).into_iter().flatten().enumerate();
    let usable = fields.filter(|(at, field)| {
        let source = columns.iter().find(|column| Some(column.id) == field.source_id);
        let is_doubtful = |change: &FileChange| {
            may_be_off_by_one(field, change.file.partition.values[*at].as_ref())
        };
        source.is_some_and(|source| !source.field_type.is_floating_type())
            && !matches!(field.transform, Transform::Void | Transform::Unknown)
            && !files.iter().any(is_doubtful)
    });
    let usable = usable.map(|(at, _)| at).collect_vec();
    let (mut groups, mut positions) = (Vec::<Vec<_>>::new(), HashMap::new());
    for change in files {
        let values =
            usable.iter().map(|at| change.file.partition.values[*at].clone()).collect_vec();
        let at = *positions.entry(values).or_insert(groups.len());
        groups.resize_with(groups.len().max(at + 1), Vec::new);
        groups[at].push(change);
    }
    groups
}

/// Chains items whose bounds overlap, and joins all that may hold a NULL.
fn by_bounds<T>(mut items: Vec<(ColumnBounds, T)>) -> Vec<Vec<T>> {
    items.sort_by(|(a, _), (b, _)| a.lower.cmp(&b.lower));
    let (valued, only_nulls): (Vec<_>, Vec<_>) =
        items.into_iter().partition(|(summary, _)| summary.may_have_values);
    let mut chains: Vec<(ColumnBounds, Vec<T>)> = Vec::new();
    for (summary, item) in valued {
        match chains
            .last_mut()
            .filter(|(chain, _)| chain.upper.is_none() || summary.lower <= chain.upper)
        {
            Some((chain, items)) => {
                chain.extend(&summary);
                items.push(item);
            }
            None => chains.push((summary, vec![item])),
        }
    }
    let mut with_nulls = only_nulls.into_iter().map(|(_, item)| item).collect_vec();
    let mut groups = Vec::new();
    for (chain, mut items) in chains {
        if chain.may_have_nulls { with_nulls.append(&mut items) } else { groups.push(items) }
    }
    groups.extend(Some(with_nulls).filter(|items| !items.is_empty()));
    groups
}

/// The index of the one of `columns` whose bounds tell the `files` apart best, if any does.
pub(crate) fn most_telling(files: &[&ContentFile], columns: &[NestedFieldRef]) -> Option<usize> {
    let scored = columns.iter().take(COLUMNS_TRIED).enumerate().map(|(column, field)| {
        let bounds = files
            .iter()
            .map(|file| ColumnBounds { may_have_nulls: false, ..bounds_of(file, field) })
            .collect_vec();
        let distinct = bounds.iter().filter_map(|bounds| bounds.lower.as_ref()).unique().count();
        let apart = by_bounds(bounds.into_iter().map(|bounds| (bounds, ())).collect()).len();
        ((apart, distinct), column)
    });
    let best = scored.rev().max_by_key(|(score, _)| *score);
    best.filter(|((_, distinct), _)| *distinct > 1).map(|(_, column)| column)
}
