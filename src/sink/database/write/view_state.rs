//! What a view's aggregates and limits keep, in a table beside its replica.
//!
//! It is stored data, and can always be made again. Its *seal* is a row that names the layout of the
//! others, the position that they are of and how many steps its journal has. State without the right seal is rebuilt.

use std::sync::Arc;

use arrow::array::{Int32Array, StringArray};
use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD as BASE64;
use foldhash::{HashMap, HashSet};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use itertools::Itertools;

use super::view_journal::{Journal, JournalStep};
use crate::feed::Cursor;
use crate::model::Result;
use crate::sink::database::connection::{Connection, TextRow};
use crate::sink::database::replica::{Column, ColumnValues, POSITIONS, Rows, Target, ValueKind};
use crate::view::{StateEntry, StateReader, damaged};

const COLUMNS: &str = "(part integer NOT NULL, entry text NOT NULL, content text NOT NULL, PRIMARY KEY (part, entry))";
/// The part of the seal, whose entry is empty, and of the journal's steps. No operator has this number.
const OWN_PART: usize = 0;
const KEYS_PER_QUERY: usize = 5000;
/// A longer key is stored as its hash, so that it fits in an index.
const LONGEST_KEY: usize = 64;

pub(super) struct StoredState<'a> {
    connection: &'a mut dyn Connection,
    table: Target,
    /// `None` unless the state is as of the step's start.
    journal: Option<Journal>,
}

/// What a step writes to the state.
pub(super) struct StagedState {
    table: Target,
    write: Write,
}

enum Write {
    /// The view keeps nothing.
    Nothing,
    /// The entries and contents of the seal and of one more step of the journal.
    Journal(Vec<[String; 2]>),
    /// The seal and all changes, those of the journal too, are in a temporary table.
    Changes { staging: String, is_rebuilt: bool },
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

impl<'a> StoredState<'a> {
    /// Its contents count if it has the layout of `wanted`, and is as of that cursor.
    pub async fn open(
        connection: &'a mut dyn Connection,
        table: Target,
        wanted: Option<(&str, &Cursor)>,
    ) -> Result<Self> {
        let mut state = Self { connection, table, journal: None };
        let Some((layout, cursor)) = wanted else { return Ok(state) };
        if !exists(state.connection, &state.table).await? {
            return Ok(state);
        }
        let own = state.select("content", OWN_PART, " ORDER BY entry").await?.concat();
        if let Some((found, steps)) = own.split_first()
            && *found == format!("{} {}", seal(layout, cursor), steps.len())
        {
            let steps = steps.iter().map(|step| BASE64.decode(step).ok()).collect::<Option<_>>();
            state.journal = steps.and_then(Journal::new);
        }
        Ok(state)
    }

    pub fn is_kept(&self) -> bool {
        self.journal.is_some()
    }

    async fn select(&mut self, columns: &str, part: usize, rest: &str) -> Result<Vec<TextRow>> {
        let table = self.table.sql();
        self.connection
            .query(&format!("SELECT {columns} FROM {table} WHERE part = {part}{rest}"), &[])
            .await
    }

    /// Stages `entries`, which lead to the state with this `layout` at `cursor`.
    pub async fn stage(
        self,
        mut entries: BoxStream<'static, Result<Vec<StateEntry>>>,
        (layout, cursor): (Option<&str>, &Cursor),
    ) -> Result<StagedState> {
        let (is_rebuilt, Self { connection, table, journal }) = (!self.is_kept(), self);
        let Some(layout) = layout else { return Ok(StagedState { table, write: Write::Nothing }) };
        let seal = |steps: usize| format!("{} {steps}", seal(layout, cursor));
        let (mut journal, mut step) = (journal.unwrap_or_default(), JournalStep::default());
        while !is_rebuilt && !journal.is_too_full_for(&step) {
            match entries.try_next().await? {
                Some(entries) => entries.iter().for_each(|entry| step.add(entry)),
                None if step.is_empty() || journal.takes(&step) => {
                    let steps = journal.steps() + usize::from(!step.is_empty());
                    let mut rows = vec![[String::new(), seal(steps)]];
                    if !step.is_empty() {
                        rows.push([format!("{steps:02}"), BASE64.encode(step.into_bytes())]);
                    }
                    return Ok(StagedState { table, write: Write::Journal(rows) });
                }
                None => break,
            }
        }
        journal.push(step);

        let staging = connection.create_staging(&staged_columns().each_ref(), &[]).await?;
        connection.insert(&staging, staged_rows([(OWN_PART, &[][..], Some(seal(0)))])).await?;
        let text = |value: Option<&[u8]>| value.map(|value| BASE64.encode(value));
        let mut waiting = journal.latest();
        while let Some(entries) = entries.try_next().await? {
            for StateEntry { part, key, .. } in &entries {
                waiting.get_mut(part).map(|changes| changes.remove(&key[..]));
            }
            let rows = entries
                .iter()
                .map(|entry| (entry.part, &entry.key[..], text(entry.value.as_deref())));
            connection.insert(&staging, staged_rows(rows)).await?;
        }
        for (part, changes) in waiting {
            for changes in changes.into_iter().collect_vec().chunks(KEYS_PER_QUERY) {
                let rows = changes.iter().map(|(key, value)| (part, *key, text(*value)));
                connection.insert(&staging, staged_rows(rows)).await?;
            }
        }
        connection.flush().await?;
        Ok(StagedState { table, write: Write::Changes { staging, is_rebuilt } })
    }
}

async fn exists(connection: &mut dyn Connection, table: &Target) -> Result<bool> {
    Ok(!connection.occupants(&table.schema, &[&table.table]).await?.is_empty())
}

fn staged_columns() -> [Column; 3] {
    let column = |field_id, name: &str, kind| Column { field_id, name: name.to_owned(), kind };
    [
        column(1, "part", ValueKind::Int),
        column(2, "entry", ValueKind::String),
        column(3, "content", ValueKind::String),
    ]
}

/// For each entry its part, its key and its content.
fn staged_rows<'k>(entries: impl IntoIterator<Item = (usize, &'k [u8], Option<String>)>) -> Rows {
    let entries =
        entries.into_iter().map(|(part, key, content)| (part as i32, key_text(key), content));
    let (parts, keys, contents): (Vec<_>, Vec<_>, Vec<_>) = entries.multiunzip();
    let [part, entry, content] = &staged_columns();
    let mut rows = Rows::of_one_column(ColumnValues::new(part, Arc::new(Int32Array::from(parts))));
    rows.columns.push(ColumnValues::new(entry, Arc::new(StringArray::from(keys))));
    rows.columns.push(ColumnValues::new(content, Arc::new(StringArray::from(contents))));
    rows
}

