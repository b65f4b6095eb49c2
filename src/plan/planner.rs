//! Walks a window's steps, and finds for each the data files whose live rows may differ.
//!
//! | Data file | Rows |
//! |---|---|
//! | only in the head | those live there are new |
//! | only in the base | those live there are lost |
//! | in both, with other deletes | those live in just one are new or lost |

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::TryStreamExt;
use itertools::Itertools;

use super::context::Context;
use super::delta_plan::{DeltaPlan, Fallback, FileChange, Lifetime, Step, Strategy};
use super::equality::OpenRun;
use super::evidence::{ManifestEvidence, Trust};
use super::live::{Difference, File, ListChange, Live};
use super::position_deletes::affected_files;
use super::transition::{Transition, transitions};
use super::{compaction, expired_base, key_only};
use crate::format::FileReader;
use crate::model::{Deletes, Output, Result};
use crate::request::{Pushdown, Window};
use crate::table::{ContentFile, ManifestFile};

#[tracing::instrument(level = "debug", name = "plan_changes", skip_all, fields(table = window.table.name(), steps = window.heads.len()))]
pub(crate) async fn plan(
    window: &Window<'_>,
    output: &Output,
    pushdown: &Pushdown,
    reader: &FileReader,
) -> Result<DeltaPlan> {
    window.after_expired_from.map_or(Ok(()), expired_base::check_summary)?;
    let evidence = ManifestEvidence::new(window.table, &reader.layouts, &pushdown.columns);
    let doubts_labels = AtomicBool::new(false);
    let mut context =
        Context { window, output, pushdown, reader, evidence, checks_labels: false, doubts_labels };
    let plan = loop {
        match plan_steps(&context).await? {
            Some(plan) => break plan,
            None => context.checks_labels = true,
        }
    };
    for fallback in plan.fallbacks().unique_by(ToString::to_string) {
        tracing::warn!(table = window.table.name(), "fell back: {fallback}");
    }
    Ok(plan)
}

/// `None` if it relied on the labels of manifests, and has reason to doubt them.
async fn plan_steps(context: &Context<'_>) -> Result<Option<DeltaPlan>> {
    let plan = without_files(context.window);
    let mut planner = Planner { context, plan, live: Live::default(), run: OpenRun::default() };
    let mut transitions = transitions(context);
    while let Some(transition) = transitions.try_next().await? {
        planner.step(transition).await?;
    }
    planner.close_run().await?;
    let has_doubts = planner.live.met_wrong_label || context.doubts_labels.load(Ordering::Relaxed);
    Ok((context.checks_labels || !has_doubts).then_some(planner.plan))
}

fn without_files(window: &Window) -> DeltaPlan {
    let steps = window.heads.iter().enumerate().map(|(ordinal, head)| {
        let base = window.base(ordinal);
        let bridge = base.filter(|_| window.is_bridge(ordinal));
        let bridge = bridge.map(|from| Fallback::Bridge { from, to: head.snapshot_id });
        let inside = base.filter(|_| ordinal == 0 && window.starts_inside_transaction);
        Step {
            ordinal: ordinal as i32,
            base,
            head: head.snapshot_id,
            sequence_number: head.sequence_number,
            timestamp_ms: head.timestamp_ms,
            operation: head.operation().map(str::to_owned),
            fell_back: Vec::from_iter(
                bridge.or(inside.map(|from| Fallback::InsideTransaction { from })),
            ),
            ..Default::default()
        }
    });
    let guessed = window.table.guessed_file.clone();
    DeltaPlan {
        table: window.table.name().to_owned(),
        from: window.from,
        to: window.to,
        steps: steps.collect(),
        equality_runs: vec![],
        fell_back: Vec::from_iter(guessed.map(|file| Fallback::NoVersionHint { file })),
    }
}

struct Planner<'a> {
    context: &'a Context<'a>,
    plan: DeltaPlan,
    live: Live,
    run: OpenRun,
}

