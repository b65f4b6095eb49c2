//! Finds which rows of its files one step changed: those that are live in just one of its states.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::equality::Lookup;
use super::row_source::{BoundedRows, FileRows, RowSource};
use super::side_by_side::read_side_by_side;
use super::unmatched_rows::Candidates;
use crate::exec::runtime::SpillBuffer;
use crate::exec::schedule::{FileGroup, FilePart, StepWork};
use crate::format::{Batches, RowSet};
use crate::model::{Error, Result, Side, Sides};
use crate::plan::{EqualityRun, FileChange, common_prefix};

/// How many files of a group have their deletes resolved at once.
const FILES_AT_ONCE: usize = 64;
/// A file that packs its rows more tightly weighs by its rows, since it is read ahead unpacked.
const LEAST_ROW_BYTES: u64 = 24;

/// The rows of a partition's share of one step.
#[derive(Clone)]
pub(crate) struct StepSource {
    pub rows: Arc<RowSource>,
    pub work: Arc<StepWork>,
    lookup: Option<Arc<Lookup>>,
}

impl StepSource {
    /// One for each of `works`. Those of one equality run share its lookup, which goes with the last.
    pub fn all(
        rows: &Arc<RowSource>,
        works: &[Arc<StepWork>],
        runs: &[Arc<EqualityRun>],
    ) -> Vec<Self> {
        let sources = works.chunk_by(|a, b| a.run == b.run).flat_map(|works| {
            let run = works[0].run.and_then(|at| runs.get(at));
            let lookup = run.map(|run| Arc::new(Lookup::new(run.clone(), works.to_vec())));
            works.iter().map(move |work| Self {
                rows: rows.clone(),
                work: work.clone(),
                lookup: lookup.clone(),
            })
        });
        sources.collect()
    }

    /// The rows of `side` in the files that the plan says need no comparing.
    pub fn streamed(&self, side: Side) -> Batches {
        let step = self.clone();
        let read = move |at: usize| {
            let file = &step.work.streamed[side][at].change.file;
            let size = file.size.max(file.record_count.saturating_mul(LEAST_ROW_BYTES));
            let step = step.clone();
            let batches = async move {
                let FilePart { change, rows: range } = &step.work.streamed[side][at];
                let mut rows = step.changed(change).await?.take(side);
                if let Some(range) = range {
                    rows = rows.within(range.clone());
                }
                Ok::<_, Error>(step.rows.read(rows, &step.rows.streamed[side]))
            };
            (size, stream::once(batches).try_flatten().boxed())
        };
        self.rows.resources.chain((0..self.work.streamed[side].len()).map(read))
    }

    /// The rows that equality deletes take from files which the step leaves as they are.
    pub async fn carried(&self) -> Result<Option<SpillBuffer>> {
        if !self.work.deletes_carried_rows {
            return Ok(None);
        }
        let rows = self.lookup()?.resolve(&self.rows).await?.carried(self.ordinal());
        Ok(Some(rows).filter(|rows| rows.rows() > 0))
    }

    /// The changed rows of `group`, which it compares with the `carried` ones too. Where one side
    /// turns out to have none, as deletes often leave it, the other's are changes as they stand.
    pub async fn read_group(
        &self,
        group: &FileGroup,
        carried: &mut Option<SpillBuffer>,
    ) -> Result<Candidates> {
        let files = self.changed_in(group).await?;
        if files.inserts.is_empty() || (files.deletes.is_empty() && carried.is_none()) {
            let certain = files.map(|files| files.into_iter().map(|file| file.rows).collect());
            return Ok(Candidates { buckets: vec![], certain });
        }
        read_side_by_side(&self.rows, &self.work, group.guide, files, carried.take()).await
    }

    /// Drops what a follower keeps of the files that the step removed.
    pub fn finish(&self) {
        if let Some(cache) = &self.rows.follower_cache {
            let removed = self.work.changes().filter(|change| change.head.is_none());
            removed.for_each(|change| cache.forget(&change.file));
        }
    }

    async fn changed_in(&self, group: &FileGroup) -> Result<Sides<Vec<BoundedRows>>> {
        let resolving = group.changes().map(|change| self.changed(change)).collect_vec();
        let resolved: Vec<_> =
            stream::iter(resolving).buffered(FILES_AT_ONCE).boxed().try_collect().await?;
        let mut files: Sides<Vec<BoundedRows>> = Sides::default();
        for (sides, (_, bounds)) in resolved.into_iter().zip(&group.files) {
            for (side, rows) in sides.into_iter().filter(|(_, rows)| !rows.rows.is_none()) {
                files[side].push(BoundedRows { rows, bounds: bounds.clone() });
            }
        }
        Ok(files)
    }

    async fn changed(&self, change: &FileChange) -> Result<Sides<FileRows>> {
        let file = &change.file;
        file.check_readable()?;
        let (mut at_base, mut at_head) = self.live_by_position(change).await?;
        let mut left_to_keys = RowSet::none();
        if change.has_equality_deletes {
            let dead = self.lookup()?.resolve(&self.rows).await?.dead(file, self.ordinal())?;
            at_base = &at_base - &RowSet::Only(dead.at_base);
            let dead_at_head = RowSet::Only(dead.at_head);
            let still_live = &at_head - &dead_at_head;
            if self.work.has_key_deletes {
                left_to_keys = &at_head - &still_live;
            }
            at_head = still_live;
        }
        let sides =
            Sides { deletes: &(&at_base - &at_head) - &left_to_keys, inserts: &at_head - &at_base };
        Ok(sides.map(|rows| FileRows { file: file.clone(), rows }))
    }

    /// The rows that no position delete names at the base, and at the head.
    async fn live_by_position(&self, change: &FileChange) -> Result<(RowSet, RowSet)> {
        let named = |deletes| self.rows.position_deletes.named(&change.file, deletes);
        Ok(match (&change.base, &change.head) {
            (Some(base), Some(head)) => {
                let common = common_prefix(base, head);
                let (both, base, head) = futures::try_join!(
                    named(&base[..common]),
                    named(&base[common..]),
                    named(&head[common..])
                )?;
                (RowSet::AllBut(base | &both), RowSet::AllBut(head | both))
            }
            (Some(base), None) => (RowSet::AllBut(named(base).await?), RowSet::none()),
            (None, Some(head)) => (RowSet::none(), RowSet::AllBut(named(head).await?)),
            (None, None) => return Err(Error::bug("a changed file is in neither state")),
        })
    }

    fn lookup(&self) -> Result<&Lookup> {
        self.lookup.as_deref().ok_or_else(|| Error::bug("a step has lost its equality deletes"))
    }

    fn ordinal(&self) -> usize {
        self.work.commit.ordinal as usize
    }
}
