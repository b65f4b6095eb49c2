//! Resolves one bound to a snapshot id.

use std::collections::HashSet;

use arrow::compute::kernels::cast_utils::string_to_datetime;
use chrono::{DateTime, Utc};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::history::{
    nothing_expired_before, replaced_the_entry_before, stayed_current, was_empty_before_log,
};
use super::relative_time::relative_time;
use crate::model::{Bound, Error, Steps, one_of};
use crate::table::{LoadedTable, Snapshot, Versions};

/// Why a bound names no snapshot.
pub(super) enum Unresolved {
    /// It may have named one that has expired since.
    Expired(String),
    /// It is a mistake.
    Invalid(String),
    /// The table's history could not be read.
    Failed(Error),
}

impl From<Error> for Unresolved {
    fn from(error: Error) -> Self {
        Unresolved::Failed(error)
    }
}

/// A snapshot id, which may have expired, or `None` for the empty table.
type Resolved = Result<Option<i64>, Unresolved>;

/// `Bound::Open` resolves to the empty table here. `main~N` counts `steps`.
pub(super) async fn resolve(table: &LoadedTable, bound: &Bound, steps: Steps) -> Resolved {
    let (mut bound, mut parents) = (bound, 0);
    while let Bound::ParentOf(child) = bound {
        (bound, parents) = (child, parents + 1);
    }
    let mut id = match bound {
        Bound::Open | Bound::ParentOf(_) => None,
        Bound::Named(name) => named(table, name, steps).await?,
        Bound::Sequence(number) => by_sequence_number(table, *number).await?,
        Bound::Time(time) => as_of(table, *time, steps).await?,
        Bound::CommittedBy(time) => committed_by(table, *time).await?,
        Bound::Version(version) if (0..=table.last_sequence_number()).contains(version) => {
            by_sequence_number(table, *version).await?
        }
        Bound::Snapshot(id) | Bound::Version(id) => Some(*id),
    };
    for _ in 0..parents {
        let Some(child) = id else { break };
        id = predecessor(table, child).await?;
    }
    Ok(id)
}

/// Whether `bound` moves with a branch, so that a window to it has the current schema.
pub(super) fn is_moving(table: &LoadedTable, bound: &Bound) -> bool {
    match bound {
        Bound::Open => true,
        Bound::Named(name) => {
            table.metadata.refs.get(name).is_some_and(|reference| reference.is_branch())
        }
        _ => false,
    }
}

async fn named(table: &LoadedTable, name: &str, steps: Steps) -> Resolved {
    let reference = |name: &str| match table.metadata.refs.get(name) {
        Some(reference) => Some(Some(reference.snapshot_id)),
        None => (name == "main").then_some(None),
    };
    let text = name.trim();
    if let Some(id) = reference(name).or_else(|| reference(text)) {
        return Ok(id);
    }
    if let Some((one, other)) = text.split_once("...") {
        if other.contains("...") {
            return Err(Unresolved::Invalid("is not of the form 'main...audit'".to_owned()));
        }
        let side = |name: &str| Bound::from(if name.trim().is_empty() { "main" } else { name });
        let one = resolve_boxed(table, side(one), steps).await?;
        return common_ancestor(table, one, resolve_boxed(table, side(other), steps).await?).await;
    }
    if let Some(time) = relative_time(text, table.loaded_at) {
        return as_of(table, time, steps).await;
    }
    let (start, generations) = without_generations(text, |name| reference(name).is_some())?;
    if start != text {
        let start = resolve_boxed(table, start.into(), steps).await?;
        if let Some(id) = start.filter(|id| table.snapshot(*id).is_none()) {
            let problem =
                format!("counts back from snapshot {id}, which is unknown or has expired");
            return Err(Unresolved::Expired(problem));
        }
        return ancestor(table, start, generations, steps).await;
    }
    if let Some((prefix, number)) = text.split_once(':')
        && prefix.eq_ignore_ascii_case("seq")
    {
        let not_a_number = |_| Unresolved::Invalid("is not of the form 'seq:41'".to_owned());
        return by_sequence_number(table, number.trim().parse().map_err(not_a_number)?).await;
    }
    match string_to_datetime(&Utc, text) {
        Ok(time) => as_of(table, time, steps).await,
        Err(_) if text.is_empty() || text.starts_with(|c: char| c.is_ascii_digit()) => {
            Err(Unresolved::Invalid(
                "is neither a snapshot id, a branch or tag, nor a time like '2024-01-31 12:00:00' \
                 or '2 hours ago'"
                    .to_owned(),
            ))
        }
        Err(_) => {
            let valid = one_of(text, table.refs().map(|(name, _)| name));
            Err(Unresolved::Invalid(format!("is not a branch or tag of the table ({valid})")))
        }
    }
}

