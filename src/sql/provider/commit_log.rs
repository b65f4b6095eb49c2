//! The commits of all of a table's branches, each with the snapshots that it added.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;

use super::summaries::{count, engine, is_writers_own, text_of};
use crate::model::{Bound, Result, Steps};
use crate::request::snapshot_at;
use crate::table::{LoadedTable, Snapshot};

/// One commit. For the command and the Python package.
#[derive(Clone, Debug)]
pub struct LogEntry<'a> {
    /// Its last snapshot, which is the one that readers saw.
    pub head: &'a Snapshot,
    /// Its retained snapshots before that, oldest first.
    pub inside: Vec<&'a Snapshot>,
    /// The snapshot that it followed, which may have expired.
    pub previous_id: Option<i64>,
}

impl LogEntry<'_> {
    /// All of its snapshots, oldest first.
    pub fn snapshots(&self) -> impl DoubleEndedIterator<Item = &Snapshot> {
        self.inside.iter().copied().chain([self.head])
    }

    /// The distinct operations of its snapshots.
    pub fn operations(&self) -> Vec<&str> {
        self.snapshots().filter_map(Snapshot::operation).unique().collect()
    }

    /// The sum of the counts that its summaries have under `keys`.
    pub fn count(&self, keys: &[&str]) -> Option<i64> {
        self.snapshots().filter_map(|snapshot| count(snapshot, keys)).reduce(i64::saturating_add)
    }

    /// The name and version of its writer.
    pub fn engine(&self) -> Option<String> {
        self.snapshots().rev().find_map(engine)
    }

    /// What its writer added to the summaries, such as a job's id.
    pub fn properties(&self) -> BTreeMap<String, String> {
        let entries = self.snapshots().flat_map(Snapshot::summary_entries);
        let entries = entries.map(|(key, value)| (key.to_string(), text_of(value).into_owned()));
        entries.filter(|(key, value)| is_writers_own(key, value)).collect()
    }
}

/// The retained commits of `table`, oldest first. It may read older metadata files.
pub async fn commit_log(table: &LoadedTable) -> Result<Vec<LogEntry<'_>>> {
    let (mut seen, mut entries) = (HashSet::new(), Vec::new());
    let mut tips = table.snapshots().iter().collect_vec();
    tips.extend(table.current_snapshot());
    while let Some(tip) = tips.pop() {
        let lineage = table.lineage(Some(tip.snapshot_id));
        let own = lineage.take_while(|snapshot| seen.insert(snapshot.snapshot_id)).collect_vec();
        let Some(mut previous_id) = own.last().map(|first| first.parent_snapshot_id) else {
            continue;
        };
        let heads = table.commits(previous_id, Some(tip.snapshot_id)).await?;
        let heads: HashSet<i64> = heads.iter().map(|head| head.snapshot_id).collect();
        if let Some(root) = own.last().filter(|_| previous_id.is_none()) {
            previous_id = replaced_by(root, table).await;
        }
        let mut inside = Vec::new();
        for head in own.into_iter().rev() {
            if heads.contains(&head.snapshot_id) || head.snapshot_id == tip.snapshot_id {
                entries.push(LogEntry { head, inside: std::mem::take(&mut inside), previous_id });
                previous_id = Some(head.snapshot_id);
            } else {
                inside.push(head);
            }
        }
    }
    entries.sort_by_key(|entry| table.metadata.snapshot_positions.get(&entry.head.snapshot_id));
    Ok(entries)
}

/// The snapshot that a `CREATE OR REPLACE` replaced by `root`, if that can be told.
async fn replaced_by(root: &Snapshot, table: &LoadedTable) -> Option<i64> {
    table.snapshots().first().filter(|oldest| oldest.snapshot_id != root.snapshot_id)?;
    let before = Bound::ParentOf(Box::new(root.snapshot_id.into()));
    snapshot_at(table, ("from", &before), Steps::Snapshots).await.ok()?
}
