//! Works out which data files a run's equality deletes may reach.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use iceberg::spec::NestedFieldRef;
use itertools::Itertools;

use super::live::Live;
use super::{CarriedFile, EqualityDelete, EqualityRun, FileChange, Lifetime};
use crate::model::{ColumnBounds, Error, Result};
use crate::table::LoadedTable;
use crate::table::{ContentFile, Layouts, Partition};

/// Finds the equality deletes that may apply to a data file, by scope, age and key bounds.
pub(crate) struct EqualityIndex<'a> {
    run: &'a EqualityRun,
    /// By partition, or `None` for global deletes.
    scopes: HashMap<Option<&'a Partition>, Vec<KeyGroup<'a>>>,
}

/// The deletes of one scope that have the same key fields.
struct KeyGroup<'a> {
    field_ids: &'a [i32],
    /// Each one's index in the run and the bounds of its keys, oldest first.
    deletes: Vec<(usize, Vec<ColumnBounds>)>,
}

impl EqualityRun {
    /// The columns to read for the key fields `ids`.
    pub(crate) fn key_columns(&self, ids: &[i32]) -> &[NestedFieldRef] {
        self.keys.iter().find(|(key, _)| key == ids).map_or(&[], |(_, columns)| columns)
    }

    /// What the manifest says of the fields `ids` in `file`. Other columns of an equality
    /// delete file say nothing of the rows that it deletes.
    pub(crate) fn key_bounds(&self, file: &ContentFile, ids: &[i32]) -> Vec<ColumnBounds> {
        let columns = self.key_columns(ids);
        let summary = |id: &i32| {
            let column = columns.iter().find(|column| column.id == *id)?;
            Some(file.summary(*id, column.field_type.as_primitive_type()?))
        };
        ids.iter().map(|id| summary(id).unwrap_or(ColumnBounds::UNKNOWN)).collect()
    }
}

impl<'a> EqualityIndex<'a> {
    pub fn new(run: &'a EqualityRun, layouts: &Layouts) -> Self {
        let mut scopes: HashMap<_, Vec<KeyGroup>> = HashMap::new();
        let oldest_first =
            run.deletes.iter().enumerate().sorted_by_key(|(_, delete)| delete.file.sequence_number);
        for (at, EqualityDelete { file, .. }) in oldest_first {
            let field_ids = file.equality_ids().unwrap_or_default();
            let groups = scopes
                .entry(Some(&file.partition).filter(|_| !layouts.is_global(file)))
                .or_default();
            let entry = (at, run.key_bounds(file, field_ids));
            match groups.iter_mut().find(|group| group.field_ids == field_ids) {
                Some(group) => group.deletes.push(entry),
                None => groups.push(KeyGroup { field_ids, deletes: vec![entry] }),
            }
        }
        Self { run, scopes }
    }

    /// The deletes that may apply to `data` by the end of the step `last`, with their indexes.
    pub fn matching(
        &self,
        data: &'a ContentFile,
        last: usize,
    ) -> impl Iterator<Item = (usize, &'a EqualityDelete)> {
        let groups = [None, Some(&data.partition)]
            .into_iter()
            .filter_map(|scope| self.scopes.get(&scope))
            .flatten();
        groups.flat_map(move |group| {
            let is_older = |(at, _): &(usize, _)| {
                self.run.deletes[*at].file.sequence_number <= data.sequence_number
            };
            let newer = &group.deletes[group.deletes.partition_point(is_older)..];
            let bounds =
                if newer.is_empty() { vec![] } else { self.run.key_bounds(data, group.field_ids) };
            newer
                .iter()
                .filter(move |(_, keys)| {
                    keys.iter().zip(&bounds).all(|(keys, values)| keys.overlaps(values))
                })
                .map(|(at, _)| (*at, &self.run.deletes[*at]))
                .filter(move |(_, delete)| delete.lifetime <= Lifetime::AddedIn(last))
        })
    }
}

/// The steps planned since the last run ended.
#[derive(Default)]
pub(super) struct OpenRun {
    pub first_step: usize,
    /// The changed files of each step.
    pub changes: Vec<Vec<FileChange>>,
    /// The equality deletes that those steps added or removed.
    pub deletes: Vec<EqualityDelete>,
    /// Whether the added ones come out as keys, so that no file is searched for them.
    pub keys_only: bool,
}

impl OpenRun {
    /// The first batch waits for a run's keys and rows, and they are held until their step.
    const MAX_STEPS: usize = 256;
    const MAX_KEYS: u64 = 4_000_000;

    pub fn steps(&self) -> Range<usize> {
        self.first_step..self.first_step + self.changes.len()
    }

    pub fn is_full(&self) -> bool {
        self.changes.len() >= Self::MAX_STEPS
            || self.deletes.iter().any(|delete| delete.lifetime == Lifetime::Removed)
            || self
                .deletes
                .iter()
                .map(|delete| delete.file.record_count.min(Self::MAX_KEYS))
                .sum::<u64>()
                >= Self::MAX_KEYS
    }

    /// The added and removed deletes for whose rows unchanged files must be searched.
    pub fn searched(&self) -> impl Iterator<Item = &ContentFile> {
        self.deletes.iter().filter(|_| !self.keys_only).map(|delete| &*delete.file)
    }

