//! Resolves a pair of bounds into the commits between them.

use std::ops::Range;

use iceberg::spec::{NestedFieldRef, Schema};
use serde::{Deserialize, Serialize};

use super::bounds::{Unresolved, is_moving, resolve};
use super::replaced::replaced_fields;
use crate::model::{Bound, ChangesOptions, Compactions, Error, Result, Steps, promotes};
use crate::table::{LoadedTable, Snapshot};

/// The values that a step's rows are labelled with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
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

impl Bounds {
    async fn resolve_from(&self, table: &LoadedTable, steps: Steps) -> Result<Option<i64>> {
        let from = &self.from;
        resolve(table, from, steps).await.map_err(|unresolved| match unresolved {
            Unresolved::Expired(problem) => {
                Error::needs_full_reload(format_args!("`from` ({from}) {problem}"))
            }
            Unresolved::Invalid(problem) => Error::invalid(format!("`from` ({from}) {problem}")),
            Unresolved::Failed(error) => error,
        })
    }

    /// Checks that a step may lead back from `from` to `to`, which is behind it.
    fn check_rewind(&self, table: &LoadedTable, from: Option<i64>, to: Option<i64>) -> Result<()> {
        if to.is_none() && is_moving(table, &self.to) {
            return Err(Error::needs_full_reload("the table has no current snapshot any more"));
        }
        let mut main = table.lineage(table.metadata.current_snapshot_id);
        let is_on_main = main.any(|snapshot| Some(snapshot.snapshot_id) == from);
        if (is_on_main && !self.may_rewind) || to.is_none() {
            return Err(Error::invalid(format!(
                "the bounds are reversed: `from` ({}) is newer than `to` ({}); swap them",
                describe(&self.from, from),
                describe(&self.to, to)
            )));
        }
        Ok(())
    }
}

