//! Which snapshots end a commit, and which lie inside a transaction.
//!
//! A commit writes one version of the table's metadata, and may add several snapshots. Readers
//! see only the last. The metadata log has the time of each earlier version:
//!
//! ```text
//! versions    0      10            30
//! snapshots          10   20  25   30     20 and 25 are inside the commit that ends at 30
//! ```
//!
//! A log holds only the latest versions, so it is followed back through the files that it names,
//! as far as a question needs. Where it ends, each snapshot counts as a commit.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;

use super::loaded::LoadedTable;
use super::metadata::{MetadataLog, MetadataVersion, Snapshot};
use crate::model::{Error, Result};

impl LoadedTable {
    /// The last snapshot of each commit that leads to `to` and is not `from` or behind it, oldest
    /// first. `None` is the empty table. It may read older metadata files, and reads no manifest.
    pub async fn commits(&self, from: Option<i64>, to: Option<i64>) -> Result<Vec<&Snapshot>> {
        let snapshots = self.snapshots_between(from, to);
        let mut versions = self.versions();
        let mut commits = Vec::new();
        for at in 0..snapshots.len() {
            let is_inside = match snapshots.get(at + 1) {
                Some(child) => versions.is_inside_commit(snapshots[at], child).await?,
                None => false,
            };
            if !is_inside {
                commits.push(snapshots[at]);
            }
        }
        Ok(commits)
    }

    /// `to` and its retained ancestors that are not `from` or behind it, oldest first.
    pub(crate) fn snapshots_between(&self, from: Option<i64>, to: Option<i64>) -> Vec<&Snapshot> {
        let seen: HashSet<i64> = self.lineage(from).map(|snapshot| snapshot.snapshot_id).collect();
        let is_new = |snapshot: &&Snapshot| !seen.contains(&snapshot.snapshot_id);
        let mut snapshots = self.lineage(to).take_while(is_new).collect_vec();
        snapshots.reverse();
        snapshots
    }

    pub(crate) fn versions(&self) -> Versions<'_> {
        Versions::of(self)
    }
}

/// The times at which the earlier versions of a table's metadata were written.
pub(crate) struct Versions<'a> {
    table: &'a LoadedTable,
    /// Every version from the first of these on, by its time.
    known: BTreeMap<i64, MetadataVersion>,
    /// The oldest known version, unless its own log has been asked for.
    oldest: Option<MetadataVersion>,
    /// The files that were followed, which ends a cycle in damaged metadata.
    followed: HashSet<String>,
}

impl<'a> Versions<'a> {
    fn of(table: &'a LoadedTable) -> Self {
        let mut versions =
            Self { table, known: BTreeMap::new(), oldest: None, followed: HashSet::new() };
        versions.add(&table.metadata.metadata_log);
        versions
    }

    /// Whether `snapshot` provably was written in one commit with `child`.
    pub async fn is_inside_commit(
        &mut self,
        snapshot: &Snapshot,
        child: &Snapshot,
    ) -> Result<bool> {
        let start = snapshot.timestamp_ms;
        let end = child.timestamp_ms.saturating_sub(1).max(start);
        self.has_none_in(start, end).await
    }

    /// Whether provably no earlier version was written from `start` to `end`, both inclusive.
    pub async fn has_none_in(&mut self, start: i64, end: i64) -> Result<bool> {
        loop {
            if self.known.range(start..).next().is_some_and(|(time, _)| *time <= end) {
                return Ok(false);
            }
            if self.last_before(start).is_some() {
                return Ok(true);
            }
            if !self.follow_back().await? {
                return Ok(false);
            }
        }
    }

    /// Whether the expired parent of `child` provably was written in one commit with it: the version
    /// before `child` lacks it.
    pub async fn had_parent_inside_commit(&mut self, child: &Snapshot) -> Result<bool> {
        while self.last_before(child.timestamp_ms).is_none() && self.follow_back().await? {}
        let Some(before) = self.last_before(child.timestamp_ms) else { return Ok(false) };
        let (parent, child_id) = (child.parent_snapshot_id, Some(child.snapshot_id));
        if self.log_of(before).await?.is_none_or(|log| log.has(parent)) {
            return Ok(false);
        }
        // With skewed clocks, the parent's own version may seem to be later than the child.
        let Some((_, next)) = self.known.range(child.timestamp_ms..).next() else {
            return Ok(true);
        };
        Ok(self.log_of(next).await?.is_none_or(|log| log.has(child_id)))
    }

    fn last_before(&self, time_ms: i64) -> Option<&MetadataVersion> {
        self.known.range(..time_ms).next_back().map(|(_, version)| version)
    }

    /// Learns of older versions. False once the log has ended.
    async fn follow_back(&mut self) -> Result<bool> {
        let Some(oldest) = self.oldest.take() else { return Ok(false) };
        if let Some(log) = self.log_of(&oldest).await? {
            self.add(&log.versions);
        }
        Ok(true)
    }

    fn add(&mut self, log: &[MetadataVersion]) {
        for version in log.iter().rev() {
            self.known.entry(version.timestamp_ms).or_insert_with(|| version.clone());
        }
        self.oldest =
            log.first().filter(|first| self.followed.insert(first.metadata_file.clone())).cloned();
    }

    /// `None` if the file is gone, forbidden, unreadable or now another table's.
    async fn log_of(&self, version: &MetadataVersion) -> Result<Option<Arc<MetadataLog>>> {
        let (files, location) = (&self.table.files, &version.metadata_file);
        let key = files.cache_key(location, format_args!("log {}", version.timestamp_ms));
        let read = async { MetadataLog::parse(location, &files.read(location).await?) };
        match files.caches.table_metadata.get_or_load(key, &Default::default(), read).await {
            // A v1 table may have got its UUID since.
            Ok(log) if log.uuid.is_none() || log.uuid == self.table.metadata.uuid => Ok(Some(log)),
            Ok(_) => Ok(None),
            Err(error) if error.is_retryable() || matches!(error, Error::Engine(_)) => Err(error),
            Err(error) => {
                tracing::debug!("the metadata log ends: {error}");
                Ok(None)
            }
        }
    }
}
