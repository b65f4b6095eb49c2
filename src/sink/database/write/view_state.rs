//! What a view's aggregates and limits keep, in a table beside its replica.
//!
//! It is stored data, and can always be made again. Its *seal* is a row that names the layout of the
//! others and the position that they are of. State without the right seal is rebuilt.

use std::sync::Arc;

use arrow::array::{Int32Array, StringArray};
use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD as BASE64;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use itertools::Itertools;

use crate::feed::Cursor;
use crate::model::{Error, Result};
use crate::sink::database::connection::Connection;
use crate::sink::database::replica::{Column, ColumnValues, POSITIONS, Rows, Target, ValueKind};
use crate::view::{StateEntry, StateReader};

const COLUMNS: &str = "(part integer NOT NULL, entry text NOT NULL, content text NOT NULL, PRIMARY KEY (part, entry))";
/// No operator has this number.
const SEAL: usize = 0;
const KEYS_PER_QUERY: usize = 5000;
/// A longer key is stored as its hash, so that it fits in an index.
const LONGEST_KEY: usize = 64;

pub(super) struct StoredState<'a> {
    pub connection: &'a mut dyn Connection,
    pub table: Target,
}

/// Changes of the state in a temporary table.
pub(super) struct StagedState {
    table: Target,
    /// `None` if the view keeps nothing.
    staging: Option<String>,
    is_rebuilt: bool,
}

pub(super) fn state_table(replica: &Target) -> Target {
    let hash = blake3::hash(replica.table.as_bytes()).to_hex();
    Target::new(&replica.schema, &format!("{POSITIONS}_state_{}", &hash[..16]))
}

fn seal(layout: &str, cursor: &Cursor) -> String {
    let tables = cursor.view.iter().flat_map(|view| view.tables.iter().flatten());
    let mut ids = tables.map(|table| table.cursor.snapshot_id.unwrap_or_default());
    let view = cursor.view.iter().map(|view| format!("{} {}", view.query, view.columns)).join("");
    format!("{layout} {view} {}", ids.join(" "))
}

/// Hexadecimal, which keeps neighbours together.
fn key_text(key: &[u8]) -> String {
    if key.len() > LONGEST_KEY {
        return format!("x{}", blake3::hash(key).to_hex());
    }
    let digits = key.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

impl StoredState<'_> {
    /// Whether it has this `layout`, and is as of `cursor`.
    pub async fn is_at(&mut self, layout: &str, cursor: &Cursor) -> Result<bool> {
        if self.connection.occupants(&self.table.schema, &[&self.table.table]).await?.is_empty() {
            return Ok(false);
        }
        Ok(self.contents(SEAL, "").await? == [seal(layout, cursor)])
    }

    async fn contents(&mut self, part: usize, condition: &str) -> Result<Vec<String>> {
        let select =
            format!("SELECT content FROM {} WHERE part = {part}{condition}", self.table.sql());
        Ok(self.connection.query(&select, &[]).await?.into_iter().flatten().collect())
    }

    /// Stages `entries`, which lead to the state with this `layout` at `cursor`.
    pub async fn stage(
        self,
        mut entries: BoxStream<'static, Result<Vec<StateEntry>>>,
        (layout, cursor): (Option<&str>, &Cursor),
        is_rebuilt: bool,
    ) -> Result<StagedState> {
        let Self { connection, table } = self;
        let Some(layout) = layout else {
            return Ok(StagedState { table, staging: None, is_rebuilt });
        };
        let column = |field_id, name: &str, kind| Column { field_id, name: name.to_owned(), kind };
        let columns = [
            column(1, "part", ValueKind::Int),
            column(2, "entry", ValueKind::String),
            column(3, "content", ValueKind::String),
        ];
        let rows = |entries: Vec<(i32, String, Option<String>)>| {
            let (parts, keys, contents): (Vec<_>, Vec<_>, Vec<_>) =
                entries.into_iter().multiunzip();
            let mut rows = Rows::of_one_column(ColumnValues::new(
                &columns[0],
                Arc::new(Int32Array::from(parts)),
            ));
            rows.columns.push(ColumnValues::new(&columns[1], Arc::new(StringArray::from(keys))));
            rows.columns
                .push(ColumnValues::new(&columns[2], Arc::new(StringArray::from(contents))));
            rows
        };
        let staging = connection.create_staging(&columns.iter().collect_vec(), &[]).await?;
        connection
            .insert(&staging, rows(vec![(SEAL as i32, String::new(), Some(seal(layout, cursor)))]))
            .await?;
        while let Some(entries) = entries.try_next().await? {
            let as_text = |entry: StateEntry| {
                (
                    entry.part as i32,
                    key_text(&entry.key),
                    entry.value.map(|value| BASE64.encode(value)),
                )
            };
            connection.insert(&staging, rows(entries.into_iter().map(as_text).collect())).await?;
        }
        connection.flush().await?;
        Ok(StagedState { table, staging: Some(staging), is_rebuilt })
    }
}

#[async_trait]
impl StateReader for StoredState<'_> {
    async fn read(&mut self, part: usize, keys: Option<&[Vec<u8>]>) -> Result<Vec<Vec<u8>>> {
        let mut contents = Vec::new();
        match keys {
            None => contents = self.contents(part, "").await?,
            Some(keys) => {
                for keys in keys.chunks(KEYS_PER_QUERY) {
                    let condition = format!(
                        " AND entry IN ('{}')",
                        keys.iter().map(|key| key_text(key)).join("','")
                    );
                    contents.extend(self.contents(part, &condition).await?);
                }
            }
        }
        let damaged = |_| Error::needs_full_reload("the view's stored state is damaged");
        contents.iter().map(|content| BASE64.decode(content).map_err(damaged)).collect()
    }
}

impl StagedState {
    /// The replica is locked.
    pub async fn apply(self, connection: &mut dyn Connection) -> Result<()> {
        let table = self.table.sql();
        let mut statements = Vec::new();
        if self.is_rebuilt
            && !connection.occupants(&self.table.schema, &[&self.table.table]).await?.is_empty()
        {
            statements.push(format!("DELETE FROM {table}"));
        }
        if let Some(staging) = &self.staging {
            statements.push(match self.is_rebuilt {
                true => format!("CREATE TABLE IF NOT EXISTS {table} {COLUMNS}"),
                false => format!(
                    "DELETE FROM {table} WHERE (part, entry) IN (SELECT part, entry FROM {staging} WHERE content IS NULL)"
                ),
            });
            statements.push(format!(
                "INSERT INTO {table} SELECT part, entry, content FROM {staging} WHERE content IS NOT NULL \
                 ORDER BY part, entry ON CONFLICT (part, entry) DO UPDATE SET content = excluded.content"
            ));
        }
        for statement in statements {
            connection.execute(&statement).await?;
        }
        Ok(())
    }
}
