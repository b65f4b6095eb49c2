//! Applies the staged changes of several replicas as one, so that only the result need meet their
//! constraints: first all deletes, then all updates, and then all inserts.

use std::collections::HashMap;

use itertools::{Itertools, izip};

use super::guard::Guard;
use super::staged::Staged;
use super::unique::{Detour, Room, make_room};
use crate::model::{Error, Result};
use crate::sink::database::connection::{Connection, ForeignKey, RowWrites};
use crate::sink::database::replica::{Refusal, Target};

const SAVEPOINT: &str = "_iceberg_changes";

/// An error, and the task that it is due to if that is known.
pub(super) type Blamed = (Option<usize>, Error);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Delete,
    Update,
    /// Where a foreign key acts at once, the rows that refer to a row must first let go of it.
    LateDelete,
    Insert,
}

/// What the statements say that they did to one replica.
#[derive(Clone, Copy, Default)]
struct Counts {
    deleted: u64,
    updated: u64,
    inserted: u64,
    /// The updates of a detour.
    parked: u64,
}

struct Outcome {
    counts: Vec<Counts>,
    /// The totals before the statements, if they are guarded.
    writes_before: Option<HashMap<Target, RowWrites>>,
}

struct Merge<'a> {
    all: &'a [&'a Staged],
    keys: &'a [ForeignKey],
    is_guarded: bool,
}

pub(super) async fn merge(connection: &mut dyn Connection, all: &[Staged]) -> Result<(), Blamed> {
    let all = all.iter().filter(|staged| !staged.is_empty()).collect_vec();
    if all.is_empty() {
        return Ok(());
    }
    let only = all.iter().exactly_one().ok().map(|staged| staged.task);
    let of_all = |error| (only, error);
    let mut keys = Vec::new();
    if all.iter().any(|staged| staged.attachments.may_have_foreign_keys) {
        keys = connection.foreign_keys().await.map_err(of_all)?;
    }
    let guard = Guard { all: &all, keys: &keys };
    let is_guarded = guard.is_needed();
    let merge = Merge { all: &all, keys: &keys, is_guarded };

    let mut hits = Vec::new();
    for staged in merge.all.iter().filter(|_| is_guarded) {
        hits.push(count_hits(connection, staged).await.map_err(blamed_on(staged))?);
        guard.check_actions(connection, staged).await.map_err(blamed_on(staged))?;
    }
    let outcome = match merge.attempt(connection, None).await {
        Err(error) if Refusal::of(&error) == Some(Refusal::Duplicate) => merge
            .go_round(connection, error)
            .await
            .map_err(|(task, error)| (task.or(only), error))?,
        outcome => {
            outcome.map_err(of_all)?.ok_or_else(|| of_all(Error::bug("nothing was tried")))?
        }
    };
    if is_guarded || !merge.keys.is_empty() {
        connection.run_deferred().await.map_err(of_all)?;
    }
    if !is_guarded {
        for (staged, counts) in merge.all.iter().zip(outcome.counts) {
            check_counts(connection, staged, counts).await.map_err(blamed_on(staged))?;
        }
        return Ok(());
    }
    let mut expected = HashMap::new();
    for (staged, counts, hits) in izip!(merge.all, outcome.counts, hits) {
        guard.check_changed_keys(connection, staged).await.map_err(blamed_on(staged))?;
        let growth = staged.added as i64 - hits as i64;
        expected.insert(
            &staged.target,
            RowWrites { growth, updates: (counts.updated + counts.parked) as i64 },
        );
    }
    guard.check_other_rows(connection, outcome.writes_before, &expected).await.map_err(of_all)
}

fn blamed_on(staged: &Staged) -> impl Fn(Error) -> Blamed + use<> {
    let task = staged.task;
    move |error| (Some(task), error)
}

