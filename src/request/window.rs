//! Resolves a pair of bounds into the commits between them.

use std::collections::HashSet;

use iceberg::spec::{NestedFieldRef, Schema};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::bounds::{Unresolved, is_moving, resolve};
use crate::model::{Bound, ChangesOptions, Compactions, Error, Result, promotes};
use crate::table::{LoadedTable, Snapshot};

/// The values that a step's rows are labelled with.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Commit {
    pub ordinal: i32,
    pub snapshot_id: i64,
    pub sequence_number: i64,
    pub timestamp_ms: i64,
}

/// The two ends of a window, unresolved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Bounds {
    pub from: Bound,
    pub to: Bound,
    /// Whether a `to` before `from` means that a followed branch was reset, not a mistake.
    pub may_rewind: bool,
}

/// The steps from one snapshot to another.
pub(crate) struct Window<'a> {
    pub table: &'a LoadedTable,
    /// `None` is the empty table.
    pub from: Option<i64>,
    pub to: Option<i64>,
    /// The head of each step, oldest first. Each is the base of the next.
    pub heads: Vec<&'a Snapshot>,
    /// If `from` has expired, the snapshot that followed it, from which it can be worked out: an
    /// append, or a trusted compaction.
    pub after_expired_from: Option<&'a Snapshot>,
    pub net: bool,
    pub compactions: Compactions,
    pub schema_id: i32,
}

impl<'a> Window<'a> {
    pub async fn resolve(
        table: &'a LoadedTable,
        bounds: &Bounds,
        options: &ChangesOptions,
    ) -> Result<Self> {
        let ChangesOptions { net, compactions, .. } = *options;
        let Bounds { from: from_bound, to: to_bound, may_rewind } = bounds;
        let to = match (to_bound, resolve(table, to_bound)) {
            (Bound::Open, _) => table.metadata.current_snapshot_id,
            (_, Ok(Some(id))) if table.snapshot(id).is_none() => {
                return Err(Error::invalid(format!(
                    "`to` ({}) is unknown or has expired; snapshots() lists the valid ids",
                    describe(to_bound, Some(id))
                )));
            }
            (_, Ok(id)) => id,
            (_, Err(Unresolved::Unknown(problem) | Unresolved::Invalid(problem))) => {
                return Err(Error::invalid(format!("`to` ({to_bound}) {problem}")));
            }
        };
        let from = resolve(table, from_bound).map_err(|unresolved| match unresolved {
            Unresolved::Unknown(problem) => {
                Error::needs_full_reload(format_args!("`from` ({from_bound}) {problem}"))
            }
            Unresolved::Invalid(problem) => {
                Error::invalid(format!("`from` ({from_bound}) {problem}"))
            }
        })?;

        let seen: HashSet<i64> = table.lineage(from).map(|snapshot| snapshot.snapshot_id).collect();
        let mut heads = table
            .lineage(to)
            .take_while(|snapshot| !seen.contains(&snapshot.snapshot_id))
            .collect_vec();
        heads.reverse();
        let parent = heads.first().and_then(|oldest| table.snapshot(oldest.parent_snapshot_id?));
        if parent.is_some_and(|parent| !seen.contains(&parent.snapshot_id)) {
            return Err(Error::corrupt("the table's metadata", "a snapshot is its own ancestor"));
        }

        let mut after_expired_from = None;
        if from.is_some() && seen.is_empty() {
            let follows = |next: &&Snapshot| {
                let is_trusted =
                    compactions == Compactions::Trust && next.operation() == Some("replace");
                next.parent_snapshot_id == from
                    && (next.operation() == Some("append") || is_trusted)
            };
            after_expired_from = Some(heads.first().copied().filter(follows).ok_or_else(|| {
                Error::needs_full_reload(format_args!(
                    "`from` ({}) is unknown or has expired",
                    describe(from_bound, from)
                ))
            })?);
        }
        let head = to.and_then(|id| table.snapshot(id));
        if heads.is_empty() && from != to {
            let is_on_main = table
                .lineage(table.metadata.current_snapshot_id)
                .any(|s| Some(s.snapshot_id) == from);
            if head.is_none() && is_moving(table, to_bound) {
                return Err(Error::needs_full_reload("the table has no current snapshot any more"));
            }
            if (is_on_main && !may_rewind) || head.is_none() {
                return Err(Error::invalid(format!(
                    "the bounds are reversed: `from` ({}) is newer than `to` ({}); swap them",
                    describe(from_bound, from),
                    describe(to_bound, to)
                )));
            }
        }
        if from != to && (net || heads.is_empty()) {
            heads = head.into_iter().collect();
        }
        let pinned_schema =
            head.and_then(|head| head.schema_id).filter(|_| !is_moving(table, to_bound));
        let schema_id = pinned_schema.unwrap_or(table.current_schema_id());
        Ok(Self { table, from, to, heads, after_expired_from, net, compactions, schema_id })
    }

    /// The base of the step at `ordinal`.
    pub fn base(&self, ordinal: usize) -> Option<i64> {
        ordinal.checked_sub(1).map_or(self.from, |previous| Some(self.heads[previous].snapshot_id))
    }

    /// Whether the step at `ordinal` is its head's change alone, with no other snapshot in it.
    pub fn is_one_snapshot(&self, ordinal: usize) -> bool {
        self.base(ordinal) == self.heads[ordinal].parent_snapshot_id
    }

    /// Whether the base of the step at `ordinal` is not what its head's commit followed.
    pub fn is_bridge(&self, ordinal: usize) -> bool {
        !self.net && self.base(ordinal).is_some() && !self.is_one_snapshot(ordinal)
    }

    pub fn commits(&self) -> Vec<Commit> {
        let commit = |(head, ordinal): (&&Snapshot, i32)| Commit {
            ordinal,
            snapshot_id: head.snapshot_id,
            sequence_number: head.sequence_number,
            timestamp_ms: head.timestamp_ms,
        };
        self.heads.iter().zip(0..).map(commit).collect()
    }

    /// Checks that a replica loaded at `from` can go on with the columns `read` of `schema`,
    /// and that the columns `named` in options still mean what they meant then.
    pub fn check_schema(
        &self,
        schema: &Schema,
        read: &[NestedFieldRef],
        named: &[i32],
    ) -> Result<()> {
        let start = self.after_expired_from.or(self.from.and_then(|id| self.table.snapshot(id)));
        // A schema that cannot be loaded has a column of an unsupported type, since dropped.
        let Some(Ok(old)) = start.and_then(|start| start.schema_id).map(|id| self.table.schema(id))
        else {
            return Ok(());
        };
        for name in named.iter().filter_map(|id| schema.name_by_field_id(*id)) {
            if old.field_id_by_name(name).is_some_and(|old_id| schema.field_by_id(old_id).is_none())
            {
                return Err(Error::needs_full_reload(format_args!(
                    "the column `{name}` was dropped and added again since `from`"
                )));
            }
        }
        for field in read {
            if let Some(old) = old
                .field_by_id(field.id)
                .filter(|old| !promotes(&old.field_type, &field.field_type))
            {
                return Err(Error::needs_full_reload(format_args!(
                    "the column `{}` is {} at `from`, which cannot be read as {}",
                    field.name, old.field_type, field.field_type
                )));
            }
        }
        Ok(())
    }
}

fn describe(bound: &Bound, id: Option<i64>) -> String {
    match (bound, id) {
        (Bound::Snapshot(_), Some(id)) => format!("snapshot {id}"),
        (_, Some(id)) => format!("{bound}, snapshot {id}"),
        (_, None) => format!("{bound}, the empty table"),
    }
}
