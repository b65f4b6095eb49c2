//! Proves that triggers and the actions of foreign keys leave every replica as it should be.
//!
//! A statement's count shows none of their work. So the changed keys are read back, and the
//! database's own count of written rows shows what happened to the others, in any replica.

use std::collections::HashMap;

use itertools::Itertools;

use super::staged::{PLACE, Staged};
use crate::model::{Error, Result};
use crate::sink::database::connection::{Action, Connection, ForeignKey, Occupant, RowWrites};
use crate::sink::database::position::Position;
use crate::sink::database::replica::{Refusal, Target, quoted};

pub(super) struct Guard<'a> {
    pub all: &'a [&'a Staged],
    pub keys: &'a [ForeignKey],
}

/// Whether `key` may act on the rows that refer to those which `parent` removes or changes.
fn may_act(key: &ForeignKey, parent: &Staged) -> bool {
    key.parent == parent.target
        && parent.removed > 0
        && (key.on_delete.writes() || passes_on_updates(key, parent))
}

/// A replica's own key is never updated.
fn passes_on_updates(key: &ForeignKey, parent: &Staged) -> bool {
    let is_value = |name: &String| parent.schema.values().iter().any(|column| column.name == *name);
    key.on_update.writes() && parent.has_updates() && key.parent_columns.iter().any(is_value)
}

