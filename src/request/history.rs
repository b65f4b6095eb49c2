//! What a table's retained snapshots prove about those that have expired.
//!
//! Iceberg Java's expiry keeps links to expired parents, and drops the snapshot log up to its last
//! expired entry. PyIceberg's cuts the links and takes single entries out of the log. So a snapshot
//! without a parent may have had one, and two neighbours in the log may not have been neighbours.

use crate::model::Result;
use crate::table::{LoadedTable, Snapshot};

/// Whether the snapshot of the log's entry `at` provably stayed current up to `time_ms`, which is
/// before the next entry.
pub(super) async fn stayed_current(table: &LoadedTable, at: usize, time_ms: i64) -> Result<bool> {
    let log = &table.metadata.snapshot_log;
    let (entry, Some(next)) = (&log[at], log.get(at + 1)) else { return Ok(true) };
    let mut ancestors = table.lineage(Some(next.snapshot_id)).skip(1);
    if time_ms == entry.timestamp_ms
        || ancestors.any(|ancestor| ancestor.snapshot_id == entry.snapshot_id)
        || is_log_whole_after(table, at)
    {
        return Ok(true);
    }
    table.versions().has_none_in(entry.timestamp_ms.saturating_add(1), time_ms).await
}

/// Whether the log's entry `at`, of a snapshot without a parent, provably came right after the entry
/// before it, as that of a `CREATE OR REPLACE` does.
pub(super) async fn replaced_the_entry_before(table: &LoadedTable, at: usize) -> Result<bool> {
    let log = &table.metadata.snapshot_log;
    if is_log_whole_after(table, at - 1) {
        return Ok(true);
    }
    // Sequence numbers also show an expired snapshot of the same commit, which versions do not.
    if table.snapshot(log[at].snapshot_id).is_some_and(|snapshot| snapshot.sequence_number > 0) {
        return Ok(false);
    }
    let start = log[at - 1].timestamp_ms.saturating_add(1);
    table.versions().has_none_in(start, log[at].timestamp_ms.saturating_sub(1)).await
}

/// Whether the snapshots show that no entry was taken out of the log right after the entry `at`.
fn is_log_whole_after(table: &LoadedTable, at: usize) -> bool {
    let log = &table.metadata.snapshot_log;
    let (earlier, later) = log.split_at(at + 1);
    let Some(next) = later.first().and_then(|next| table.snapshot(next.snapshot_id)) else {
        return true;
    };
    if next.snapshot_id == log[at].snapshot_id {
        // A rollback to the current snapshot undid something.
        return false;
    }
    let keeps_links = table.snapshots().iter().any(|snapshot| {
        snapshot.parent_snapshot_id.is_some_and(|parent| table.snapshot(parent).is_none())
    });
    let may_be_cut_off = next.parent_snapshot_id.is_none() && !keeps_links;
    if next.sequence_number == 0 {
        return !may_be_cut_off;
    }
    if may_be_cut_off && !retains_all_between(table, 0, next.sequence_number) {
        return false;
    }
    // A commit made in between would be numbered between the last one before and the first after.
    let number = |id| table.snapshot(id).map(|snapshot| snapshot.sequence_number);
    let last = earlier.iter().filter_map(|entry| number(entry.snapshot_id)).max().unwrap_or(0);
    let first = later.iter().filter_map(|entry| number(entry.snapshot_id)).find(|n| *n > last);
    let first = first.unwrap_or(table.last_sequence_number().saturating_add(1));
    retains_all_between(table, last, first)
}

/// Whether the table has a snapshot of each sequence number above `low` and below `high`.
fn retains_all_between(table: &LoadedTable, low: i64, high: i64) -> bool {
    let between = low.saturating_add(1)..high;
    let retained = table.snapshots().iter().filter(|s| between.contains(&s.sequence_number));
    retained.count() as i64 >= between.end.saturating_sub(between.start)
}

/// Whether the table provably had no snapshot before the first entry of its log.
pub(super) fn was_empty_before_log(table: &LoadedTable) -> bool {
    let Some(entry) = table.metadata.snapshot_log.first() else {
        return table.snapshots().is_empty() && table.last_sequence_number() == 0;
    };
    table.snapshot(entry.snapshot_id).is_some_and(|first| {
        // A rollback's log entry is later than the commit that it returns to.
        let is_rollback = table.snapshots().iter().any(|other| {
            other.parent_snapshot_id == Some(first.snapshot_id)
                && other.timestamp_ms < entry.timestamp_ms
        });
        !is_rollback && nothing_expired_before(table, first)
    })
}

/// Whether the table provably retains every commit before `snapshot`. Having no parent is no
/// proof: a replaced table starts a new lineage.
pub(super) fn nothing_expired_before(table: &LoadedTable, snapshot: &Snapshot) -> bool {
    let root = table.lineage(Some(snapshot.snapshot_id)).last().unwrap_or(snapshot);
    if root.parent_snapshot_id.is_some() {
        return false;
    }
    if root.sequence_number > 0 {
        return retains_all_between(table, 0, root.sequence_number);
    }
    table.metadata.first_change_ms.is_some_and(|first_change| root.timestamp_ms <= first_change)
}
