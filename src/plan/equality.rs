//! Works out which data files a run's equality deletes reach: by partition and age, as the spec
//! says. The bounds in manifests play no part, since a wrong one would lose a delete.

use std::collections::HashMap;
use std::ops::Range;

use itertools::Itertools;

use super::delta_plan::{CarriedFile, EqualityDelete, EqualityRun, FileChange, Lifetime};
use super::evidence::Trust;
use super::live::{File, Live, surplus};
use crate::model::{Error, Result, Sides};
use crate::table::{ContentFile, Layouts, LoadedTable, Partition};

/// The steps planned since the last run ended.
#[derive(Default)]
pub(super) struct OpenRun {
    pub first_step: usize,
    /// The changed files of each step, and how far their statistics count.
    pub changes: Vec<(Vec<FileChange>, Trust)>,
    /// Whether the added deletes come out as keys, so that no file is searched for them.
    pub keys_only: bool,
    /// The equality deletes that those steps added or removed.
    deletes: Vec<EqualityDelete>,
    keys: u64,
}

impl OpenRun {
    /// The first batch waits for a run's keys and rows, and they are held until their step.
    const MAX_STEPS: usize = 4096;
    const MAX_KEYS: u64 = 4_000_000;

    pub fn starting_at(first_step: usize) -> Self {
        Self { first_step, ..Default::default() }
    }

    pub fn steps(&self) -> Range<usize> {
        self.first_step..self.first_step + self.changes.len()
    }

    pub fn has_deletes(&self) -> bool {
        !self.deletes.is_empty()
    }

    /// A step gives its removed deletes first.
    pub fn add_delete(&mut self, file: &File, lifetime: Lifetime) {
        self.keys = self.keys.saturating_add(file.record_count);
        self.deletes.push(EqualityDelete { file: file.clone(), lifetime });
    }

    pub fn is_full(&self) -> bool {
        self.changes.len() >= Self::MAX_STEPS
            || self.keys >= Self::MAX_KEYS
            || self.deletes.first().is_some_and(|delete| delete.lifetime == Lifetime::Removed)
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
        let added = self.deletes.iter().filter(|delete| delete.lifetime != Lifetime::Removed);
        let older = surplus(live.equality_deletes().iter(), added.map(|d| &d.file));
        let older =
            older.into_iter().map(|file| EqualityDelete { file, lifetime: Lifetime::Throughout });
        let deletes = older.chain(self.deletes.iter().cloned()).collect_vec();
        if deletes.is_empty() {
            return Ok(None);
        }
        let mut scopes = Scopes::new(&deletes, layouts);

        for (step, (changes, _)) in steps.clone().zip(&mut self.changes) {
            for change in changes {
                let Some(changing) = scopes.reach(&change.file, &(step..step + 1))? else {
                    continue;
                };
                let stays = change.base.is_some() && change.head.is_some();
                change.has_equality_deletes = true;
                change.may_have.deletes |= stays && changing.deletes && !self.keys_only;
                change.may_have.inserts |= stays && changing.inserts;
                scopes.note_read(&change.file);
            }
        }
        let mut carried = Vec::new();
        if self.searched().next().is_some() {
            for file in self.unchanged(live) {
                let changing = scopes.reach(&file.file, &file.steps)?.unwrap_or_default();
                if changing.any() && is_watched(&file.file) {
                    scopes.note_read(&file.file);
                    carried.push((file, changing));
                }
            }
        }
        carried.sort_by(|(a, _), (b, _)| {
            (a.steps.start, &a.file.path).cmp(&(b.steps.start, &b.file.path))
        });

        let needed = deletes.iter().filter(|delete| scopes.is_needed(&delete.file));
        let deletes = needed.cloned().collect_vec();
        let key_columns = |ids: &[i32]| {
            let columns = table.columns_down_to(ids).ok_or_else(|| {
                Error::unsupported(format!(
                    "an equality delete has the key fields {ids:?}, which no schema of the table \
                     holds; compact the table"
                ))
            });
            Ok((ids.to_vec(), columns?))
        };
        let keys = deletes.iter().flat_map(|delete| delete.file.equality_ids()).unique();
        let keys = keys.map(key_columns).collect::<Result<_>>()?;
        let mut run = EqualityRun { steps: steps.clone(), deletes, carried: vec![], keys };

        let step_of = |delete: &EqualityDelete| match delete.lifetime {
            Lifetime::AddedIn(step) => step,
            Lifetime::Removed | Lifetime::Throughout => steps.start,
        };
        if let Ok(step) = self.deletes.iter().map(step_of).dedup().exactly_one() {
            let changes = carried.into_iter().map(|(carried, may_have)| FileChange {
                file: carried.file,
                base: Some(carried.position_deletes.clone()),
                head: Some(carried.position_deletes),
                has_equality_deletes: true,
                may_have,
            });
            self.changes[step - steps.start].0.extend(changes);
        } else {
            run.carried = carried.into_iter().map(|(carried, _)| carried).collect();
        }
        Ok(Some(run).filter(|run| !run.deletes.is_empty()))
    }