/// `text` without each `~N` at its end, and the sum of those. A ref's own name may hold a `~`.
fn without_generations(
    mut text: &str,
    is_ref: impl Fn(&str) -> bool,
) -> Result<(&str, u64), Unresolved> {
    let mut sum = 0_u64;
    while let Some((start, count)) = text.rsplit_once('~').filter(|_| !is_ref(text)) {
        let count = if count.is_empty() { Some(1) } else { count.trim().parse().ok() };
        let count = count.filter(|_| !start.is_empty());
        let malformed = || Unresolved::Invalid("is not of the form 'main~2'".to_owned());
        (text, sum) = (start.trim(), sum.saturating_add(count.ok_or_else(malformed)?));
    }
    Ok((text, sum))
}

fn resolve_boxed(table: &LoadedTable, bound: Bound, steps: Steps) -> BoxFuture<'_, Resolved> {
    Box::pin(async move { resolve(table, &bound, steps).await })
}

/// The newest snapshot that both are or descend from.
async fn common_ancestor(table: &LoadedTable, one: Option<i64>, other: Option<i64>) -> Resolved {
    if one.is_none() || other.is_none() {
        return Ok(None);
    }
    // The last may have expired.
    let ancestry = |id: Option<i64>| {
        id.into_iter().chain(table.lineage(id).filter_map(|child| child.parent_snapshot_id))
    };
    let known: HashSet<i64> = ancestry(one).collect();
    let common = ancestry(other).find(|id| known.contains(id));
    if common.is_some()
        || (nothing_expired_before(table, one).await?
            && nothing_expired_before(table, other).await?)
    {
        return Ok(common);
    }
    Err(Unresolved::Expired("has no common ancestor in the retained history".to_owned()))
}

/// The snapshot that lies `generations` steps before `start`.
async fn ancestor(
    table: &LoadedTable,
    start: Option<i64>,
    mut generations: u64,
    steps: Steps,
) -> Resolved {
    let too_far = || Unresolved::Invalid("reaches back past the table's first commit".to_owned());
    let (mut id, mut versions) = (start, table.versions());
    // No lineage is longer than the list of snapshots, unless it is cyclic.
    for _ in 0..table.snapshots().len() + 2 {
        if generations == 0 {
            return Ok(id);
        }
        let child = id.ok_or_else(too_far)?;
        id = predecessor(table, child).await?;
        if steps == Steps::Snapshots
            || !has_parent_inside_commit(table, &mut versions, child).await?
        {
            generations -= 1;
        }
    }
    Err(too_far())
}

/// Whether `child` provably was written in one commit with its parent.
async fn has_parent_inside_commit(
    table: &LoadedTable,
    versions: &mut Versions<'_>,
    child: i64,
) -> Result<bool, Error> {
    let Some(child) = table.snapshot(child) else { return Ok(false) };
    versions.shares_commit(child.parent_snapshot_id.and_then(|id| table.snapshot(id)), child).await
}

