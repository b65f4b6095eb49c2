//! Deals a plan's files out to partitions. Partitions share nothing, so each can run anywhere.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::model::Side;
use crate::plan::{Commit, DeltaPlan, FileChange, Strategy};
use crate::read::ContentFile;

/// Opening a file costs about as much as reading this many bytes.
const OPENING_BYTES: u64 = 32 << 10;
/// A file is not cut into parts smaller than this.
const MIN_PART_BYTES: u64 = 8 << 20;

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
    pub compared: Vec<Vec<FileChange>>,
    pub bytes: u64,
}

/// A changed file, or a range of its rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Part {
    pub change: FileChange,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rows: Option<Range<u32>>,
}

impl Work {
    pub fn changes(&self) -> impl Iterator<Item = &FileChange> {
        self.streamed
            .iter()
            .flatten()
            .map(|part| &part.change)
            .chain(self.compared.iter().flatten())
    }
}

enum Piece {
    Keys(Arc<ContentFile>),
    Streamed(Side, Part),
    Compared(Vec<FileChange>),
}

pub(super) fn cost<'a>(changes: impl IntoIterator<Item = &'a FileChange>) -> u64 {
    changes
        .into_iter()
        .fold(0, |sum, change| sum.saturating_add(change.file.size).saturating_add(OPENING_BYTES))
}

/// Gives each piece of each step, largest first, to the least loaded of up to `count` partitions.
pub(super) fn schedule(plan: &DeltaPlan, commits: &[Commit], count: usize) -> Vec<Vec<Arc<Work>>> {
    let total = cost(plan.steps.iter().flat_map(|step| step.changes()));
    let part_bytes = (total / count as u64).max(MIN_PART_BYTES);
    let mut partitions: Vec<Vec<Work>> = std::iter::repeat_with(Vec::new).take(count).collect();
    let mut loads = vec![0u64; count];
    let mut homes = BTreeMap::new();
    for (step, commit) in plan.steps.iter().zip(commits) {
        let run = plan.run_of(step.ordinal as usize);
        let mut pieces = step
            .key_deletes
            .iter()
            .map(|file| (file.size.saturating_add(OPENING_BYTES), Piece::Keys(file.clone())))
            .collect_vec();
        for (side, changes) in Side::BOTH.into_iter().zip([&step.delete_only, &step.insert_only]) {
            let parts = changes.iter().flat_map(|change| parts(change, part_bytes));
            pieces.extend(parts.map(|(bytes, part)| (bytes, Piece::Streamed(side, part))));
        }
        pieces.extend(
            step.compared.iter().map(|group| (cost(group), Piece::Compared(group.clone()))),
        );
        pieces.sort_by_key(|(bytes, _)| Reverse(*bytes));

        let least_loaded = |loads: &[u64]| loads.iter().position_min().unwrap_or(0);
        let no_work = || Work {
            commit: *commit,
            run: run.map(|(at, _)| at),
            key_deletes: vec![],
            has_key_deletes: step.strategy == Strategy::Keys,
            deletes_carried_rows: false,
            streamed: Default::default(),
            compared: vec![],
            bytes: 0,
        };
        let mut shares = BTreeMap::new();
        // A run's carried files are read once, so one partition takes all of its steps.
        let mut pinned = None;
        if let Some((at, run)) = run.filter(|_| step.deletes_carried_rows) {
            let partition = *homes.entry(at).or_insert_with(|| {
                let partition = least_loaded(&loads);
                loads[partition] = run
                    .carried
                    .iter()
                    .fold(loads[partition], |sum, c| sum.saturating_add(c.file.size));
                partition
            });
            pinned = Some(partition);
            shares.insert(partition, Work { deletes_carried_rows: true, ..no_work() });
        }
        for (bytes, piece) in pieces {
            let partition = pinned.unwrap_or_else(|| least_loaded(&loads));
            loads[partition] = loads[partition].saturating_add(bytes);
            let work = shares.entry(partition).or_insert_with(no_work);
            work.bytes = work.bytes.saturating_add(bytes);
            match piece {
                Piece::Keys(file) => work.key_deletes.push(file),
                Piece::Streamed(side, part) => work.streamed[side as usize].push(part),
                Piece::Compared(group) => work.compared.push(group),
            }
        }
        shares.into_iter().for_each(|(partition, work)| partitions[partition].push(work));
    }
    let busy = partitions.into_iter().filter(|works| !works.is_empty());
    busy.map(|works| works.into_iter().map(Arc::new).collect()).pad_using(1, |_| vec![]).collect()
}

/// Cuts a file into ranges of rows of about `part_bytes` each.
fn parts(change: &FileChange, part_bytes: u64) -> impl Iterator<Item = (u64, Part)> {
    let count = if change.has_equality_deletes {
        1
    } else {
        change.file.size.div_ceil(part_bytes).clamp(1, 1024)
    };
    let row =
        move |part: u64| (change.file.record_count.min(u32::MAX.into()) * part / count) as u32;
    (0..count).map(move |part| {
        let rows = (count > 1).then(|| row(part)..row(part + 1));
        (cost([change]) / count, Part { change: change.clone(), rows })
    })
}
