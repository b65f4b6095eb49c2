//! Resolves one bound to a snapshot id.

use arrow::compute::kernels::cast_utils::string_to_datetime;
use chrono::{DateTime, Utc};
use itertools::Itertools;

use crate::model::{Bound, one_of};
use crate::table::{LoadedTable, Snapshot};

/// Why a bound names no snapshot.
pub(super) enum Unresolved {
    /// It may have named one that has expired since.
    Unknown(String),
    /// It can never name one.
    Invalid(String),
}

/// A snapshot id, which may have expired, or `None` for the empty table.
type Resolved = Result<Option<i64>, Unresolved>;

/// `Bound::Open` resolves to the empty table here.
pub(super) fn resolve(table: &LoadedTable, bound: &Bound) -> Resolved {
    match bound {
        Bound::Open => Ok(None),
        Bound::Snapshot(id) => Ok(Some(*id)),
        Bound::Named(name) => named(table, name),
        Bound::Sequence(number) => by_sequence_number(table, *number),
        Bound::Time(time) => as_of(table, *time),
        Bound::Version(version) if (0..=table.last_sequence_number()).contains(version) => {
            by_sequence_number(table, *version)
        }
        Bound::Version(id) => Ok(Some(*id)),
        Bound::ParentOf(child) => match resolve(table, child)? {
            Some(child) => predecessor(table, child),
            None => Ok(None),
        },
    }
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

fn named(table: &LoadedTable, name: &str) -> Resolved {
    let reference = |name: &str| match table.metadata.refs.get(name) {
        Some(reference) => Some(Some(reference.snapshot_id)),
        None => (name == "main").then_some(None),
    };
    let text = name.trim();
    if let Some(id) = reference(name).or_else(|| reference(text)) {
        return Ok(id);
    }
    if let Some((start, generations)) = text.rsplit_once('~')
        && let Some(start) = reference(start.trim())
        && let Ok(generations) =
            if generations.is_empty() { Ok(1) } else { generations.trim().parse::<u64>() }
    {
        let too_far =
            || Unresolved::Invalid("reaches back past the table's first commit".to_owned());
        // No lineage is longer than the list of snapshots, even a cyclic one.
        let generations = generations.min(table.snapshots().len() as u64 + 2);
        return (0..generations)
            .try_fold(start, |child, _| predecessor(table, child.ok_or_else(too_far)?));
    }
    if let Some((prefix, number)) = text.split_once(':')
        && prefix.eq_ignore_ascii_case("seq")
    {
        let not_a_number = |_| Unresolved::Invalid("is not of the form 'seq:41'".to_owned());
        return by_sequence_number(table, number.trim().parse().map_err(not_a_number)?);
    }
    match string_to_datetime(&Utc, text) {
        Ok(time) => as_of(table, time),
        Err(_) if text.is_empty() || text.starts_with(|c: char| c.is_ascii_digit()) => {
            Err(Unresolved::Invalid(
                "is neither a snapshot id, a branch or tag, nor a time like '2024-01-31 12:00:00'"
                    .to_owned(),
            ))
        }
        Err(_) => {
            let start = text.rsplit_once('~').map_or(text, |(start, _)| start);
            let valid = one_of(start, table.refs().map(|(name, _)| name));
            Err(Unresolved::Unknown(format!("is not a branch or tag of the table ({valid})")))
        }
    }
}

/// The snapshot that `child` followed: its parent, or what a `CREATE OR REPLACE` replaced.
fn predecessor(table: &LoadedTable, child: i64) -> Resolved {
    let expired = || Unresolved::Unknown("reaches past the retained history".to_owned());
    let child = table.snapshot(child).ok_or_else(expired)?;
    if child.parent_snapshot_id.is_some() {
        return Ok(child.parent_snapshot_id);
    }
    let log = &table.metadata.snapshot_log;
    match log.iter().position(|entry| entry.snapshot_id == child.snapshot_id) {
        Some(at @ 1..) => Ok(Some(log[at - 1].snapshot_id)),
        _ if nothing_expired_before(table, child) => Ok(None),
        _ => Err(expired()),
    }
}

fn by_sequence_number(table: &LoadedTable, number: i64) -> Resolved {
    let main = table.lineage(table.metadata.current_snapshot_id).collect_vec();
    match main.iter().filter(|snapshot| snapshot.sequence_number == number).at_most_one() {
        Ok(Some(snapshot)) => Ok(Some(snapshot.snapshot_id)),
        Ok(None) if main.is_empty() && number == 0 => Ok(None),
        Ok(None) => {
            match main.last().filter(|oldest| oldest.sequence_number.checked_sub(1) == Some(number))
            {
                Some(oldest) => predecessor(table, oldest.snapshot_id),
                None => Err(Unresolved::Unknown(
                    "is not the sequence number of a retained commit on main".to_owned(),
                )),
            }
        }
        Err(_) => Err(Unresolved::Invalid(
            "is ambiguous, since all format v1 commits have sequence number 0; use a snapshot id"
                .to_owned(),
        )),
    }
}

fn as_of(table: &LoadedTable, time: DateTime<Utc>) -> Resolved {
    let log = &table.metadata.snapshot_log;
    if let Some(entry) = log.iter().rfind(|entry| entry.timestamp_ms <= time.timestamp_millis()) {
        return Ok(Some(entry.snapshot_id));
    }
    let was_empty = match log.first() {
        Some(first) => table.snapshot(first.snapshot_id).is_some_and(|first| {
            // A rollback's log entry is later than the commit that it returns to.
            let is_rollback = table.snapshots().iter().any(|other| {
                other.parent_snapshot_id == Some(first.snapshot_id)
                    && other.timestamp_ms < log[0].timestamp_ms
            });
            !is_rollback && nothing_expired_before(table, first)
        }),
        None => table.snapshots().is_empty() && table.last_sequence_number() == 0,
    };
    if was_empty {
        Ok(None)
    } else {
        Err(Unresolved::Unknown("is older than the retained history".to_owned()))
    }
}

/// Whether the table provably retains every commit before `snapshot`. Having no parent is no
/// proof: a replaced table starts a new lineage.
fn nothing_expired_before(table: &LoadedTable, snapshot: &Snapshot) -> bool {
    let root = table.lineage(Some(snapshot.snapshot_id)).last().unwrap_or(snapshot);
    if root.parent_snapshot_id.is_some() {
        return false;
    }
    if root.sequence_number > 0 {
        let earlier = table
            .snapshots()
            .iter()
            .filter(|other| (1..root.sequence_number).contains(&other.sequence_number));
        return earlier.count() as i64 == root.sequence_number - 1;
    }
    table.metadata.first_change_ms.is_some_and(|first_change| root.timestamp_ms <= first_change)
}