impl Merge<'_> {
    /// Tries each way past a unique index, once no key is a duplicate.
    async fn go_round(
        &self,
        connection: &mut dyn Connection,
        refusal: Error,
    ) -> Result<Outcome, Blamed> {
        let undo = format!("ROLLBACK TO {SAVEPOINT}; RELEASE {SAVEPOINT}");
        connection.execute(&undo).await.map_err(|error| (None, error))?;
        for staged in self.all {
            count_hits(connection, staged).await.map_err(blamed_on(staged))?;
            staged.refuse_twins(connection).await.map_err(blamed_on(staged))?;
            staged.refuse_held_keys(connection).await.map_err(blamed_on(staged))?;
        }
        let mut past_the_index = None;
        for detour in Detour::IN_TURN {
            match self.attempt(connection, Some(detour)).await {
                Ok(Some(outcome)) => return Ok(outcome),
                Ok(None) => {}
                Err(error @ Error::Destination(_)) => past_the_index = Some(error),
                Err(error) => return Err((None, error)),
            }
            connection.execute(&undo).await.map_err(|error| (None, error))?;
        }
        let is_stuck =
            self.all.iter().any(|staged| staged.has_updates() && !staged.dialect.acts_at_once);
        let remedy = "if rows only swap these values, make that a DEFERRABLE constraint";
        let stuck = is_stuck.then(|| Refusal::Duplicate.error(format!("{refusal}; {remedy}")));
        Err((None, past_the_index.or(stuck).unwrap_or(refusal)))
    }

    /// Runs the statements under a savepoint, which is left open.
    /// `None` if the detour is not open to these replicas.
    async fn attempt(
        &self,
        connection: &mut dyn Connection,
        detour: Option<Detour>,
    ) -> Result<Option<Outcome>> {
        connection.execute(&format!("SAVEPOINT {SAVEPOINT}")).await?;
        let writes_before = if self.is_guarded { connection.row_writes().await? } else { None };
        let mut rooms = self.all.iter().map(|_| Room::default()).collect_vec();
        if let Some(detour) = detour {
            for (staged, room) in self.all.iter().zip(&mut rooms) {
                match make_room(connection, staged, self.keys, (detour, self.deletes_late(staged)))
                    .await
                {
                    Ok(made) => *room = made,
                    // Another constraint forbids the values on the way.
                    Err(Error::Destination(_)) => return Ok(None),
                    Err(error) => return Err(error),
                }
            }
            if !rooms.iter().any(Room::is_made) {
                return Ok(None);
            }
        }

        let mut planned = Vec::new();
        for (at, (staged, room)) in self.all.iter().zip(&rooms).enumerate() {
            let moved = room.reinsertion.as_ref();
            let delete = if self.deletes_late(staged) { Phase::LateDelete } else { Phase::Delete };
            let statements = [
                (delete, staged.delete()),
                (Phase::Delete, moved.map(|moved| moved.delete.clone())),
                (Phase::Update, staged.update(moved.map(|moved| moved.rows.as_str()))),
                (Phase::Insert, moved.map(|moved| moved.insert.clone())),
                (Phase::Insert, staged.insert()),
            ];
            planned.extend(
                statements.into_iter().filter_map(|(phase, text)| Some(((phase, at), text?))),
            );
        }
        planned.sort_by_key(|(place, _)| *place);
        let (places, statements): (Vec<_>, Vec<_>) = planned.into_iter().unzip();
        let is_tied = |key: &ForeignKey| self.all.iter().any(|staged| staged.target == key.parent);
        let changed = connection.execute_all(&statements, self.keys.iter().any(is_tied)).await?;

        let mut counts = rooms
            .iter()
            .map(|room| Counts { parked: room.updates, ..Counts::default() })
            .collect_vec();
        for ((phase, at), changed) in places.into_iter().zip(changed) {
            match phase {
                Phase::Delete | Phase::LateDelete => counts[at].deleted += changed,
                Phase::Update => counts[at].updated += changed,
                Phase::Insert => counts[at].inserted += changed,
            }
        }
        Ok(Some(Outcome { counts, writes_before }))
    }

    fn deletes_late(&self, staged: &Staged) -> bool {
        staged.dialect.acts_at_once
            && self.keys.iter().any(|key| key.parent == staged.target && key.on_delete.writes())
    }
}

/// How many rows of the replica the removals mean, before it is written.
async fn count_hits(connection: &mut dyn Connection, staged: &Staged) -> Result<u64> {
    if staged.removed == 0 {
        return Ok(0);
    }
    let hits = connection.count(&format!("{} t WHERE {}", staged.table, staged.is_hit())).await?;
    check_hits(staged, hits).map(|()| hits)
}

fn check_hits(staged: &Staged, hits: u64) -> Result<()> {
    if hits == staged.removed || staged.has_bare_keys {
        return Ok(());
    }
    let problem = format!(
        "the replica lacks {} of the rows to remove, so something else has changed it",
        staged.removed.saturating_sub(hits)
    );
    Err(Error::NeedsFullReload(problem.into()))
}

async fn check_counts(
    connection: &mut dyn Connection,
    staged: &Staged,
    counts: Counts,
) -> Result<()> {
    check_hits(staged, counts.deleted + counts.updated)?;
    if counts.updated + counts.inserted == staged.added {
        return Ok(());
    }
    staged.refuse_twins(connection).await?;
    let problem = "the replica did not take the rows to add, so something else has changed it";
    Err(Error::NeedsFullReload(problem.to_owned().into()))
}
