//! Finds the head of the branch that a feed ends at.

use crate::feed::change_feed::ChangeFeed;
use crate::model::{Bound, Error, Result, one_of};
use crate::table::LoadedTable;

/// Where the branch `to` stands.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Head {
    NoBranch,
    /// `main` has no snapshot in an empty table.
    At(Option<i64>),
}

impl Head {
    pub fn of(feed: &ChangeFeed, table: &LoadedTable) -> Result<Head> {
        let name = match &feed.to {
            Bound::Open => "main",
            Bound::Named(name) => name,
            _ => "",
        };
        if name == "main" {
            return Ok(Head::At(table.current_snapshot().map(|snapshot| snapshot.snapshot_id)));
        }
        let branches = || table.refs().filter(|(_, reference)| reference.is_branch());
        match branches().find(|(branch, _)| *branch == name) {
            Some((_, branch)) => Ok(Head::At(Some(branch.snapshot_id))),
            None if feed.poll_interval.is_none() => Ok(Head::NoBranch),
            None => Err(Error::invalid(format!(
                "only a branch can be followed, and {} is not one; {}",
                feed.to,
                one_of(name, branches().map(|(branch, _)| branch))
            ))),
        }
    }
}
