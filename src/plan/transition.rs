//! Fetches each step's manifest lists and manifests well ahead of their use, many at once.

use std::sync::atomic::Ordering;

use foldhash::HashSet;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::context::Context;
use super::live::{FETCHES_AT_ONCE, ListChange, Loaded, load};
use super::{expired_base, labels};
use crate::model::{Result, spawn};
use crate::table::ManifestList;

/// A step with deletes needs some of its base's manifests. Up to this many are all fetched with
/// its own, which saves waiting to learn which.
const MOST_FETCHED_ON_SPEC: usize = 64;

/// The way from a step's base to its head.
pub(super) struct Transition {
    pub ordinal: usize,
    pub base: ManifestList,
    pub head: ManifestList,
    pub change: ListChange,
    /// The head's own manifests, but for those that a filter rules out.
    pub new: Loaded,
    /// Manifests of the base that the step is likely to need.
    pub of_base: Loaded,
}

/// The wanted steps in order.
pub(super) fn transitions<'a>(context: &'a Context<'a>) -> BoxStream<'a, Result<Transition>> {
    let is_wanted = |ordinal: &usize| context.pushdown.wanted[*ordinal].any();
    let ordinals = (0..context.window.heads.len()).filter(is_wanted);
    // State `n` is the base of step `n`, and the head of the step before.
    let states = ordinals.flat_map(|ordinal| [ordinal, ordinal + 1]).dedup().collect_vec();
    let lists = stream::iter(states)
        .map(async move |state| Ok((state, manifest_list(context, state).await?)))
        .buffered(FETCHES_AT_ONCE)
        .boxed();
    let mut previous = ManifestList::default();
    let pairs = lists.try_filter_map(move |(state, list)| {
        let base = std::mem::replace(&mut previous, list.clone());
        let pair = state.checked_sub(1).filter(is_wanted).map(|ordinal| (ordinal, base, list));
        std::future::ready(Ok(pair))
    });
    let mut requested = HashSet::default();
    pairs
        .map_ok(move |(ordinal, base, head)| fetch(context, ordinal, base, head, &mut requested))
        .try_buffered(FETCHES_AT_ONCE)
        .boxed()
}

async fn manifest_list(context: &Context<'_>, state: usize) -> Result<ManifestList> {
    let (window, table) = (context.window, context.window.table);
    let next = window.after_expired_from.filter(|_| state == 0);
    let snapshot = next.or(window.base(state).and_then(|id| table.snapshot(id)));
    let Some(snapshot) = snapshot else { return Ok(ManifestList::default()) };
    let (owned_table, owned_snapshot) = (table.clone(), snapshot.clone());
    let list = spawn(async move { owned_table.manifest_list(&owned_snapshot).await }).await?;
    if labels::disagrees_with_summary(&list, snapshot) {
        context.doubts_labels.store(true, Ordering::Relaxed);
    }
    let list = match next {
        Some(next) => expired_base::list_before(next, list)?,
        None => list,
    };
    if context.checks_labels { labels::relabelled(table, &list).await } else { Ok(list) }
}

/// `requested` holds the paths of the manifests that earlier steps have asked for.
fn fetch<'a>(
    context: &'a Context<'a>,
    ordinal: usize,
    base: ManifestList,
    head: ManifestList,
    requested: &mut HashSet<String>,
) -> impl Future<Output = Result<Transition>> + use<'a> {
    let change = ListChange::between(&base, &head);
    let mut new = change.new_places();
    let changes_deletes = new.iter().any(|at| head[*at].holds_deletes)
        || change.gone.iter().any(|at| base[*at].holds_deletes);

    // Like bounds, partition summaries are trusted only where no row can be lost.
    if base.is_empty() || (change.gone.is_empty() && !changes_deletes) {
        let (all, test) = (new.len(), &context.pushdown.both_sides);
        new.retain(|at| {
            head[*at].holds_deletes || test.may_hold(&context.evidence.of_manifest(&head[*at]))
        });
        context.reader.files.metrics.manifests_skipped.add(all - new.len());
    }
    requested.extend(new.iter().map(|at| head[*at].path.clone()));

    let mut of_base = match changes_deletes && base.len() <= MOST_FETCHED_ON_SPEC {
        true => (0..base.len()).collect(),
        false => change.gone.clone(),
    };
    of_base.retain(|at| !requested.contains(&base[*at].path));
    requested.extend(of_base.iter().map(|at| base[*at].path.clone()));

    async move {
        let table = context.window.table;
        let (new, of_base) =
            futures::try_join!(load(table, &head, new), load(table, &base, of_base))?;
        Ok(Transition { ordinal, base, head, change, new, of_base })
    }
}