impl Planner<'_> {
    async fn step(&mut self, transition: Transition) -> Result<()> {
        let Transition { ordinal, base, head, change, new, of_base } = transition;
        let (context, window) = (self.context, self.context.window);
        let follows_initial_load = ordinal == 1 && window.from.is_none();
        if self.run.steps().end != ordinal || self.run.is_full() || follows_initial_load {
            self.close_run().await?;
            self.run.first_step = ordinal;
        }
        if !Arc::ptr_eq(&self.live.list, &base) {
            self.live.advance(base.clone(), &ListChange::between(&self.live.list, &base));
        }
        self.live.insert(of_base);
        self.live.read_places(window.table, change.gone.clone()).await?;
        let difference = self.live.difference(&change.gone, &new);

        if self.can_skip_compaction(ordinal, &difference).await? {
            self.plan.steps[ordinal].strategy = Strategy::Compaction;
            self.close_run().await?;
            self.live.advance(head, &change);
            self.live.insert(new);
            return Ok(());
        }
        let adds_keys = difference.added_equality().next().is_some();
        let keys_only = adds_keys && self.choose_keys_only(ordinal, &difference).await?;
        let changes_mode = adds_keys && self.run.has_deletes() && self.run.keys_only != keys_only;
        if changes_mode || difference.removed_equality().next().is_some() {
            self.close_run().await?;
        }

        let may_lose_rows = !base.is_empty() && difference.may_remove_rows();
        let doubts_bounds = may_lose_rows || context.pushdown.doubts_bounds;
        let trust = if doubts_bounds { Trust::Partition } else { Trust::PartitionAndBounds };
        let watched = |files: Vec<File>| {
            let passes = |file: &File| context.passes(file, &context.pushdown.both_sides, trust);
            files.into_iter().filter(passes).collect_vec()
        };
        let staying = watched(affected_files(context, &mut self.live, &difference).await?);
        let removed = watched(difference.removed_data().cloned().collect());
        let added = watched(difference.added_data().cloned().collect());
        let all = staying.iter().chain(&removed).chain(&added);
        let oldest = all.map(|file| file.sequence_number).min();
        self.live.read_deletes_for(window.table, oldest).await?;

        let at_base = |file: File| (Some(self.live.position_deletes(&file)), file);
        let removed = removed.into_iter().map(at_base);
        let mut changes =
            removed.map(|(base, file)| FileChange::new(file, base, None)).collect_vec();
        let staying = staying.into_iter().map(at_base).collect_vec();
        self.live.advance(head, &change);
        self.live.insert(new);
        for (base, file) in staying.into_iter().chain(added.into_iter().map(|file| (None, file))) {
            let head = Some(self.live.position_deletes(&file));
            changes.push(FileChange::new(file, base, head));
        }
        changes.retain(|change| change.may_have.any());

        for file in difference.removed_equality() {
            self.run.add_delete(file, Lifetime::Removed);
        }
        for file in difference.added_equality() {
            self.run.add_delete(file, Lifetime::AddedIn(ordinal));
        }
        self.run.keys_only |= keys_only;
        self.run.changes.push((changes, trust));
        Ok(())
    }

    async fn can_skip_compaction(&mut self, ordinal: usize, files: &Difference) -> Result<bool> {
        let Context { window, reader, .. } = self.context;
        if !compaction::is_trusted(window, ordinal) {
            return Ok(false);
        }
        let data = files.removed_data().chain(files.added_data());
        let oldest = data.map(|file| file.sequence_number).min();
        self.live.read_deletes_for(window.table, oldest).await?;
        Ok(compaction::seems_faithful(&self.live, files, &reader.layouts))
    }

    /// Plans the step's new equality deletes as key-only rows, if they are asked for and right.
    async fn choose_keys_only(&mut self, ordinal: usize, files: &Difference) -> Result<bool> {
        let Context { window, output, pushdown, .. } = self.context;
        if output.deletes != Deletes::Keys || window.base(ordinal).is_none() {
            return Ok(false);
        }
        let obstacle = key_only::obstacle(self.context, ordinal, &mut self.live, files).await?;
        let step = &mut self.plan.steps[ordinal];
        if let Some(reason) = obstacle {
            step.fell_back.push(Fallback::WholeRows { reason: reason.to_owned() });
            return Ok(false);
        }
        step.strategy = Strategy::Keys;
        if pushdown.wanted[ordinal].deletes {
            step.key_deletes.extend(files.added_equality().cloned());
        } else {
            files.added_equality().for_each(|file| self.context.skip(file));
        }
        Ok(true)
    }

    /// Ends the open run at the current snapshot, and completes its steps.
    async fn close_run(&mut self) -> Result<()> {
        let (context, table) = (self.context, self.context.window.table);
        let next = OpenRun::starting_at(self.run.steps().end);
        let mut run = std::mem::replace(&mut self.run, next);
        if run.changes.is_empty() {
            return Ok(());
        }
        let layouts = &context.reader.layouts;
        let specs: HashSet<_> = run.searched().map(|file| file.partition.spec_id).collect();
        if !specs.is_empty() {
            let is_global = run.searched().any(|deletes| layouts.is_global(deletes));
            let is_reached = |manifest: &ManifestFile| {
                is_global || manifest.spec_id.is_none_or(|id| specs.contains(&id))
            };
            self.live
                .read(table, |manifest| manifest.holds_deletes || is_reached(manifest))
                .await?;
        }
        let is_watched = |file: &ContentFile| {
            context.pushdown.both_sides.may_hold(&context.evidence.of_file(file, Trust::Partition))
        };
        if let Some(closed) = run.close(table, layouts, &self.live, is_watched)? {
            for delete in closed.deletes.iter().filter(|_| !closed.carried.is_empty()) {
                if let Lifetime::AddedIn(step) = delete.lifetime {
                    self.plan.steps[step].deletes_carried_rows = true;
                }
            }
            self.plan.equality_runs.push(Arc::new(closed));
        }
        for (ordinal, (changes, trust)) in run.steps().zip(run.changes) {
            context.arrange(&mut self.plan.steps[ordinal], changes, trust);
        }
        Ok(())
    }
}