    /// Marks the changes that equality deletes reach, and finds the other files that they reach.
    /// `live` is the last head. If only one step has such deletes, those files become its changes.
    pub fn close(
        &mut self,
        table: &LoadedTable,
        layouts: &Layouts,
        live: &Live,
        is_watched: impl Fn(&ContentFile) -> bool,
    ) -> Result<Option<EqualityRun>> {
        let steps = self.steps();
        let own: std::collections::HashSet<_> =
            self.deletes.iter().map(|delete| delete.file.identity()).collect();
        let older = live.equality_deletes().iter().filter(|file| !own.contains(&file.identity()));
        let older =
            older.map(|file| EqualityDelete { file: file.clone(), lifetime: Lifetime::Throughout });
        let deletes = self.deletes.iter().cloned().chain(older).collect_vec();
        if deletes.is_empty() {
            return Ok(None);
        }
        let ids = deletes.iter().flat_map(|delete| delete.file.equality_ids()).unique();
        let keys =
            ids.map(|ids| Ok((ids.to_vec(), key_columns(table, ids)?))).collect::<Result<_>>()?;
        let mut run = EqualityRun { steps: steps.clone(), deletes, carried: vec![], keys };
        let index = EqualityIndex::new(&run, layouts);

        let mut needed = BTreeSet::new();
        // Whether a step of `during` adds, and whether it removes, a delete that may reach `file`.
        let mut reach = |file: &ContentFile, during: &Range<usize>, only_if_changed: bool| {
            let matching = index
                .matching(file, during.end - 1)
                .map(|(at, delete)| (at, delete.lifetime))
                .collect_vec();
            let adds =
                matching.iter().any(|(_, lifetime)| *lifetime >= Lifetime::AddedIn(during.start));
            let removes = matching.iter().any(|(_, lifetime)| *lifetime == Lifetime::Removed);
            let is_reached = if only_if_changed { adds || removes } else { !matching.is_empty() };
            is_reached.then(|| {
                needed.extend(matching.iter().map(|(at, _)| *at));
                [adds, removes]
            })
        };
        for (step, changes) in steps.clone().zip(&mut self.changes) {
            for change in changes {
                if let Some([adds, removes]) = reach(&change.file, &(step..step + 1), false) {
                    let stays = change.base.is_some() && change.head.is_some();
                    change.has_equality_deletes = true;
                    change.sides = [
                        change.sides[0] || (stays && adds && !self.keys_only),
                        change.sides[1] || (stays && removes),
                    ];
                }
            }
        }
        let mut carried = Vec::new();
        if self.searched().next().is_some() {
            for (file, during, position_deletes) in self.unchanged(live) {
                if !during.is_empty()
                    && is_watched(&file)
                    && let Some(sides) = reach(&file, &during, true)
                {
                    let position_deletes =
                        position_deletes.unwrap_or_else(|| live.position_deletes(&file));
                    carried.push((CarriedFile { file, position_deletes, steps: during }, sides));
                }
            }
        }
        carried.sort_by(|(a, _), (b, _)| {
            (a.steps.start, &a.file.path).cmp(&(b.steps.start, &b.file.path))
        });

        run.deletes = needed.into_iter().map(|at| run.deletes[at].clone()).collect();
        let changing =
            self.deletes.iter().map(|delete| delete.lifetime).map(|lifetime| match lifetime {
                Lifetime::AddedIn(step) => step,
                _ => steps.start,
            });
        if let Ok(step) = changing.dedup().exactly_one() {
            let changes =
                carried.into_iter().map(|(CarriedFile { file, position_deletes, .. }, sides)| {
                    let (base, head) = (Some(position_deletes.clone()), Some(position_deletes));
                    FileChange { file, base, head, has_equality_deletes: true, sides }
                });
            self.changes[step - steps.start].extend(changes);
        } else {
            run.carried = carried.into_iter().map(|(carried, _)| carried).collect();
        }
        Ok(Some(run).filter(|run| !run.deletes.is_empty()))
    }

    /// Each stretch of steps in which a data file is live and unchanged, with its position
    /// deletes then, or `None` if they are those of `live`.
    fn unchanged(&self, live: &Live) -> Vec<Stretch> {
        let mut stretches = Vec::new();
        // For each copy of a file that stays live after a change, the step after that change.
        let mut since: HashMap<_, Vec<usize>> = HashMap::new();
        for (step, changes) in self.steps().zip(&self.changes) {
            for change in changes.iter().filter(|change| change.base.is_some()) {
                let start = since
                    .get_mut(&change.file.identity())
                    .and_then(Vec::pop)
                    .unwrap_or(self.first_step);
                stretches.push((change.file.clone(), start..step, change.base.clone()));
            }
            for change in changes.iter().filter(|change| change.head.is_some()) {
                since.entry(change.file.identity()).or_default().push(step + 1);
            }
        }
        for file in live.data() {
            let start =
                since.get_mut(&file.identity()).and_then(Vec::pop).unwrap_or(self.first_step);
            stretches.push((file.clone(), start..self.steps().end, None));
        }
        stretches
    }
}

type Stretch = (Arc<ContentFile>, Range<usize>, Option<Vec<Arc<ContentFile>>>);

fn key_columns(table: &LoadedTable, ids: &[i32]) -> Result<Vec<NestedFieldRef>> {
    table.columns_down_to(ids).ok_or_else(|| {
        Error::unsupported(format!(
            "an equality delete has the key fields {ids:?}, which no schema of the table holds; compact the table"
        ))
    })
}