impl Guard<'_> {
    /// Whether the statements may do more, or less, than they say.
    pub fn is_needed(&self) -> bool {
        self.all.iter().any(|staged| {
            !staged.attachments.triggers.is_empty()
                || self.keys.iter().any(|key| may_act(key, staged))
        })
    }

    fn staged(&self, target: &Target) -> Option<&Staged> {
        self.all.iter().copied().find(|staged| staged.target == *target)
    }

    /// Fails if a foreign key to `parent` would change rows that must stay. Nothing is written yet.
    pub async fn check_actions(
        &self,
        connection: &mut dyn Connection,
        parent: &Staged,
    ) -> Result<()> {
        for key in self.keys.iter().filter(|key| may_act(key, parent)) {
            let of_t = |names: &[String]| {
                names.iter().map(|name| format!("t.{}", quoted(name))).join(", ")
            };
            let (table, referenced) = (&parent.table, of_t(&key.parent_columns));
            let is_synced = key.parent_columns.iter().all(|name| parent.schema.has_column(name));
            let is_same = key
                .parent_columns
                .iter()
                .map(|name| format!("a.{0} = t.{0}", quoted(name)))
                .join(" AND ");
            let hit = format!("{table} t WHERE {}", parent.is_hit());
            let referring = |parents: String| {
                format!(
                    "{} t WHERE ({}) IN (SELECT {referenced} FROM {parents})",
                    key.child.sql(),
                    of_t(&key.columns)
                )
            };
            if !parent.schema.has_key() && is_synced {
                let comes_back = format!(
                    "EXISTS (SELECT 1 FROM {} a WHERE a.{PLACE} > 0 AND {is_same})",
                    parent.staging
                );
                if connection.count(&referring(format!("{hit} AND {comes_back}"))).await? > 0 {
                    return Err(Error::destination(format!(
                        "without a key, a changed row is deleted and inserted, on which {key} would act; \
                         give the replica a key, or the foreign key no ON DELETE action"
                    )));
                }
            }
            // The rows that a cascade deletes are counted afterwards.
            let sets_columns = key.on_delete == Action::Set || passes_on_updates(key, parent);
            if !sets_columns || !is_of_synced_columns(connection, key).await? {
                continue;
            }
            let stays = parent
                .is_added("t", &if is_synced { format!("AND {is_same}") } else { String::new() });
            let orphans = referring(format!("{hit} AND NOT {stays}"));
            let changed_too = match self.staged(&key.child) {
                Some(child) => {
                    connection.count(&format!("{orphans} AND {}", child.is_hit())).await?
                }
                None => 0,
            };
            if connection.count(&orphans).await? > changed_too {
                return Err(blame_key(key));
            }
        }
        Ok(())
    }

    /// Fails unless the additions are in the replica as they are, and the removed keys are not.
    pub async fn check_changed_keys(
        &self,
        connection: &mut dyn Connection,
        staged: &Staged,
    ) -> Result<()> {
        let Staged { table, staging, .. } = staged;
        let is_there =
            format!("EXISTS (SELECT 1 FROM {table} t WHERE {})", staged.same_row("t", "a"));
        let mut wrong = 0;
        if staged.added > 0 {
            wrong += connection
                .count(&format!("{staging} a WHERE a.{PLACE} > 0 AND NOT {is_there}"))
                .await?;
        }
        if staged.removed > 0 && staged.schema.has_key() {
            wrong += connection.count(&format!("{table} t WHERE {}", staged.is_gone())).await?;
        }
        if wrong == 0 {
            return Ok(());
        }
        staged.refuse_twins(connection).await?;
        Err(self.blame(&staged.target))
    }

    /// Fails unless each replica was written as `expected`, or not at all, since the totals `before`.
    pub async fn check_other_rows(
        &self,
        connection: &mut dyn Connection,
        before: Option<HashMap<Target, RowWrites>>,
        expected: &HashMap<&Target, RowWrites>,
    ) -> Result<()> {
        let Some((before, after)) = before.zip(connection.row_writes().await?) else {
            return Err(Error::destination(
                "without `track_counts`, PostgreSQL does not show what triggers and foreign keys do to \
                 replicas; turn that setting on",
            ));
        };
        for target in after.keys().chain(expected.keys().copied()).unique().sorted() {
            let [before, after] =
                [&before, &after].map(|totals| totals.get(target).copied().unwrap_or_default());
            let expected = expected.get(target).copied().unwrap_or_default();
            if after.growth - before.growth != expected.growth {
                if let Some(staged) = self.staged(target) {
                    staged.refuse_twins(connection).await?;
                }
                return Err(self.blame(target));
            }
            // A trigger may well update the columns that the user added. But an action may also
            // reach a replica by way of one of the user's tables.
            if after.updates - before.updates > expected.updates {
                for key in self
                    .keys
                    .iter()
                    .filter(|key| key.child == *target && key.on_delete == Action::Set)
                {
                    if !is_replica(connection, &key.parent).await?
                        && is_of_synced_columns(connection, key).await?
                    {
                        return Err(blame_key(key));
                    }
                }
            }
        }
        Ok(())
    }

    fn blame(&self, target: &Target) -> Error {
        let acts = |key: &&ForeignKey| match self.staged(&key.parent) {
            Some(parent) => key.child == *target && may_act(key, parent),
            None => key.child == *target && key.on_delete.writes(),
        };
        let key =
            self.keys.iter().filter(acts).max_by_key(|key| self.staged(&key.parent).is_some());
        let with_triggers =
            self.all.iter().filter(|staged| !staged.attachments.triggers.is_empty());
        match (key, with_triggers.max_by_key(|staged| staged.target == *target)) {
            (Some(key), None) => blame_key(key),
            (None, Some(staged)) if staged.target == *target => staged.blame_triggers(),
            (key, suspect) => {
                let triggers = suspect.map(|staged| {
                    format!(
                        "a trigger of `{}` (`{}`)",
                        staged.target,
                        staged.attachments.triggers.join("`, `")
                    )
                });
                let suspects = key.map(ToString::to_string).into_iter().chain(triggers);
                let suspects = suspects.pad_using(1, |_| "a trigger".to_owned()).join(", or ");
                Refusal::Other
                    .error(format!("{suspects} would leave `{target}` unequal to its table"))
            }
        }
    }
}

async fn is_replica(connection: &mut dyn Connection, target: &Target) -> Result<bool> {
    let mut found = connection.occupants(&target.schema, &[&target.table]).await?;
    Ok(matches!(found.remove(&target.table), Some(Occupant::Replica { .. })))
}

/// Whether the child is a replica, and the columns are not just the user's own.
async fn is_of_synced_columns(connection: &mut dyn Connection, key: &ForeignKey) -> Result<bool> {
    if !is_replica(connection, &key.child).await? {
        return Ok(false);
    }
    // A replica that was renamed has no position, and follows no table.
    let position =
        Position::read_each(connection, &[&key.child]).await?.pop().and_then(Result::ok).flatten();
    Ok(position
        .is_some_and(|position| key.columns.iter().any(|name| position.schema.has_column(name))))
}

fn blame_key(key: &ForeignKey) -> Error {
    Refusal::Other.error(format!(
        "{key} would delete or change rows that the table of `{}` still has; repair that table, \
         and sync both in one run",
        key.child
    ))
}
