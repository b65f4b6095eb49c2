//! What a table's retained snapshots prove about those that have expired.
//!
//! Iceberg Java's expiry keeps links to expired parents, and drops the snapshot log up to its last
//! expired entry. PyIceberg's cuts the links and takes single entries out of the log. So a snapshot
//! without a parent may have had one, and two neighbours in the log may not have been neighbours.

use crate::model::Result;
use crate::table::{LoadedTable, Snapshot, VersionBefore, version_of};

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
    let snapshot = table.snapshot(log[at].snapshot_id);
    let Some(snapshot) = snapshot.filter(|snapshot| snapshot.sequence_number == 0) else {
        return Ok(false);
    };
    if table.list_names_a_parent(snapshot).await? == Some(true) {
        return Ok(false);
    }
    let mut versions = table.versions();
    if let VersionBefore::Read(version) = versions.before(snapshot, None).await? {
        return Ok(version.current_snapshot_id == Some(log[at - 1].snapshot_id));
    }
    let start = log[at - 1].timestamp_ms.saturating_add(1);
    versions.has_none_in(start, log[at].timestamp_ms.saturating_sub(1)).await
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
pub(super) async fn was_empty_before_log(table: &LoadedTable) -> Result<bool> {
    let Some(entry) = table.metadata.snapshot_log.first() else {
        return Ok(table.snapshots().is_empty() && table.last_sequence_number() == 0);
    };
    // A rollback's log entry is later than the commit that it returns to, and than its child.
    let is_late = table.snapshots().iter().any(|other| {
        other.parent_snapshot_id == Some(entry.snapshot_id)
            && other.timestamp_ms < entry.timestamp_ms
    });
    let first = table.snapshot(entry.snapshot_id);
    let is_rollback = is_late && first.is_none_or(|at| at.timestamp_ms != entry.timestamp_ms);
    Ok(!is_rollback && nothing_expired_before(table, Some(entry.snapshot_id)).await?)
}

/// Whether the table provably retains the snapshot `id` and every commit before it. Having no
/// parent is no proof: a replaced table starts a new lineage, and Nessie shows no parent.
pub(super) async fn nothing_expired_before(table: &LoadedTable, id: Option<i64>) -> Result<bool> {
    let root = table.lineage(id).last().filter(|root| root.parent_snapshot_id.is_none());
    let Some(root) = root.filter(|root| retains_all_between(table, 0, root.sequence_number)) else {
        return Ok(false);
    };
    // Sequence numbers do not count what a table held in format v1.
    let had_parent = table.list_names_a_parent(root).await?;
    if had_parent == Some(true) || root.sequence_number > 0 {
        return Ok(had_parent != Some(true));
    }
    let mut versions = table.versions();
    Ok(match versions.before(root, None).await? {
        VersionBefore::Read(version) => version.snapshot_ids().next().is_none(),
        // A catalog that keeps no log may number each version 0, and a folder cannot.
        VersionBefore::None(file) => match file.as_deref().map(file_name) {
            Some(name) if name.starts_with('v') => is_first_version(name),
            name => {
                name.is_none_or(is_first_version)
                    && had_parent == Some(false)
                    && !table.metadata.is_from_nessie
            }
        },
        VersionBefore::Gone => versions.has_one_clock() && is_in_first_change(table, root),
    })
}

/// Whether, by their times, `snapshot` came no later than the table's second version.
fn is_in_first_change(table: &LoadedTable, snapshot: &Snapshot) -> bool {
    let log = &table.metadata.metadata_log;
    let second = log.get(1).map_or(table.last_updated_ms(), |second| second.timestamp_ms);
    log.first().is_some_and(|first| is_first_version(file_name(&first.metadata_file)))
        && snapshot.timestamp_ms <= second
}

fn file_name(location: &str) -> &str {
    location.rsplit('/').next().unwrap_or(location)
}

fn is_first_version(file_name: &str) -> bool {
    matches!(version_of(file_name), Some(0 | 1))
}