    /// Each stretch of steps in which a data file is live and unchanged.
    fn unchanged(&self, live: &Live) -> Vec<CarriedFile> {
        let mut stretches = Vec::new();
        // For each copy of a file that stays live after a change, the step after that change.
        let mut since: HashMap<_, Vec<usize>> = HashMap::new();
        for (step, (changes, _)) in self.steps().zip(&self.changes) {
            for FileChange { file, base, .. } in changes {
                let Some(position_deletes) = base.clone() else { continue };
                let start = since.get_mut(&file.identity()).and_then(Vec::pop);
                let steps = start.unwrap_or(self.first_step)..step;
                stretches.push(CarriedFile { file: file.clone(), position_deletes, steps });
            }
            for change in changes.iter().filter(|change| change.head.is_some()) {
                since.entry(change.file.identity()).or_default().push(step + 1);
            }
        }
        for file in live.data() {
            let start = since.get_mut(&file.identity()).and_then(Vec::pop);
            let steps = start.unwrap_or(self.first_step)..self.steps().end;
            let position_deletes = live.position_deletes(file);
            stretches.push(CarriedFile { file: file.clone(), position_deletes, steps });
        }
        stretches.retain(|stretch| !stretch.steps.is_empty());
        stretches
    }
}

/// A run's deletes by partition, or under `None` those that are global.
struct Scopes<'a> {
    layouts: &'a Layouts,
    scopes: HashMap<Option<Partition>, Scope>,
}

/// The highest sequence numbers among the deletes of one scope.
#[derive(Default)]
struct Scope {
    /// The lowest, unlike the rest.
    oldest: Option<i64>,
    removed: Option<i64>,
    throughout: Option<i64>,
    /// For each step that adds one, in order, the highest of all that are added up to it.
    added: Vec<(usize, i64)>,
    /// The lowest sequence number among the data files of this scope that are read.
    oldest_read: Option<i64>,
}

impl<'a> Scopes<'a> {
    fn new(deletes: &[EqualityDelete], layouts: &'a Layouts) -> Self {
        let mut scopes: HashMap<_, Scope> = HashMap::new();
        for EqualityDelete { file, lifetime } in deletes {
            let scope = scopes.entry(scope_of(file, layouts)).or_default();
            let number = file.sequence_number;
            scope.oldest = Some(scope.oldest.map_or(number, |oldest| oldest.min(number)));
            match lifetime {
                Lifetime::Removed => scope.removed = scope.removed.max(Some(number)),
                Lifetime::Throughout => scope.throughout = scope.throughout.max(Some(number)),
                Lifetime::AddedIn(step) => {
                    let highest = scope.added.last().map_or(number, |(_, last)| number.max(*last));
                    scope.added.push((*step, highest));
                }
            }
        }
        Self { layouts, scopes }
    }

    /// If any delete reaches `data` by the end of `steps`: whether those steps may take rows from
    /// it by adding one, and give rows back by removing one.
    fn reach(&self, data: &ContentFile, steps: &Range<usize>) -> Result<Option<Sides<bool>>> {
        let may_be_its = |scope: &Partition| scope.may_equal(&data.partition);
        if !data.partition.is_known() && self.scopes.keys().flatten().any(may_be_its) {
            return Err(Error::unsupported(format!(
                "the manifest entry of {} lacks a partition value, so it is unknown which equality \
                 deletes reach it; rewrite the table's manifests",
                data.path
            )));
        }
        let reaches = |number: Option<i64>| number > Some(data.sequence_number);
        let (mut is_reached, mut changing) = (false, Sides::<bool>::default());
        for scope in
            [None, Some(data.partition.clone())].iter().filter_map(|key| self.scopes.get(key))
        {
            if scope.oldest.zip(data.at_latest).is_some_and(|(delete, data)| delete <= data) {
                return Err(Error::unsupported(format!(
                    "the manifest entry of {} lacks a sequence number, so it is unknown which \
                     equality deletes reach it; rewrite the table's data files",
                    data.path
                )));
            }
            let added = &scope.added[..scope.added.partition_point(|(step, _)| *step < steps.end)];
            let last_added = added.last().filter(|(_, highest)| reaches(Some(*highest)));
            is_reached |= last_added.is_some() || reaches(scope.removed.max(scope.throughout));
            changing.deletes |= last_added.is_some_and(|(step, _)| steps.contains(step));
            changing.inserts |= reaches(scope.removed);
        }
        Ok(is_reached.then_some(changing))
    }

    fn note_read(&mut self, data: &ContentFile) {
        for key in [None, Some(data.partition.clone())] {
            if let Some(scope) = self.scopes.get_mut(&key) {
                let oldest = scope.oldest_read.get_or_insert(data.sequence_number);
                *oldest = data.sequence_number.min(*oldest);
            }
        }
    }

    /// Whether `delete` reaches a data file that is read.
    fn is_needed(&self, delete: &ContentFile) -> bool {
        let oldest = self.scopes.get(&scope_of(delete, self.layouts)).and_then(|s| s.oldest_read);
        oldest.is_some_and(|oldest| delete.sequence_number > oldest)
    }
}

fn scope_of(delete: &ContentFile, layouts: &Layouts) -> Option<Partition> {
    (!layouts.is_global(delete)).then(|| delete.partition.clone())
}
