//! The planner's judgements that need no live files: what to fetch, skip and compare.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;

use super::evidence::ManifestEvidence;
use super::groups::{has_both_sides, independent};
use super::live::{FETCHES_AT_ONCE, Loaded, load, only_in, spawned};
use super::{FileChange, Step, Strategy};
use crate::format::FileReader;
use crate::model::{Deletes, Output, Pairing, PruningPredicate, Result, Side};
use crate::request::{Pushdown, Window};
use crate::table::{ContentFile, ManifestFile, ManifestList, read_manifest_list};

/// What stays the same from step to step.
pub(super) struct Context<'a> {
    pub window: &'a Window<'a>,
    pub output: &'a Output,
    pub pushdown: &'a Pushdown,
    pub reader: &'a FileReader,
    pub evidence: ManifestEvidence<'a>,
}

/// A step's two manifest lists, and those of the head's own manifests that are worth reading.
pub(super) struct Transition {
    pub ordinal: usize,
    pub base: ManifestList,
    pub head: ManifestList,
    /// `None` for a compaction that cannot have brought a row back.
    pub new: Option<Loaded>,
}

impl Context<'_> {
    /// The wanted steps in order, fetched well ahead of their use.
    pub fn transitions(&self) -> BoxStream<'_, Result<Transition>> {
        let is_wanted = |ordinal: &usize| self.pushdown.wanted[*ordinal].any();
        let ordinals = (0..self.window.heads.len()).filter(is_wanted).collect_vec();
        // State `n` is the base of step `n`, and the head of the step before.
        let states =
            ordinals.iter().flat_map(|ordinal| [*ordinal, ordinal + 1]).dedup().collect_vec();
        let lists = stream::iter(states)
            .map(|state| self.manifest_list(state))
            .buffered(FETCHES_AT_ONCE)
            .boxed();
        let mut previous = ManifestList::default();
        let pairs = lists.try_filter_map(move |(state, list)| {
            let base = std::mem::replace(&mut previous, list.clone());
            let pair = state.checked_sub(1).filter(is_wanted).map(|ordinal| (ordinal, base, list));
            std::future::ready(Ok(pair))
        });
        pairs
            .map_ok(|(ordinal, base, head)| self.transition(ordinal, base, head))
            .try_buffered(FETCHES_AT_ONCE)
            .boxed()
    }

    async fn manifest_list(&self, state: usize) -> Result<(usize, ManifestList)> {
        let table = self.window.table;
        let undone = self.window.after_expired_from.filter(|_| state == 0);
        let snapshot =
            undone.or(self.window.base(state).and_then(|id| table.snapshot(id))).cloned();
        let Some(snapshot) = snapshot else { return Ok((state, ManifestList::default())) };
        let files = table.files.clone();
        let list = spawned(async move { read_manifest_list(&files, &snapshot).await }).await?;
        let Some(append) = undone.map(|append| append.snapshot_id) else {
            return Ok((state, list));
        };
        let undo = |manifest: &Arc<ManifestFile>| match manifest.added_by {
            Some(other) if other != append => manifest.clone(),
            _ => Arc::new(ManifestFile { undoing: Some(append), ..ManifestFile::clone(manifest) }),
        };
        Ok((state, Arc::new(list.iter().map(undo).collect())))
    }

    async fn transition(
        &self,
        ordinal: usize,
        base: ManifestList,
        head: ManifestList,
    ) -> Result<Transition> {
        let mut new = only_in(&head, &base);
        let newest_delete =
            base.iter().filter(|m| m.holds_deletes).map(|m| m.sequence_number).max();
        let older_than_a_delete =
            |m: &Arc<ManifestFile>| !m.holds_deletes && Some(m.min_sequence_number) < newest_delete;
        if self.is_compaction(ordinal) && !new.iter().any(older_than_a_delete) {
            return Ok(Transition { ordinal, base, head, new: None });
        }
        let all = new.len();
        new.retain(|manifest| self.is_watched_manifest(manifest));
        self.reader.files.metrics.manifests_skipped.add(all - new.len());
        Ok(Transition { ordinal, base, head, new: Some(load(self.window.table, new).await?) })
    }

    pub fn is_compaction(&self, ordinal: usize) -> bool {
        let (base, head) = (self.window.base(ordinal), self.window.heads[ordinal]);
        head.operation() == Some("replace") && base.is_some() && base == head.parent_snapshot_id
    }

    /// A file that moves out of an unwatched manifest seems new, but it is unwatched itself.
    /// Whether keys can stand for a step must not depend on a filter, so that needs every manifest.
    pub fn is_watched_manifest(&self, manifest: &ManifestFile) -> bool {
        self.output.deletes == Deletes::Keys
            || self.pushdown.both_sides.may_hold(&self.evidence.of_manifest(manifest))
    }

    /// Counts the file as skipped if it fails.
    pub fn passes(&self, file: &ContentFile, test: &PruningPredicate) -> bool {
        let passes = file.record_count > 0 && test.may_hold(&self.evidence.of_file(file));
        if !passes {
            self.skip(file);
        }
        passes
    }

    pub fn skip(&self, file: &ContentFile) {
        self.reader.files.metrics.files_skipped.add(1);
        self.reader.files.metrics.bytes_skipped.add(file.bytes() as usize);
    }

    /// Sorts a step's changed files by how they are read.
    pub fn arrange(&self, step: &mut Step, mut changes: Vec<FileChange>) {
        changes.sort_by(|a, b| {
            (a.file.sequence_number, &a.file.path).cmp(&(b.file.sequence_number, &b.file.path))
        });
        let wanted = self.pushdown.wanted[step.ordinal as usize];
        let has_inserts = changes.iter().any(|change| change.may_have(Side::Insert));
        let groups = if step.deletes_carried_rows && has_inserts {
            step.compared = vec![changes];
            vec![]
        } else if step.strategy == Strategy::Keys || !has_both_sides(&changes) {
            vec![changes]
        } else {
            let is_shared = |column: &&NestedFieldRef| match &self.output.pairing {
                Pairing::None => true,
                Pairing::Key(ids) => ids.contains(&column.id),
                Pairing::RowId => false,
            };
            let shared = self.output.columns.iter().filter(is_shared).cloned().collect_vec();
            let groups = independent(changes, &shared, &self.reader.layouts).into_iter();
            let (compared, one_sided) = groups.partition(|group| has_both_sides(group));
            step.compared = compared;
            one_sided
        };
        for change in groups.into_iter().flatten() {
            for (side, files) in
                [(Side::Delete, &mut step.delete_only), (Side::Insert, &mut step.insert_only)]
            {
                if change.may_have(side) && !wanted[side] {
                    self.skip(&change.file);
                } else if change.may_have(side)
                    && self.passes(&change.file, &self.pushdown.one_side[side])
                {
                    files.push(change.clone());
                }
            }
        }
        step.deletes_carried_rows &= has_inserts || wanted[Side::Delete];
        if step.strategy == Strategy::Empty && !step.compared.is_empty() {
            step.strategy = Strategy::Compare;
        } else if step.strategy == Strategy::Empty
            && (step.deletes_carried_rows || step.changes().next().is_some())
        {
            step.strategy = Strategy::Stream;
        }
    }
}
