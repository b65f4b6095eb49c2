//! Where a replica stands: a row beside it, written in the transaction of its changes.
//!
//! It is stored data. Fields are only ever added, and a reader refuses a later version.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::engine::{Engine, Occupant};
use super::layout::Layout;
use super::target::Target;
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
    pub layout: Layout,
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
    pub async fn read(engine: &mut dyn Engine, target: &Target) -> Result<Option<Self>> {
        let refused = |problem: &str| {
            Error::invalid(format!(
                "the database has a table `{target}` {problem}; drop it, or sync into another name"
            ))
        };
        let id = match engine.occupant(target).await? {
            Occupant::Nothing => return Ok(None),
            Occupant::Other => return Err(refused("that sync did not create")),
            Occupant::Replica { id } => id,
        };
        let (positions, mut rows) = (Target::positions_in(&target.schema), Vec::new());
        if engine.occupant(&positions).await? != Occupant::Nothing {
            let select = format!(
                "SELECT CAST(version AS text), state FROM {} WHERE target = $1",
                positions.sql()
            );
            rows = engine.query(&select, &[&target.table]).await?;
        }
        let Some([version, state]) = rows.first().map(Vec::as_slice) else {
            return Err(refused("that has no position"));
        };
        if version != VERSION {
            return Err(Error::invalid(format!(
                "the position of `{target}` has version {version}, and this release reads \
                 version {VERSION}; upgrade"
            )));
        }
        let damaged = |error| refused(&format!("whose position is damaged ({error})"));
        let position: Self = serde_json::from_str(state).map_err(damaged)?;
        if position.id != id {
            return Err(refused("that was synced under another name"));
        }
        Ok(Some(position))
    }

    pub async fn write(&self, engine: &mut dyn Engine, target: &Target) -> Result<()> {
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
        engine.query(&upsert, &values.map(String::as_str)).await.map(drop)
    }

    /// The replicas of a database, without those that have been dropped or renamed.
    pub async fn read_all(engine: &mut dyn Engine) -> Result<Vec<(Target, Self)>> {
        let mut found = Vec::new();
        for schema in engine.schemas_with_positions().await? {
            let positions = Target::positions_in(&schema).sql();
            let select = format!("SELECT target, state FROM {positions} ORDER BY 1");
            for (table, state) in engine.query(&select, &[]).await?.into_iter().flatten().tuples() {
                let target = Target { schema: schema.clone(), table };
                if let Occupant::Replica { id } = engine.occupant(&target).await?
                    && state.contains(&id.to_string())
                    && let Some(position) = Self::read(engine, &target).await?
                {
                    found.push((target, position));
                }
            }
        }
        Ok(found)
    }
}