/// The retained snapshot that the argument `name` stands for. An open one is the current snapshot.
pub async fn snapshot_at(
    table: &LoadedTable,
    (name, bound): (&str, &Bound),
    steps: Steps,
) -> Result<Option<i64>> {
    if *bound == Bound::Open {
        return Ok(table.metadata.current_snapshot_id);
    }
    let found = match resolve(table, bound, steps).await {
        Ok(Some(id)) if table.snapshot(id).is_none() => Err(Error::invalid(format!(
            "`{name}` ({}) is unknown or has expired; snapshots() lists the valid ids",
            describe(bound, Some(id))
        ))),
        Ok(id) => Ok(id),
        Err(Unresolved::Expired(problem) | Unresolved::Invalid(problem)) => {
            Err(Error::invalid(format!("`{name}` ({bound}) {problem}")))
        }
        Err(Unresolved::Failed(error)) => Err(error),
    };
    found.map_err(|error| error.in_table(table.name()))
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
    /// append, or a trusted compaction. In a transaction it is not the first step's head.
    pub after_expired_from: Option<&'a Snapshot>,
    /// Whether `from` is a snapshot other than the one that the first step's commit followed.
    starts_with_bridge: bool,
    /// Whether `from` is known to be a state that no reader ever saw.
    pub starts_inside_transaction: bool,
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
        let ChangesOptions { net, compactions, steps, .. } = *options;
        let to = snapshot_at(table, ("to", &bounds.to), steps).await?;
        let from = bounds.resolve_from(table, steps).await?;
        let head = to.and_then(|id| table.snapshot(id));

        let snapshots = table.snapshots_between(from, to);
        let first = snapshots.first().copied();
        if let Some(parent) = first.and_then(|first| first.parent_snapshot_id)
            && snapshots.iter().any(|snapshot| snapshot.snapshot_id == parent)
        {
            return Err(Error::corrupt("the table's metadata", "a snapshot is its own ancestor"));
        }
        let mut after_expired_from = None;
        if from.is_some_and(|id| table.snapshot(id).is_none()) {
            let can_be_undone = |next: &&Snapshot| match next.operation() {
                Some("append") => true,
                Some("replace") => compactions == Compactions::Trust,
                _ => false,
            };
            let next = first.filter(|next| next.parent_snapshot_id == from).filter(can_be_undone);
            after_expired_from = Some(next.ok_or_else(|| {
                Error::needs_full_reload(format_args!(
                    "`from` ({}) is unknown or has expired",
                    describe(&bounds.from, from)
                ))
            })?);
        }
        if snapshots.is_empty() && from != to {
            bounds.check_rewind(table, from, to)?;
        }

        let heads = if from == to {
            vec![]
        } else if net || snapshots.is_empty() {
            head.into_iter().collect()
        } else if steps == Steps::Commits {
            table.commits(from, to).await?
        } else {
            snapshots
        };
        let follows_from = first.is_some_and(|first| first.parent_snapshot_id == from);
        let pinned_schema =
            head.and_then(|head| head.schema_id).filter(|_| !is_moving(table, &bounds.to));
        Ok(Self {
            table,
            from,
            to,
            heads,
            after_expired_from,
            starts_with_bridge: from.is_some() && !follows_from,
            starts_inside_transaction: false,
            net,
            compactions,
            schema_id: pinned_schema.unwrap_or(table.current_schema_id()),
        })
    }

    /// Finds out whether `from` lies inside a transaction. It may read an older metadata file.
    pub async fn look_for_transaction(&mut self) -> Result<()> {
        let table = self.table;
        let Some(from) = self.from.and_then(|id| table.snapshot(id)) else { return Ok(()) };
        let is_child = |at: &&Snapshot| at.parent_snapshot_id == self.from;
        if let Some(child) = table.lineage(self.to).find(is_child) {
            self.starts_inside_transaction =
                table.versions().shares_commit(Some(from), child).await?;
        }
        Ok(())
    }

    /// The window of the steps at `ordinals`, of which there is at least one.
    pub fn steps(&self, ordinals: Range<usize>) -> Self {
        let is_first = ordinals.start == 0;
        Self {
            from: self.base(ordinals.start),
            to: self.base(ordinals.end),
            heads: self.heads[ordinals].to_vec(),
            after_expired_from: self.after_expired_from.filter(|_| is_first),
            starts_with_bridge: self.starts_with_bridge && is_first,
            starts_inside_transaction: self.starts_inside_transaction && is_first,
            ..*self
        }
    }

    /// This window without a borrow of its table.
    pub fn detach(&self) -> DetachedWindow {
        DetachedWindow {
            table: self.table.clone(),
            from: self.from,
            heads: self.heads.iter().map(|head| head.snapshot_id).collect(),
            after_expired_from: self.after_expired_from.map(|next| next.snapshot_id),
            starts_with_bridge: self.starts_with_bridge,
            starts_inside_transaction: self.starts_inside_transaction,
            net: self.net,
            compactions: self.compactions,
            schema_id: self.schema_id,
        }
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
        !self.net && ordinal == 0 && self.starts_with_bridge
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
        let dropped = replaced_fields(&old, schema)
            .into_iter()
            .find(|field| named.contains(&field.id) && schema.field_by_id(field.old_id).is_none());
        if let Some(field) = dropped {
            return Err(Error::needs_full_reload(format_args!(
                "the column `{}` was dropped and added again since `from`",
                field.name
            )));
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

/// A resolved window that another task can take up, so that no bound is resolved twice.
pub(crate) struct DetachedWindow {
    table: LoadedTable,
    from: Option<i64>,
    heads: Vec<i64>,
    after_expired_from: Option<i64>,
    starts_with_bridge: bool,
    starts_inside_transaction: bool,
    net: bool,
    compactions: Compactions,
    schema_id: i32,
}

impl DetachedWindow {
    pub fn window(&self) -> Result<Window<'_>> {
        let Self { ref table, from, starts_with_bridge, net, compactions, schema_id, .. } = *self;
        let snapshot = |id: &i64| table.snapshot(*id).ok_or_else(|| Error::bug("a head is gone"));
        Ok(Window {
            table,
            from,
            to: self.heads.last().copied().or(from),
            heads: self.heads.iter().map(snapshot).collect::<Result<_>>()?,
            after_expired_from: self.after_expired_from.as_ref().map(snapshot).transpose()?,
            starts_with_bridge,
            starts_inside_transaction: self.starts_inside_transaction,
            net,
            compactions,
            schema_id,
        })
    }
}

fn describe(bound: &Bound, id: Option<i64>) -> String {
    match (bound, id) {
        (Bound::Snapshot(_), Some(id)) => format!("snapshot {id}"),
        (_, Some(id)) => format!("{bound}, snapshot {id}"),
        (_, None) => format!("{bound}, the empty table"),
    }
}
