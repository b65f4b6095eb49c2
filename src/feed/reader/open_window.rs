//! Binds and plans the window that a feed reads next, and checks its schema against the cursor's.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::execution::{SessionState, TaskContext};

use super::parts::Part;
use super::replica_method::ReplicaMethod;
use super::schema_changes::{changes_since, check_accepted};
use crate::feed::change_feed::{ChangeFeed, Purpose, Selection};
use crate::feed::cursor::Cursor;
use crate::model::{ChangesOptions, Label, Pairing, Result, SchemaChange};
use crate::request::{BoundFeed, Bounds, Conjunct, Query, Rule, parse_filter};
use crate::table::LoadedTable;

/// A planned window whose rows are being read.
pub(super) struct OpenWindow {
    pub part: Part,
    pub bound: Arc<BoundFeed>,
    /// With field ids.
    pub schema: SchemaRef,
    /// Where that has the step's ordinal.
    pub ordinal_at: Option<usize>,
    /// Those of its first step.
    pub schema_changes: Vec<SchemaChange>,
    pub key_field_ids: Vec<i32>,
    pub destination: Destination,
}

/// Where a window ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Destination {
    /// At the feed's `to`.
    To,
    /// At the head of a step that an earlier reader left unfinished. The rest comes at once.
    UnfinishedStep,
}

#[derive(Clone, Copy)]
pub(super) struct WindowOpener<'a> {
    pub feed: &'a ChangeFeed,
    pub state: &'a SessionState,
    pub task: &'a Arc<TaskContext>,
    pub table: &'a LoadedTable,
}

impl WindowOpener<'_> {
    pub async fn open_for_replica(
        &self,
        cursor: Option<&Cursor>,
        bounds: Bounds,
        options: &ChangesOptions,
        schema_id: i32,
    ) -> Result<OpenWindow> {
        let method = ReplicaMethod::choose(self.table, &bounds, options, schema_id).await?;
        if let Some(by_keys) = method.by_keys.clone() {
            let window = self.open(cursor, bounds.clone(), by_keys, Some(schema_id)).await?;
            if method.deletes_only_by_key(&window.part.plan) {
                return Ok(OpenWindow { key_field_ids: method.key, ..window });
            }
        }
        let window = self.open(cursor, bounds, method.whole_rows, Some(schema_id)).await?;
        Ok(OpenWindow { key_field_ids: method.key, ..window })
    }

    /// The rows have the schema `schema_id`, or else the window's.
    pub async fn open(
        &self,
        cursor: Option<&Cursor>,
        bounds: Bounds,
        options: ChangesOptions,
        schema_id: Option<i32>,
    ) -> Result<OpenWindow> {
        let table = self.table;
        let source = table.clone().into();
        let bound = BoundFeed::bind(self.state, source, table, bounds, options, schema_id).await?;
        let bound = Arc::new(bound);
        let window = bound.window(table).await?;
        let mut schema_changes = Vec::new();
        if let Some(cursor) = cursor {
            let accepted = self.feed.accepted_schema;
            schema_changes = changes_since(cursor, table, &bound, &self.feed.options, accepted)?;
            // Only a step moves the cursor into a schema, so only a step needs to be accepted.
            if !window.heads.is_empty() {
                check_accepted(&schema_changes, cursor, table, &bound, accepted)?;
            }
        }
        let query = self.query(&bound)?;
        let schema = Arc::new(bound.output.schema_with_field_ids().project(&query.projection)?);
        let ordinal = bound.output.position(Label::Ordinal);
        let ordinal_at = query.projection.iter().position(|at| Some(*at) == ordinal);
        // A replica commits only at the window's end, and checks the whole plan first.
        let part = match self.feed.purpose {
            Purpose::Replica { .. } => Part::plan(&window, query, self.task).await?,
            Purpose::EveryStep => Part::first(&window, query, self.task).await?,
        };
        let key_field_ids = match &bound.output.pairing {
            Pairing::Key(ids) => ids.clone(),
            Pairing::None | Pairing::RowId => Vec::new(),
        };
        Ok(OpenWindow {
            part,
            bound,
            schema,
            ordinal_at,
            schema_changes,
            key_field_ids,
            destination: Destination::To,
        })
    }

    fn query(&self, bound: &BoundFeed) -> Result<Query> {
        let Some(Selection { projection, condition }) = &self.feed.selection else {
            return bound.query(self.state, None, &[], None);
        };
        let parsed = condition.as_ref().map(|text| parse_filter(self.state, text, &bound.schema));
        let conjuncts = parsed.transpose()?.into_iter().flatten();
        let conjuncts: Vec<_> =
            conjuncts.map(|expr| Conjunct { expr, rule: Rule::Plain }).collect();
        bound.query(self.state, Some(projection), &conjuncts, None)
    }
}
