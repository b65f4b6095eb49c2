//! Gives each piece of each step, largest first, to the least loaded partition. A streamed file
//! that would overload it is cut, so that the partitions end together.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use iceberg::spec::NestedFieldRef;
use itertools::Itertools;

use super::file_group::{FileGroup, OPENING_BYTES, cost};
use super::step_work::{FilePart, Partitions, StepWork};
use crate::model::Side;
use crate::plan::{DeltaPlan, FileChange, Step, Strategy};
use crate::request::Commit;
use crate::table::ContentFile;

/// Files are not cut into parts smaller than this.
const PART_BYTES: u64 = 8 << 20;

pub(crate) struct Schedule {
    /// The work that each partition finishes by itself.
    pub whole: Partitions,
    /// The shares of groups that are too large for one machine, whose rows must be shuffled.
    pub shuffled: Partitions,
}

/// The work of up to `count` partitions. A group that exceeds both a partition's share and
/// `shuffle_over` bytes is shuffled.
pub(crate) fn schedule(
    plan: &DeltaPlan,
    commits: &[Commit],
    columns: &[NestedFieldRef],
    count: usize,
    shuffle_over: Option<u64>,
) -> Schedule {
    let fair_share = cost(plan.steps.iter().flat_map(Step::changes)) / count as u64;
    let shuffle_over = shuffle_over
        .filter(|_| count > 1)
        .map(|bytes| if bytes == 0 { 0 } else { bytes.max(fair_share) });
    let compared = |group: FileGroup| (cost(group.changes()), Piece::Compared(group));
    let [mut whole, mut shuffled] = [(); 2].map(|()| Assigner::new(plan, count, fair_share));
    for (step, commit) in plan.steps.iter().zip(commits) {
        let keys = step.key_deletes.iter();
        let keys =
            keys.map(|file| (file.size.saturating_add(OPENING_BYTES), Piece::Keys(file.clone())));
        let mut pieces = keys.collect_vec();
        for (side, changes) in Side::BOTH.into_iter().zip([&step.delete_only, &step.insert_only]) {
            let parts = changes.iter().flat_map(|change| parts(change, fair_share.max(PART_BYTES)));
            pieces.extend(parts.map(|(bytes, part)| (bytes, Piece::Streamed(side, part))));
        }
        if !step.compared.is_empty() {
            let group = FileGroup::new(step.compared.clone(), columns);
            let is_too_large = shuffle_over.is_some_and(|bytes| cost(group.changes()) > bytes);
            if is_too_large && !step.deletes_carried_rows {
                shuffled.assign(
                    step,
                    *commit,
                    group.split(count).into_iter().map(compared).collect(),
                );
            } else {
                pieces.push(compared(group));
            }
        }
        whole.assign(step, *commit, pieces);
    }
    Schedule { whole: whole.finish(), shuffled: shuffled.finish() }
}

enum Piece {
    Keys(Arc<ContentFile>),
    Streamed(Side, FilePart),
    Compared(FileGroup),
}

struct Assigner<'a> {
    plan: &'a DeltaPlan,
    partitions: Partitions,
    loads: Vec<u64>,
    fair_share: u64,
    /// The partition of each run that has carried files.
    homes: BTreeMap<usize, usize>,
}

impl<'a> Assigner<'a> {
    fn new(plan: &'a DeltaPlan, count: usize, fair_share: u64) -> Self {
        Self {
            plan,
            partitions: vec![vec![]; count],
            loads: vec![0; count],
            fair_share,
            homes: BTreeMap::new(),
        }
    }

    fn assign(&mut self, step: &Step, commit: Commit, mut pieces: Vec<(u64, Piece)>) {
        let run = self.plan.run_of(step.ordinal as usize);
        let no_work = || StepWork {
            commit,
            run: run.map(|(at, _)| at),
            key_deletes: vec![],
            has_key_deletes: step.strategy == Strategy::Keys,
            deletes_carried_rows: false,
            is_compaction: step.operation.as_deref() == Some("replace"),
            streamed: Default::default(),
            compared: vec![],
            bytes: 0,
        };
        // A run's carried files are read once, so one partition takes all of its steps.
        let home = run.filter(|_| step.deletes_carried_rows).map(|(at, run)| {
            let sizes = run.carried.iter().map(|carried| carried.file.size);
            let bytes = || sizes.fold(0, u64::saturating_add);
            *self.homes.entry(at).or_insert_with(|| load(&mut self.loads, None, bytes()))
        });
        let mut shares = BTreeMap::from_iter(
            home.map(|home| (home, StepWork { deletes_carried_rows: true, ..no_work() })),
        );
        pieces.sort_by_key(|(bytes, _)| Reverse(*bytes));
        let mut pieces = VecDeque::from(pieces);
        while let Some((mut bytes, mut piece)) = pieces.pop_front() {
            let room =
                self.fair_share.saturating_sub(self.loads.iter().copied().min().unwrap_or(0));
            if let (None, Piece::Streamed(side, part)) = (home, &mut piece)
                && let Some(rest) = cut(part, room, bytes)
            {
                pieces.push_front((bytes - room, Piece::Streamed(*side, rest)));
                bytes = room;
            }
            let work = shares.entry(load(&mut self.loads, home, bytes)).or_insert_with(no_work);
            work.bytes = work.bytes.saturating_add(bytes);
            match piece {
                Piece::Keys(file) => work.key_deletes.push(file),
                Piece::Streamed(side, part) => work.streamed[side].push(part),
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

/// Adds `bytes` to `partition`, or else to the least loaded, which it returns.
fn load(loads: &mut [u64], partition: Option<usize>, bytes: u64) -> usize {
    let partition = partition.or(loads.iter().position_min()).unwrap_or(0);
    loads[partition] = loads[partition].saturating_add(bytes);
    partition
}

/// Leaves `part` with `room` of its `bytes`, and returns the rest, unless either would be small.
fn cut(part: &mut FilePart, room: u64, bytes: u64) -> Option<FilePart> {
    if part.change.has_equality_deletes || room.min(bytes.checked_sub(room)?) < PART_BYTES {
        return None;
    }
    let rows = part.rows.clone().unwrap_or(0..u32::MAX);
    let count =
        part.change.file.record_count.min(rows.end.into()).checked_sub(rows.start.into())?;
    let middle = rows.start + (u128::from(count) * u128::from(room) / u128::from(bytes)) as u32;
    part.rows = Some(rows.start..middle);
    Some(FilePart { change: part.change.clone(), rows: Some(middle..rows.end) })
}

/// Cuts a file into ranges of rows of about `part_bytes` each. The last has no end, since the
/// file may hold more rows than its manifest says.
fn parts(change: &FileChange, part_bytes: u64) -> impl Iterator<Item = (u64, FilePart)> {
    const MAX_PARTS: u64 = 1024;
    let bytes = cost([change]);
    let most = if change.has_equality_deletes { 1 } else { MAX_PARTS };
    let count = bytes.saturating_sub(OPENING_BYTES).div_ceil(part_bytes).clamp(1, most);
    let row = move |part: u64| match part == count {
        true => u32::MAX,
        false => (change.file.record_count.min(u32::MAX.into()) * part / count) as u32,
    };
    (0..count).map(move |part| {
        let rows = (count > 1).then(|| row(part)..row(part + 1));
        (bytes / count, FilePart { change: change.clone(), rows })
    })
}
