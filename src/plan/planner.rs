//! Walks a window's steps, and finds for each the data files whose live rows may differ.
//!
//! | Data file | Rows |
//! |---|---|
//! | only in the head | those live there are new |
//! | only in the base | those live there are lost |
//! | in both, with other deletes | those live in just one are new or lost |

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::context::{Context, Transition};
use super::equality::OpenRun;
use super::evidence::ManifestEvidence;
use super::live::{Difference, FETCHES_AT_ONCE, Live, load, only_in, surplus};
use super::{DeltaPlan, EqualityDelete, Fallback, FileChange, Lifetime, Step, Strategy, key_only};
use crate::format::FileReader;
use crate::model::{ColumnBounds, Deletes, Output, Result, Side};
use crate::request::Pushdown;
use crate::request::Window;
use crate::table::{ContentFile, ManifestFile, Partition};

#[tracing::instrument(level = "debug", name = "plan_changes", skip_all, fields(table = window.table.name(), steps = window.heads.len()))]
pub(crate) async fn plan(
    window: &Window<'_>,
    output: &Output,
    pushdown: &Pushdown,
    reader: &FileReader,
) -> Result<DeltaPlan> {
    let table = window.table;
    let steps = window.heads.iter().enumerate().map(|(ordinal, head)| {
        let base = window.base(ordinal);
        let bridge = base.filter(|_| window.is_bridge(ordinal));
        Step {
            ordinal: ordinal as i32,
            base,
            head: head.snapshot_id,
            sequence_number: head.sequence_number,
            timestamp_ms: head.timestamp_ms,
            operation: head.operation().map(str::to_owned),
            fell_back: bridge
                .map(|from| Fallback::Bridge { from, to: head.snapshot_id })
                .into_iter()
                .collect(),
            ..Default::default()
        }
    });
    let plan = DeltaPlan {
        table: table.name().to_owned(),
        from: window.from,
        to: window.to,
        steps: steps.collect(),
        equality_runs: vec![],
        fell_back: table
            .guessed_file
            .iter()
            .map(|file| Fallback::NoVersionHint { file: file.clone() })
            .collect(),
    };
    let evidence = ManifestEvidence::new(&reader.layouts, &pushdown.columns);
    let context = Context { window, output, pushdown, reader, evidence };
    let mut planner =
        Planner { context: &context, plan, live: Live::default(), run: OpenRun::default() };
    let mut transitions = context.transitions();
    while let Some(transition) = transitions.try_next().await? {
        planner.step(transition).await?;
    }
    planner.close_run().await?;
    for fallback in planner.plan.fallbacks().unique_by(ToString::to_string) {
        tracing::warn!(table = table.name(), "fell back: {fallback}");
    }
    Ok(planner.plan)
}

struct Planner<'a> {
    context: &'a Context<'a>,
    plan: DeltaPlan,
    live: Live,
    run: OpenRun,
}