/// The snapshot that `child` followed: its parent, or what a `CREATE OR REPLACE` replaced.
async fn predecessor(table: &LoadedTable, child: i64) -> Resolved {
    let expired = || Unresolved::Expired("reaches past the retained history".to_owned());
    let child = table.snapshot(child).ok_or_else(expired)?;
    if child.parent_snapshot_id.is_some() {
        return Ok(child.parent_snapshot_id);
    }
    let log = &table.metadata.snapshot_log;
    match log.iter().position(|entry| entry.snapshot_id == child.snapshot_id) {
        Some(at @ 1..) if replaced_the_entry_before(table, at).await? => {
            Ok(Some(log[at - 1].snapshot_id))
        }
        Some(0) | None if nothing_expired_before(table, Some(child.snapshot_id)).await? => Ok(None),
        _ => Err(expired()),
    }
}

async fn by_sequence_number(table: &LoadedTable, number: i64) -> Resolved {
    let last = table.last_sequence_number();
    if !(0..=last).contains(&number) {
        return Err(Unresolved::Invalid(format!(
            "is not a sequence number of the table, whose last is {last}"
        )));
    }
    let main = table.lineage(table.metadata.current_snapshot_id).collect_vec();
    let has_number = |snapshot: &&Snapshot| snapshot.sequence_number == number;
    let numbered = main.iter().copied().filter(has_number).collect_vec();
    match (&numbered[..], main.last()) {
        ([snapshot], _) => Ok(Some(snapshot.snapshot_id)),
        ([], None) if number == 0 => Ok(None),
        ([], Some(oldest)) if oldest.sequence_number.checked_sub(1) == Some(number) => {
            predecessor(table, oldest.snapshot_id).await
        }
        ([], _) if let Some(elsewhere) = table.snapshots().iter().find(has_number) => {
            let id = elsewhere.snapshot_id;
            Err(Unresolved::Invalid(format!("is not on main; name it by its snapshot id, {id}")))
        }
        ([], _) => Err(Unresolved::Expired(
            "is not the sequence number of a retained commit on main".to_owned(),
        )),
        _ => Err(Unresolved::Invalid(
            "is ambiguous, since all format v1 commits have sequence number 0; use a snapshot id"
                .to_owned(),
        )),
    }
}

async fn as_of(table: &LoadedTable, time: DateTime<Utc>, steps: Steps) -> Resolved {
    let (log, time_ms) = (&table.metadata.snapshot_log, time.timestamp_millis());
    match log.iter().rposition(|entry| entry.timestamp_ms <= time_ms) {
        Some(at) if stayed_current(table, at, time_ms).await? => {
            // PyIceberg logs the snapshots inside a transaction too, which no reader ever saw.
            let (id, next) = (log[at].snapshot_id, log.get(at + 1));
            let child = next.and_then(|next| table.snapshot(next.snapshot_id)).filter(|child| {
                child.parent_snapshot_id == Some(id) && child.timestamp_ms > time_ms
            });
            match child {
                Some(child) if steps == Steps::Commits && table.snapshot(id).is_some() => {
                    ancestor(table, Some(child.snapshot_id), 1, steps).await
                }
                _ => Ok(Some(id)),
            }
        }
        Some(_) => Err(Unresolved::Expired("lies among commits that have expired".to_owned())),
        None if was_empty_before_log(table).await? => Ok(None),
        None => Err(Unresolved::Expired("is older than the retained history".to_owned())),
    }
}

async fn committed_by(table: &LoadedTable, time: DateTime<Utc>) -> Resolved {
    let head = table.metadata.current_snapshot_id;
    let found = table.lineage(head).find(|at| at.timestamp_ms <= time.timestamp_millis());
    match found {
        Some(snapshot) => Ok(Some(snapshot.snapshot_id)),
        None if head.is_none() || nothing_expired_before(table, head).await? => Ok(None),
        None => Err(Unresolved::Expired("is older than the retained history".to_owned())),
    }
}
