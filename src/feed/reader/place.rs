//! Where a reader stands in its table, and how that moves.

use crate::feed::change_feed::{ChangeFeed, Purpose, Reloads};
use crate::feed::cursor::{
    Cursor, another_table, check_not_ahead, check_version, is_of_table, options_in_schema,
};
use crate::model::{Bound, ChangesOptions, Error, Remedy, Result, printable};
use crate::table::LoadedTable;

/// What the caller's replica holds.
enum Replica {
    /// The table at this bound, which is yet to be resolved.
    AtBound(Bound),
    At(Cursor),
    /// Rows that the next step replaces. Their cursor still says what the options' names mean.
    Outdated(Option<Cursor>),
}

pub(super) struct Place {
    replica: Replica,
    /// The cursor after a step that an earlier reader began, and the replica may hold in part.
    pub unfinished: Option<Cursor>,
    may_reload: bool,
}

impl Place {
    pub fn at_start_of(feed: &ChangeFeed) -> Self {
        let replica = match (feed.reloads, feed.cursor.clone()) {
            (Reloads::First, cursor) => Replica::Outdated(cursor),
            (_, Some(cursor)) => Replica::At(cursor),
            (Reloads::WhenNeeded, None) if feed.from == Bound::Open => Replica::Outdated(None),
            (_, None) => Replica::AtBound(feed.from.clone()),
        };
        let unfinished = feed.unfinished.clone().filter(|_| feed.reloads != Reloads::First);
        Self { replica, unfinished, may_reload: feed.reloads != Reloads::Never }
    }

    pub fn cursor(&self) -> Option<&Cursor> {
        match &self.replica {
            Replica::At(cursor) => Some(cursor),
            Replica::AtBound(_) | Replica::Outdated(_) => None,
        }
    }

    /// What the next window starts after.
    pub fn bound(&self) -> Bound {
        match &self.replica {
            Replica::AtBound(bound) => bound.clone(),
            Replica::At(cursor) => cursor.snapshot_id.into(),
            Replica::Outdated(_) => Bound::Open,
        }
    }

    /// Whether the next step replaces the replica.
    pub fn is_reloading(&self) -> bool {
        matches!(self.replica, Replica::Outdated(_))
    }

    /// Takes `start` for what the bound meant, so that it cannot move. Returns the first cursor.
    pub fn pin(&mut self, start: &Cursor) -> Cursor {
        if matches!(self.replica, Replica::AtBound(_)) {
            self.replica = Replica::At(start.clone());
        }
        self.cursor().unwrap_or(start).clone()
    }

    pub fn advance(&mut self, cursor: Cursor) {
        self.unfinished.take_if(|next| next.snapshot_id == cursor.snapshot_id);
        self.replica = Replica::At(cursor);
    }

    /// Starts again from the empty table, if the caller can. A wrong `from` stays an error.
    pub fn start_reload(&mut self, reason: &dyn std::fmt::Display) -> bool {
        let Some(cursor) = self.cursor().filter(|_| self.may_reload) else { return false };
        tracing::warn!("reloading the whole table: {reason}");
        self.replica = Replica::Outdated(Some(cursor.clone()));
        self.unfinished = None;
        true
    }

    /// Checks that it is a place in `table`.
    pub fn check(&mut self, table: &LoadedTable) -> Result<()> {
        // A first step for another table was meant for another replica.
        self.unfinished.take_if(|next| check_version(next).is_err() || !is_of_table(next, table));
        let Some(cursor) = self.cursor() else { return Ok(()) };
        check_version(cursor)?;
        if is_of_table(cursor, table) {
            return check_not_ahead(cursor, table);
        }
        let error = another_table(cursor, table);
        let reason = format!("{}: it was dropped and created again", printable(table.name()));
        if self.start_reload(&reason) { Ok(()) } else { Err(error) }
    }

    /// Gives `table` those of the cursors' snapshots that it does not show and that can be read.
    pub async fn recall_in(&self, table: &mut LoadedTable, to: &Bound) -> Result<()> {
        let held = match &self.replica {
            Replica::At(cursor) => Some(cursor),
            Replica::Outdated(Some(cursor)) if *to == cursor.snapshot_id.into() => Some(cursor),
            Replica::Outdated(_) | Replica::AtBound(_) => None,
        };
        for cursor in held.into_iter().chain(&self.unfinished) {
            if let Some(snapshot) = cursor.snapshot_in(table) {
                table.recall(snapshot).await?;
            }
        }
        Ok(())
    }

    /// The feed's options, with the names that a schema has for the columns that they mean.
    pub fn options_in(
        &mut self,
        feed: &ChangeFeed,
        table: &LoadedTable,
        schema_id: i32,
    ) -> Result<ChangesOptions> {
        let schema = table.schema(schema_id)?;
        let translated = |cursor| options_in_schema(&feed.options, cursor, table, &schema);
        let as_unfinished = self.unfinished.as_ref().map(translated).transpose()?.flatten();
        let as_cursor = match &self.replica {
            Replica::At(cursor) => {
                Some(translated(cursor)?.ok_or_else(|| other_options(feed.purpose))?)
            }
            // Where a name has passed to another column, a reload takes that one.
            Replica::Outdated(Some(cursor)) if is_of_table(cursor, table) => {
                translated(cursor).ok().flatten()
            }
            Replica::Outdated(_) | Replica::AtBound(_) => None,
        };
        // A first step with other options was meant for another replica.
        if as_unfinished.is_none() {
            self.unfinished = None;
        }
        Ok(as_cursor.or(as_unfinished).unwrap_or_else(|| feed.options.clone()))
    }
}

fn other_options(purpose: Purpose) -> Error {
    match purpose {
        Purpose::Replica { .. } => Error::invalid(
            "the replica was synced with another key, columns or filter; \
             repeat those, or reload it to change them",
        )
        .with_remedy(Remedy::Reload),
        Purpose::EveryStep => Error::invalid(
            "the cursor was written with other options (key, updates, columns, filter, deletes, \
             dialect or events); repeat those, or start a new replica with a new cursor",
        ),
    }
}