#[async_trait]
impl StateReader for StoredState<'_> {
    async fn read(&mut self, part: usize, keys: Option<&[Vec<u8>]>) -> Result<Vec<Vec<u8>>> {
        let wanted: Option<HashSet<&[u8]>> =
            keys.map(|keys| keys.iter().map(Vec::as_slice).collect());
        let changes = self.journal.iter().flat_map(Journal::changes).filter(|((own, key), _)| {
            *own == part && wanted.as_ref().is_none_or(|wanted| wanted.contains(key))
        });
        let changed: HashMap<_, _> = changes.map(|((_, key), value)| (key, value)).collect();
        let mut values = changed.values().flatten().map(|value| value.to_vec()).collect_vec();
        let mut contents = Vec::new();
        if let Some(keys) = keys {
            let others = keys.iter().filter(|key| !changed.contains_key(&key[..]));
            for keys in others.map(|key| key_text(key)).collect_vec().chunks(KEYS_PER_QUERY) {
                let condition = format!(" AND entry IN ('{}')", keys.join("','"));
                contents.extend(self.select("content", part, &condition).await?);
            }
        } else {
            let changed: HashSet<_> = changed.into_keys().map(key_text).collect();
            contents = self.select("content, entry", part, "").await?;
            contents.retain(|row| !changed.contains(&row[1]));
        }
        for row in contents {
            values.push(BASE64.decode(&row[0]).map_err(|_| damaged())?);
        }
        Ok(values)
    }
}

impl StagedState {
    /// The replica is locked.
    pub async fn apply(self, connection: &mut dyn Connection) -> Result<()> {
        const UPSERT: &str = "ON CONFLICT (part, entry) DO UPDATE SET content = excluded.content";
        let table = self.table.sql();
        if matches!(self.write, Write::Nothing | Write::Changes { is_rebuilt: true, .. })
            && exists(connection, &self.table).await?
        {
            connection.execute(&format!("DELETE FROM {table}")).await?;
        }
        match self.write {
            Write::Nothing => {}
            Write::Journal(rows) => {
                let insert = format!("INSERT INTO {table} VALUES ({OWN_PART}, $1, $2) {UPSERT}");
                for [entry, content] in rows {
                    connection.query(&insert, &[&entry, &content]).await?;
                }
            }
            Write::Changes { staging, is_rebuilt } => {
                let mut statements = match is_rebuilt {
                    true => vec![format!("CREATE TABLE IF NOT EXISTS {table} {COLUMNS}")],
                    false => vec![
                        format!("DELETE FROM {table} WHERE part = {OWN_PART}"),
                        format!(
                            "DELETE FROM {table} WHERE (part, entry) IN \
                             (SELECT part, entry FROM {staging} WHERE content IS NULL)"
                        ),
                    ],
                };
                statements.push(format!(
                    "INSERT INTO {table} SELECT part, entry, content FROM {staging} \
                     WHERE content IS NOT NULL ORDER BY part, entry {UPSERT}"
                ));
                for statement in statements {
                    connection.execute(&statement).await?;
                }
            }
        }
        Ok(())
    }
}
