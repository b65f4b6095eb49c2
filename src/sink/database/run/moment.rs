//! Finds versions that several tables all had at one moment.
//!
//! No catalog loads several tables at once, so all are loaded in passes. If two passes agree, each
//! table stood still between them. If just one table changes over three passes, the others stood
//! still around its second load. Neither needs a clock. Only where writers never rest that long do
//! the times of their commits decide.

use datafusion::execution::SessionState;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use itertools::{Itertools, izip};

use crate::catalog::TableSource;
use crate::model::{Bound, Error, Result, one_of};
use crate::table::LoadedTable;

pub(super) const LOADS_AT_ONCE: usize = 16;
const MOST_PASSES: usize = 8;

/// All that decides what a replica must hold.
#[derive(Clone, PartialEq)]
pub(super) struct Version {
    uuid: Option<String>,
    schema_id: i32,
    /// Of the branch `to`, or of `main` if that is no branch.
    head: Option<i64>,
}

/// A table as of a moment.
#[derive(Clone)]
pub(super) struct Pinned {
    pub table: LoadedTable,
    /// The commit that it was at, if that is not its head.
    pub earlier_head: Option<i64>,
}

/// The head of `to`, if that is a branch.
fn branch_head(table: &LoadedTable, to: &Bound) -> Option<Option<i64>> {
    match to {
        Bound::Named(name) if name != "main" => {
            let branch = table.refs().find(|(branch, to)| branch == name && to.is_branch());
            branch.map(|(_, branch)| Some(branch.snapshot_id))
        }
        Bound::Named(_) | Bound::Open => Some(table.metadata.current_snapshot_id),
        _ => None,
    }
}

pub(super) fn check_followable(
    source: &TableSource,
    table: &LoadedTable,
    to: &Bound,
) -> Result<()> {
    if source.is_frozen() {
        return Err(Error::invalid(
            "one version of a table cannot be followed; name its folder, or use its catalog",
        ));
    }
    if branch_head(table, to).is_some() {
        return Ok(());
    }
    let branches = table.refs().filter(|(_, to)| to.is_branch()).map(|(name, _)| name);
    let name = if let Bound::Named(name) = to { name } else { "" };
    Err(Error::invalid(format!(
        "only a branch can be followed, and {to} is not one; {}",
        one_of(name, branches)
    )))
}

impl Version {
    pub fn of(table: &LoadedTable, to: &Bound) -> Self {
        Version {
            uuid: table.uuid().map(str::to_owned),
            schema_id: table.current_schema_id(),
            head: branch_head(table, to).unwrap_or(table.metadata.current_snapshot_id),
        }
    }
}

impl Pinned {
    pub fn at_head(table: LoadedTable) -> Self {
        Pinned { table, earlier_head: None }
    }

    pub fn version(&self, to: &Bound) -> Version {
        let version = Version::of(&self.table, to);
        Version { head: self.earlier_head.or(version.head), ..version }
    }
}

/// The error comes with the place of its table.
pub(super) async fn at_one_moment(
    state: &SessionState,
    tables: &[(TableSource, Bound)],
) -> Result<Vec<Pinned>, (usize, Error)> {
    let load_all = || {
        let loads = tables.iter().enumerate().map(|(at, (source, _))| {
            async move { source.load(state).await.map_err(|error| (at, error)) }.boxed()
        });
        stream::iter(loads.collect_vec()).buffered(LOADS_AT_ONCE).try_collect::<Vec<_>>()
    };
    let changed = |one: &[LoadedTable], other: &[LoadedTable]| {
        let differs = |at: &usize| {
            Version::of(&one[*at], &tables[*at].1) != Version::of(&other[*at], &tables[*at].1)
        };
        (0..tables.len()).filter(differs).collect_vec()
    };
    let at_heads = |loaded: Vec<LoadedTable>| loaded.into_iter().map(Pinned::at_head).collect();
    let (mut last, mut changed_before) = (load_all().await?, Vec::new());
    if tables.len() == 1 {
        return Ok(at_heads(last));
    }
    for _ in 2..MOST_PASSES {
        let next = load_all().await?;
        let changed_now = changed(&last, &next);
        if changed_now.is_empty() || (changed_now.len() == 1 && changed_now == changed_before) {
            return Ok(at_heads(last));
        }
        (last, changed_before) = (next, changed_now);
    }

    // Whatever was committed before the newest commit of one pass shows in the next.
    let moment = last.iter().map(LoadedTable::last_updated_ms).max().unwrap_or_default();
    let (next, mut pinned) = (load_all().await?, Vec::new());
    for (at, earlier, later) in izip!(0.., last, next) {
        pinned
            .push(as_of(moment, earlier, later, &tables[at].1).await.map_err(|error| (at, error))?);
    }
    Ok(pinned)
}

/// The table at `moment`, which is not before the version `earlier` nor after that of `later`.
async fn as_of(
    moment: i64,
    earlier: LoadedTable,
    later: LoadedTable,
    to: &Bound,
) -> Result<Pinned> {
    let (Some(from), Some(head)) = (branch_head(&earlier, to), branch_head(&later, to)) else {
        return Ok(Pinned::at_head(earlier));
    };
    if later.last_updated_ms() <= moment {
        return Ok(Pinned::at_head(later));
    }
    let goes_on = earlier.uuid() == later.uuid()
        && from.is_none_or(|from| later.lineage(head).any(|snapshot| snapshot.snapshot_id == from));
    let commits = if goes_on { later.commits(from, head).await? } else { Vec::new() };
    let by_then = commits.iter().take_while(|commit| commit.timestamp_ms <= moment).last();
    Ok(match by_then.map(|commit| commit.snapshot_id) {
        Some(id) => Pinned { table: later, earlier_head: Some(id) },
        None => Pinned::at_head(earlier),
    })
}
