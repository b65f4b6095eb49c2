//! Which snapshots end a commit, and which lie inside a transaction.
//!
//! A commit writes one version of the table's metadata, and may add several snapshots. Readers
//! see only the last:
//!
//! ```text
//! version    holds
//! 1          A
//! 2          A B C D     B and C are inside the commit that ends at D
//! ```
//!
//! What the versions hold decides it. Where that cannot be told, each snapshot counts as a commit.

use std::collections::HashSet;

use itertools::Itertools;

use super::loaded::LoadedTable;
use super::metadata::Snapshot;
use super::versions::{VersionBefore, Versions};
use crate::model::Result;

/// Each version repeats the table's history, so reading all of a longer window's would cost the
/// square of its length.
const MOST_SNAPSHOTS_CHECKED: usize = 32;

/// What times say of a snapshot.
#[derive(Clone, Copy, PartialEq)]
enum Hint {
    /// On a table with one clock, a version has this snapshot's very time.
    StampedAsEnd,
    /// On such a table, the first version after it has the very time of a later snapshot.
    StampedAsInside,
    SeemsEnd,
    SeemsInside,
}

impl LoadedTable {
    /// The last snapshot of each commit that leads to `to` and is not `from` or behind it, oldest
    /// first. `None` is the empty table. It may read older metadata files, and reads no manifest.
    pub async fn commits(&self, from: Option<i64>, to: Option<i64>) -> Result<Vec<&Snapshot>> {
        let snapshots = self.snapshots_between(from, to);
        if snapshots.len() < 2 {
            return Ok(snapshots);
        }
        let mut versions = self.versions();
        let mut hints = Vec::new();
        for pair in snapshots.windows(2) {
            hints.push(versions.hint(pair[0], pair[1]).await?);
        }
        let mut is_inside = hints.iter().map(|hint| *hint == Hint::StampedAsInside).collect_vec();
        // In a long window, other hints are checked only once one of these has proved wrong.
        let mut doubts_hints = snapshots.len() <= MOST_SNAPSHOTS_CHECKED;
        let rounds = [&[Hint::SeemsInside][..], &[Hint::SeemsEnd, Hint::StampedAsInside]];
        for round in rounds {
            let places = hints.iter().positions(|hint| round.contains(hint)).collect_vec();
            versions.fetch_ahead(&places.iter().map(|at| snapshots[at + 1]).collect_vec()).await?;
            for at in places {
                is_inside[at] = versions.lacked_parent(snapshots[at + 1], hints[at]).await?;
                doubts_hints |= !is_inside[at];
            }
            if !doubts_hints {
                break;
            }
        }
        is_inside.push(false);
        Ok(snapshots.into_iter().zip(is_inside).filter(|(_, is)| !is).map(|(at, _)| at).collect())
    }

    /// `to` and its retained ancestors that are not `from` or behind it, oldest first.
    pub(crate) fn snapshots_between(&self, from: Option<i64>, to: Option<i64>) -> Vec<&Snapshot> {
        let seen: HashSet<i64> = self.lineage(from).map(|snapshot| snapshot.snapshot_id).collect();
        // A recalled snapshot has no known ancestors, so all that are older pass for them.
        let recalled = from.filter(|id| self.is_recalled(*id)).and_then(|id| self.snapshot(id));
        let age = |snapshot: &Snapshot| (snapshot.sequence_number, snapshot.timestamp_ms);
        let is_new = |snapshot: &&Snapshot| {
            !seen.contains(&snapshot.snapshot_id)
                && (recalled.is_none_or(|from| age(from) <= age(snapshot))
                    || snapshot.parent_snapshot_id == from)
        };
        let mut snapshots = self.lineage(to).take_while(is_new).collect_vec();
        snapshots.reverse();
        snapshots
    }
}

impl Versions<'_> {
    /// Whether `child` provably was written in one commit with its `parent`, which may have expired.
    pub async fn shares_commit(
        &mut self,
        parent: Option<&Snapshot>,
        child: &Snapshot,
    ) -> Result<bool> {
        let hint = match parent {
            Some(parent) => self.hint(parent, child).await?,
            None => Hint::SeemsEnd,
        };
        Ok(hint != Hint::StampedAsEnd && self.lacked_parent(child, hint).await?)
    }

    async fn hint(&mut self, snapshot: &Snapshot, child: &Snapshot) -> Result<Hint> {
        let (start, end) = (snapshot.timestamp_ms, child.timestamp_ms.saturating_sub(1));
        Ok(match self.has_time_in(start, end.max(start)).await? {
            _ if start == child.timestamp_ms => Hint::SeemsInside,
            Some(true) if self.is_stamped(start).await? => Hint::StampedAsEnd,
            Some(false) if self.is_next_stamped(start) => Hint::StampedAsInside,
            Some(false) => Hint::SeemsInside,
            Some(true) | None => Hint::SeemsEnd,
        })
    }

    /// Whether the version before `child` lacks its parent too. If that is gone, stamps may tell.
    async fn lacked_parent(&mut self, child: &Snapshot, hint: Hint) -> Result<bool> {
        let Some(parent) = child.parent_snapshot_id else { return Ok(false) };
        Ok(match self.before(child, Some(parent)).await? {
            VersionBefore::Read(version) => !version.has(Some(parent)),
            VersionBefore::Gone => hint == Hint::StampedAsInside,
            VersionBefore::None(_) => false,
        })
    }
}
