//! Where a replica stands: a row beside it, written in the transaction of its changes.
//!
//! It is stored data. Fields are only ever added, and a reader refuses a later version.

use std::collections::HashMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::connection::{Connection, Occupant, placeholders};
use super::replica::{POSITIONS, ReplicaSchema, Target};
use crate::feed::Cursor;
use crate::model::{ChangesOptions, Error, Result, Shape};

const VERSION: &str = "1";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Position {
    /// That of the replica's mark.
    pub id: Uuid,
    #[serde(flatten)]
    pub request: Request,
    pub cursor: Cursor,
    #[serde(rename = "layout")]
    pub schema: ReplicaSchema,
}

/// What a replica is a copy of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Request {
    /// The table's full name.
    pub source: String,
    /// What `to` named, if it may be a branch.
    pub branch: Option<String>,
    pub key: Option<Vec<String>>,
    pub ignores_identifier_fields: bool,
    pub columns: Option<Vec<String>>,
    pub filter: Option<String>,
}

impl Request {
    /// As events, a table's columns cannot clash with the feed's.
    pub fn options(&self) -> ChangesOptions {
        ChangesOptions {
            key: self.key.clone(),
            updates: self.ignores_identifier_fields.then_some(false),
            columns: self.columns.clone(),
            filter: self.filter.clone(),
            shape: Shape::Events,
            ..ChangesOptions::new()
        }
    }
}

impl Position {
    /// That of the replica `target`; `None` if the database has nothing of that name.
    pub async fn read(connection: &mut dyn Connection, target: &Target) -> Result<Option<Self>> {
        Self::read_each(connection, &[target]).await?.pop().unwrap_or(Ok(None))
    }

    /// As [`Self::read`] for each of `targets`, in two queries for each schema.
    pub async fn read_each(
        connection: &mut dyn Connection,
        targets: &[&Target],
    ) -> Result<Vec<Result<Option<Self>>>> {
        let mut found = HashMap::new();
        for (schema, targets) in targets.iter().into_group_map_by(|target| &target.schema) {
            let tables = targets.iter().map(|target| target.table.as_str()).collect_vec();
            let occupants =
                connection.occupants(schema, &[&tables[..], &[POSITIONS]].concat()).await?;
            let mut rows = HashMap::new();
            if occupants.contains_key(POSITIONS) {
                let select = format!(
                    "SELECT target, CAST(version AS text), state FROM {} WHERE target IN ({})",
                    Target::positions_in(schema).sql(),
                    placeholders(1, tables.len())
                );
                let stored = connection.query(&select, &tables).await?.into_iter().flatten();
                rows.extend(
                    stored.tuples().map(|(table, version, state)| (table, (version, state))),
                );
            }
            for target in targets {
                let position = (occupants.get(&target.table))
                    .map(|occupant| Self::parse(target, occupant, rows.get(&target.table)));
                found.insert(*target, position.transpose());
            }
        }
        Ok(targets.iter().map(|target| found[target].clone()).collect())
    }

    fn parse(target: &Target, occupant: &Occupant, row: Option<&(String, String)>) -> Result<Self> {
        let refused = |problem: &str| {
            Error::invalid(format!(
                "the database has a table `{target}` {problem}; drop it, or sync into another name"
            ))
        };
        let Occupant::Replica { id } = occupant else {
            return Err(refused("that sync did not create"));
        };
        let (version, state) = row.ok_or_else(|| refused("that has no position"))?;
        if version != VERSION {
            return Err(Error::invalid(format!(
                "the position of `{target}` has version {version}, and this release reads \
                 version {VERSION}; upgrade"
            )));
        }
        let damaged = |error| refused(&format!("whose position is damaged ({error})"));
        let position: Self = serde_json::from_str(state).map_err(damaged)?;
        if position.id != *id {
            return Err(refused("that was synced under another name"));
        }
        Ok(position)
    }

    pub async fn write(&self, connection: &mut dyn Connection, target: &Target) -> Result<()> {
        let upsert = format!(
            "INSERT INTO {} (target, version, source, snapshot_id, state) \
             VALUES ($1, {VERSION}, $2, CAST(nullif($3, '') AS bigint), $4) \
             ON CONFLICT (target) DO UPDATE SET version = excluded.version, \
             source = excluded.source, snapshot_id = excluded.snapshot_id, state = excluded.state",
            Target::positions_in(&target.schema).sql()
        );
        let snapshot_id = self.cursor.snapshot_id.map(|id| id.to_string()).unwrap_or_default();
        let state = serde_json::to_string(self)
            .map_err(|error| Error::bug(format!("a position is not JSON: {error}")))?;
        let values = [&target.table, &self.request.source, &snapshot_id, &state];
        connection.query(&upsert, &values.map(String::as_str)).await.map(drop)
    }

    /// The replicas in `schema`, without those that have been dropped or renamed.
    pub async fn read_all(
        connection: &mut dyn Connection,
        schema: &str,
    ) -> Result<Vec<(Target, Self)>> {
        let positions = Target::positions_in(schema).sql();
        let select =
            format!("SELECT target, CAST(version AS text), state FROM {positions} ORDER BY 1");
        let rows = connection.query(&select, &[]).await?;
        let tables = rows.iter().map(|row| row[0].as_str()).chain([POSITIONS]).collect_vec();
        let (occupants, mut found) = (connection.occupants(schema, &tables).await?, Vec::new());
        for (table, version, state) in rows.into_iter().flatten().tuples() {
            if let Some(occupant @ Occupant::Replica { id }) = occupants.get(&table)
                && state.contains(&id.to_string())
            {
                let target = Target::new(schema, &table);
                let position = Self::parse(&target, occupant, Some(&(version, state)))?;
                found.push((target, position));
            }
        }
        Ok(found)
    }
}
