//! Deals a plan's files out to partitions. Partitions share nothing, so each can run anywhere.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use iceberg::spec::NestedFieldRef;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::group::{Group, OPENING_BYTES, cost};
use crate::model::Side;
use crate::plan::{DeltaPlan, FileChange, Step, Strategy};
use crate::request::Commit;
use crate::table::ContentFile;

/// Files are not cut into parts smaller than this, and groups are joined up to it.
const PIECE_BYTES: u64 = 8 << 20;

/// One partition's share of a step.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Work {
    pub commit: Commit,
    /// The index of the step's equality run.
    pub run: Option<usize>,
    pub key_deletes: Vec<Arc<ContentFile>>,
    /// Whether the rows that key-only deletes reach are left to them.
    pub has_key_deletes: bool,
    /// Whether it takes the step's deletes from the run's carried files. They are compared with
    /// the one group of `compared`, if there is one.
    pub deletes_carried_rows: bool,
    /// By [`Side`], the files that need no comparing.
    pub streamed: [Vec<Part>; 2],
    pub compared: Vec<Group>,
    pub bytes: u64,
}

/// A changed file, or a range of its rows.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Part {
    pub change: FileChange,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rows: Option<Range<u32>>,
}

impl Work {
    pub fn changes(&self) -> impl Iterator<Item = &FileChange> {
        let streamed = self.streamed.iter().flatten().map(|part| &part.change);
        streamed.chain(self.compared.iter().flat_map(Group::changes))
    }
}

/// Each busy partition's share of the steps, in order.
pub(super) type Partitions = Vec<Vec<Arc<Work>>>;

enum Piece {
    Keys(Arc<ContentFile>),
    Streamed(Side, Part),
    Compared(Group),
}

/// Gives each piece of each step, largest first, to the least loaded partition.
struct Dealer<'a> {
    plan: &'a DeltaPlan,
    partitions: Partitions,
    loads: Vec<u64>,
    /// The partition of each run that has carried files.
    homes: BTreeMap<usize, usize>,
}

impl<'a> Dealer<'a> {
    fn new(plan: &'a DeltaPlan, count: usize) -> Self {
        Self {
            plan,
            partitions: vec![vec![]; count],
            loads: vec![0; count],
            homes: BTreeMap::new(),
        }
    }

    fn deal(
        &mut self,
        step: &Step,
        commit: Commit,
        mut pieces: Vec<(u64, Piece)>,
        with_carried: bool,
    ) {
        let run = self.plan.run_of(step.ordinal as usize);
        let no_work = || Work {
            commit,
            run: run.map(|(at, _)| at),
            key_deletes: vec![],
            has_key_deletes: step.strategy == Strategy::Keys,
            deletes_carried_rows: false,
            streamed: Default::default(),
            compared: vec![],
            bytes: 0,
        };
        let mut load = |partition: Option<usize>, bytes: u64| {
            let partition = partition.or(self.loads.iter().position_min()).unwrap_or(0);
            self.loads[partition] = self.loads[partition].saturating_add(bytes);
            partition
        };
        // A run's carried files are read once, so one partition takes all of its steps.
        let home = run.filter(|_| with_carried).map(|(at, run)| {
            let bytes = || {
                run.carried.iter().fold(0u64, |sum, carried| sum.saturating_add(carried.file.size))
            };
            *self.homes.entry(at).or_insert_with(|| load(None, bytes()))
        });
        let mut shares = BTreeMap::from_iter(
            home.map(|home| (home, Work { deletes_carried_rows: true, ..no_work() })),
        );
        pieces.sort_by_key(|(bytes, _)| Reverse(*bytes));
        for (bytes, piece) in pieces {
            let work = shares.entry(load(home, bytes)).or_insert_with(no_work);
            work.bytes = work.bytes.saturating_add(bytes);
            match piece {
                Piece::Keys(file) => work.key_deletes.push(file),
                Piece::Streamed(side, part) => work.streamed[side as usize].push(part),
                Piece::Compared(group) => work.compared.push(group),
            }
        }
        for (partition, work) in shares {
            self.partitions[partition].push(Arc::new(work));
        }
    }

    fn finish(mut self) -> Partitions {
        self.partitions.retain(|works| !works.is_empty());
        self.partitions
    }
}

/// The work of up to `count` partitions, and that of as many more whose rows must be shuffled.
/// The latter holds the groups that exceed both a partition's share and `shuffle_over` bytes.
pub(super) fn schedule(
    plan: &DeltaPlan,
    commits: &[Commit],
    columns: &[NestedFieldRef],
    count: usize,
    shuffle_over: Option<u64>,
) -> [Partitions; 2] {
    let fair_share = cost(plan.steps.iter().flat_map(Step::changes)) / count as u64;
    let shuffle_over = shuffle_over
        .filter(|_| count > 1)
        .map(|bytes| if bytes == 0 { 0 } else { bytes.max(fair_share) });
    let compared = |group: Group| (cost(group.changes()), Piece::Compared(group));
    let (mut whole, mut shuffled) = (Dealer::new(plan, count), Dealer::new(plan, count));
    for (step, commit) in plan.steps.iter().zip(commits) {
        let keys = step
            .key_deletes
            .iter()
            .map(|file| (file.size.saturating_add(OPENING_BYTES), Piece::Keys(file.clone())));
        let mut pieces = keys.collect_vec();
        for (side, changes) in Side::BOTH.into_iter().zip([&step.delete_only, &step.insert_only]) {
            let parts =
                changes.iter().flat_map(|change| parts(change, fair_share.max(PIECE_BYTES)));
            pieces.extend(parts.map(|(bytes, part)| (bytes, Piece::Streamed(side, part))));
        }
        let is_too_large = |group: &Vec<FileChange>| {
            !step.deletes_carried_rows && shuffle_over.is_some_and(|bytes| cost(group) > bytes)
        };
        let (too_large, groups): (Vec<_>, Vec<_>) =
            step.compared.iter().cloned().partition(is_too_large);
        // A partition compares one group at a time, so small ones would wait on the store in turn.
        let joined = groups.into_iter().map(|group| (cost(&group), group)).coalesce(
            |(size, mut group), (more, mut next)| {
                if size.saturating_add(more) > fair_share.min(PIECE_BYTES) {
                    return Err(((size, group), (more, next)));
                }
                group.append(&mut next);
                Ok((size + more, group))
            },
        );
        pieces.extend(joined.map(|(_, group)| compared(Group::new(group, columns))));
        whole.deal(step, *commit, pieces, step.deletes_carried_rows);

        let shares =
            too_large.into_iter().flat_map(|group| Group::new(group, columns).split(count));
        shuffled.deal(step, *commit, shares.map(compared).collect(), false);
    }
    [whole.finish(), shuffled.finish()]
}

/// Cuts a file into ranges of rows of about `part_bytes` each.
fn parts(change: &FileChange, part_bytes: u64) -> impl Iterator<Item = (u64, Part)> {
    const MAX_PARTS: u64 = 1024;
    let count = if change.has_equality_deletes {
        1
    } else {
        change.file.size.div_ceil(part_bytes).clamp(1, MAX_PARTS)
    };
    let row =
        move |part: u64| (change.file.record_count.min(u32::MAX.into()) * part / count) as u32;
    (0..count).map(move |part| {
        let rows = (count > 1).then(|| row(part)..row(part + 1));
        (cost([change]) / count, Part { change: change.clone(), rows })
    })
}