impl Planner<'_> {
    async fn step(&mut self, Transition { ordinal, base, head, new }: Transition) -> Result<()> {
        let context = self.context;
        let follows_initial_load = ordinal == 1 && context.window.from.is_none();
        if self.run.steps().end != ordinal || self.run.is_full() || follows_initial_load {
            self.close_run().await?;
            self.run.first_step = ordinal;
        }
        if !Arc::ptr_eq(&self.live.list, &base) {
            self.live.advance(base.clone(), &only_in(&self.live.list, &base));
        }
        let gone = only_in(&base, &head);
        let mut difference = Difference::default();
        if let Some(new) = &new {
            let paths: HashSet<&str> = gone.iter().map(|manifest| manifest.path.as_str()).collect();
            self.read(|manifest| paths.contains(manifest.path.as_str())).await?;
            difference = self.live.difference(&gone, new);
        }
        if context.is_compaction(ordinal) && !self.may_revive_rows(&difference).await? {
            self.plan.steps[ordinal].strategy = Strategy::Compaction;
            // The next step starts a run, and takes `live` from here to its base.
            return self.close_run().await;
        }

        let adds_keys = difference.added_equality().next().is_some();
        let keys_only = adds_keys && self.choose_keys_only(ordinal, &difference);
        let changes_mode =
            adds_keys && !self.run.deletes.is_empty() && self.run.keys_only != keys_only;
        if changes_mode || difference.removed_equality().next().is_some() {
            self.close_run().await?;
        }
        let is_watched =
            |file: &Arc<ContentFile>| context.passes(file, &context.pushdown.both_sides);
        let mut staying = self.with_changed_positions(&difference).await?;
        let mut removed = difference.removed_data().cloned().collect_vec();
        let mut added = difference.added_data().cloned().collect_vec();
        [&mut staying, &mut removed, &mut added]
            .into_iter()
            .for_each(|files| files.retain(is_watched));
        self.read_deletes_for(
            [&staying, &removed, &added]
                .into_iter()
                .flatten()
                .map(|file| file.sequence_number)
                .min(),
        )
        .await?;

        let at_base = |file: Arc<ContentFile>| (Some(self.live.position_deletes(&file)), file);
        let staying = staying.into_iter().map(at_base).collect_vec();
        let mut changes = removed
            .into_iter()
            .map(at_base)
            .map(|(base, file)| FileChange::new(file, base, None))
            .collect_vec();
        self.live.advance(head, &gone);
        self.live.insert(new.unwrap_or_default());
        for (base, file) in staying.into_iter().chain(added.into_iter().map(|file| (None, file))) {
            let head = Some(self.live.position_deletes(&file));
            changes.extend(
                Some(FileChange::new(file, base, head))
                    .filter(|change| change.sides.contains(&true)),
            );
        }

        let lifetimes = difference.removed_equality().map(|file| (file, Lifetime::Removed));
        let lifetimes = lifetimes
            .chain(difference.added_equality().map(|file| (file, Lifetime::AddedIn(ordinal))));
        self.run.deletes.extend(
            lifetimes.map(|(file, lifetime)| EqualityDelete { file: file.clone(), lifetime }),
        );
        self.run.keys_only |= keys_only;
        self.run.changes.push(changes);
        Ok(())
    }

    /// Reads the watched manifests of the current snapshot that `wanted` picks.
    async fn read(&mut self, wanted: impl Fn(&ManifestFile) -> bool) -> Result<()> {
        let unread = self
            .live
            .unread(|manifest| wanted(manifest) && self.context.is_watched_manifest(manifest));
        self.live.insert(load(self.context.window.table, unread).await?);
        Ok(())
    }

    /// Reads the delete manifests that may apply to data files from `oldest` on.
    async fn read_deletes_for(&mut self, oldest: Option<i64>) -> Result<()> {
        let Some(oldest) = oldest else { return Ok(()) };
        self.read(|manifest| manifest.holds_deletes && manifest.sequence_number >= oldest).await
    }

    /// Whether a compaction may have freed rows from an equality delete that raced it: the
    /// delete is newer than a file it wrote, and is dropped or does not reach that file's spec.
    async fn may_revive_rows(&mut self, difference: &Difference) -> Result<bool> {
        let oldest_by_spec =
            difference.added_data().map(|file| (file.partition.spec_id, file.sequence_number));
        let oldest_by_spec = oldest_by_spec.into_grouping_map().min();
        self.read_deletes_for(oldest_by_spec.values().min().copied()).await?;
        let removed: HashSet<_> =
            difference.removed_equality().map(|file| file.identity()).collect();
        Ok(self.live.equality_deletes().iter().any(|delete| {
            let is_scoped = !self.context.reader.layouts.is_global(delete);
            oldest_by_spec.iter().any(|(spec_id, oldest)| {
                delete.sequence_number > *oldest
                    && (removed.contains(&delete.identity())
                        || (is_scoped && delete.partition.spec_id != *spec_id))
            })
        }))
    }

    /// Plans the step's new equality deletes as key-only rows, if they are asked for and right.
    fn choose_keys_only(&mut self, ordinal: usize, difference: &Difference) -> bool {
        let Context { window, output, pushdown, reader, .. } = self.context;
        let step = &mut self.plan.steps[ordinal];
        if output.deletes != Deletes::Keys || step.base.is_none() {
            return false;
        }
        if let Some(reason) = key_only::obstacle(
            window,
            ordinal,
            &self.live.list,
            difference,
            &output.columns,
            &reader.layouts,
        ) {
            step.fell_back.push(Fallback::WholeRows { reason: reason.to_owned() });
            return false;
        }
        step.strategy = Strategy::Keys;
        for file in difference.added_equality() {
            let key = file.equality_ids().unwrap_or_default();
            let bounds = |id: i32| {
                let column =
                    output.columns.iter().find(|column| column.id == id && key.contains(&id));
                column
                    .and_then(|c| c.field_type.as_primitive_type())
                    .map_or(ColumnBounds::UNKNOWN, |kind| file.summary(id, kind))
            };
            // A conjunct that reads a blank column keeps the row whatever its other columns say.
            let mut judging = pushdown
                .key_only
                .iter()
                .filter(|(reads, _)| reads.iter().all(|id| key.contains(id)));
            let is_ruled_out = judging.any(|(_, test)| !test.may_hold(&bounds));
            if pushdown.wanted[ordinal][Side::Delete] && !is_ruled_out {
                step.key_deletes.push(file.clone());
            } else {
                self.context.skip(file);
            }
        }
        true
    }

    /// The data files in both snapshots that a changed position delete file or vector may name.
    async fn with_changed_positions(
        &mut self,
        difference: &Difference,
    ) -> Result<Vec<Arc<ContentFile>>> {
        /// Past this many candidates, reading a delete file costs less than planning for them all.
        const MOST_CANDIDATES: usize = 64;
        let context = self.context;
        let moving: HashSet<&str> = difference
            .removed_data()
            .chain(difference.added_data())
            .map(|f| f.path.as_str())
            .collect();
        let (mut named, unnamed): (Vec<_>, Vec<_>) =
            difference.changed_positions().partition(|f| f.referenced_file.is_some());
        named.retain(|deletes| {
            deletes.referenced_file.as_deref().is_some_and(|path| !moving.contains(path))
        });
        let holds_data_for = |manifest: &ManifestFile, partitions: &HashSet<&Partition>| {
            !manifest.holds_deletes
                && partitions.iter().any(|partition| context.evidence.may_hold(manifest, partition))
        };

        let mut paths: BTreeSet<String> =
            named.iter().filter_map(|deletes| deletes.referenced_file.clone()).collect();
        // The delete's partition says where to look first. Iceberg Java matches on the path alone.
        let partitions = named.iter().map(|deletes| &deletes.partition).collect();
        let mut unread = self
            .live
            .unread(|m| !paths.is_empty() && !m.holds_deletes && context.is_watched_manifest(m));
        unread.sort_by_cached_key(|manifest| !holds_data_for(manifest, &partitions));
        let mut wave = 2;
        while !unread.is_empty() && paths.iter().any(|path| self.live.data_at(path).is_empty()) {
            let next = unread.drain(..wave.min(unread.len())).collect();
            self.live.insert(load(context.window.table, next).await?);
            wave *= 2;
        }

        let by_partition = unnamed.iter().into_group_map_by(|deletes| &deletes.partition);
        let partitions = by_partition.keys().copied().collect();
        self.read(|manifest| holds_data_for(manifest, &partitions)).await?;
        let data = self.live.data().take(if unnamed.is_empty() { 0 } else { usize::MAX });
        let candidates = data.filter(|data| {
            by_partition
                .get(&data.partition)
                .is_some_and(|deletes| deletes.iter().any(|deletes| deletes.may_name(data)))
        });
        let candidates = candidates.map(|data| data.path.clone()).collect_vec();
        if candidates.len() <= MOST_CANDIDATES.max(unnamed.len()) {
            paths.extend(candidates);
        } else {
            let reads = unnamed
                .into_iter()
                .map(|deletes| context.reader.deleted_positions(deletes))
                .collect_vec();
            let mut reads = stream::iter(reads).buffered(FETCHES_AT_ONCE).boxed();
            while let Some(positions) = reads.try_next().await? {
                paths.extend(positions.into_keys());
            }
        }
        Ok(surplus(
            paths.iter().flat_map(|path| self.live.data_at(path)),
            difference.removed_data(),
        ))
    }

    /// Ends the open run at the current snapshot, and completes its steps.
    async fn close_run(&mut self) -> Result<()> {
        let context = self.context;
        let next = OpenRun { first_step: self.run.steps().end, ..Default::default() };
        let mut run = std::mem::replace(&mut self.run, next);
        if run.changes.is_empty() {
            return Ok(());
        }
        let layouts = &context.reader.layouts;
        if let Some(newest) = run.searched().map(|deletes| deletes.sequence_number).max() {
            let is_global = run.searched().any(|deletes| layouts.is_global(deletes));
            let partitions: HashSet<_> = run.searched().map(|deletes| &deletes.partition).collect();
            self.read(|manifest| {
                manifest.holds_deletes
                    || (manifest.min_sequence_number < newest
                        && (is_global
                            || partitions
                                .iter()
                                .any(|partition| context.evidence.may_hold(manifest, partition))))
            })
            .await?;
        }
        let is_watched = |file: &ContentFile| {
            context.pushdown.both_sides.may_hold(&context.evidence.of_file(file))
        };
        if let Some(closed) = run.close(context.window.table, layouts, &self.live, is_watched)? {
            for delete in closed.deletes.iter().filter(|_| !closed.carried.is_empty()) {
                if let Lifetime::AddedIn(step) = delete.lifetime {
                    self.plan.steps[step].deletes_carried_rows = true;
                }
            }
            self.plan.equality_runs.push(closed);
        }
        for (ordinal, changes) in run.steps().zip(run.changes) {
            context.arrange(&mut self.plan.steps[ordinal], changes);
        }
        Ok(())
    }
}
