//! Chooses the window to read next, from where a reader stands and where its branch does.

use super::head::Head;
use super::open_window::{Destination, OpenWindow, WindowOpener};
use super::place::Place;
use super::schema_changes::{changes_since, check_accepted};
use crate::feed::change_feed::{ChangeFeed, Purpose};
use crate::feed::cursor::{Cursor, check_not_ahead};
use crate::model::{Bound, ChangesOptions, Error, Result};
use crate::request::{Bounds, Window};
use crate::table::LoadedTable;

/// Whether the metadata alone shows that there is nothing to read.
pub(super) fn is_up_to_date(feed: &ChangeFeed, place: &Place, table: &LoadedTable) -> Result<bool> {
    let head = Head::of(feed, table)?;
    let is_at_head = place.cursor().is_some_and(|cursor| Head::At(cursor.snapshot_id) == head);
    Ok(is_at_head
        && place.unfinished.is_none()
        && !lacks_schema(feed, place, table.current_schema_id()))
}

/// Whether a replica needs a step for this schema alone.
pub(super) fn lacks_schema(feed: &ChangeFeed, place: &Place, schema_id: i32) -> bool {
    feed.purpose != Purpose::EveryStep
        && place.cursor().is_some_and(|cursor| cursor.schema_id != schema_id)
}

pub(super) async fn next_window(opener: WindowOpener<'_>, place: &mut Place) -> Result<OpenWindow> {
    let WindowOpener { feed, table, .. } = opener;
    let head = Head::of(feed, table)?;
    let bounds = Bounds {
        from: place.bound(),
        to: if head == Head::At(None) { Bound::Open } else { feed.to.clone() },
        // From a cursor, a branch that stands before it was rolled back.
        may_rewind: place.cursor().is_some() && head != Head::NoBranch,
    };
    let schema_id = match (feed.purpose, head) {
        (Purpose::Replica { schema_id: Some(id) }, _) => id,
        (_, Head::At(_)) => table.current_schema_id(),
        (_, Head::NoBranch) => {
            let only_to = Bounds { from: Bound::Open, ..bounds.clone() };
            Window::resolve(table, &only_to, &feed.options.clone().with_net(true)).await?.schema_id
        }
    };
    let mut options = place.options_in(feed, table, schema_id)?;
    options.net |= place.is_reloading();
    if feed.purpose != Purpose::EveryStep {
        return opener.open_for_replica(place.cursor(), bounds, &options, schema_id).await;
    }
    let window = opener.open(place.cursor(), bounds.clone(), options.clone(), None).await?;
    let Some(head) = head_to_finish(opener, place, &window)? else { return Ok(window) };
    // The replica may hold any part of that step, so only its head is a known state. A step short
    // of that would take its place as the unfinished one.
    drop(window);
    let detour = Bounds { to: head.into(), may_rewind: true, ..bounds };
    let options = ChangesOptions { net: true, ..options };
    let window = opener.open(place.cursor(), detour, options, Some(schema_id)).await?;
    Ok(OpenWindow { destination: Destination::UnfinishedStep, ..window })
}

/// The head of the unfinished step, if `window` does not start by going there and must.
fn head_to_finish(
    WindowOpener { feed, table, .. }: WindowOpener<'_>,
    place: &mut Place,
    window: &OpenWindow,
) -> Result<Option<i64>> {
    let plan = &window.part.plan;
    // With no cursor, that step began at the empty table, and a `from` or a reload overrules it.
    let is_overruled = place.cursor().is_none() && (plan.from.is_some() || place.is_reloading());
    place.unfinished.take_if(|next| {
        is_overruled || next.snapshot_id.is_none() || next.snapshot_id == plan.from
    });
    let Some(next @ Cursor { snapshot_id: Some(head), .. }) = &place.unfinished else {
        return Ok(None);
    };
    check_not_ahead(next, table)?;
    let changes = changes_since(next, table, &window.bound, &feed.options, feed.accepted_schema)?;
    check_accepted(&changes, next, table, &window.bound, feed.accepted_schema)?;
    if plan.steps.first().is_some_and(|step| step.head == *head) {
        return Ok(None);
    }
    if table.snapshot(*head).is_none() {
        return Err(Error::needs_full_reload(format!(
            "the step to snapshot {head} was begun and not finished, and has expired"
        )));
    }
    Ok(Some(*head))
}
