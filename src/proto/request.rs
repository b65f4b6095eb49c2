//! A provider as plain data, pinned to one metadata file.
//!
//! Bounds travel as they were written: against one metadata file they always resolve alike.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::catalog::TableProvider;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::prelude::SessionConfig;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::envelope::{decode_expr, encode_expr};
use crate::catalog::TableSource;
use crate::model::{ChangesOptions, Error, Result};
use crate::request::{BoundFeed, Bounds, Rule};
use crate::sql::{ChangesTableProvider, CurrentRows, wait_for};
use crate::storage::{Backend, Files, Relocation};
use crate::table::LoadedTable;

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    table: PinnedTable,
    schema_id: i32,
    /// `None` asks for the table's current rows.
    changes: Option<Changes>,
}

#[derive(Serialize, Deserialize)]
struct Changes {
    bounds: Bounds,
    options: ChangesOptions,
    moved: Vec<Bytes>,
    pushed: Rule,
    is_named: bool,
}

#[derive(Serialize, Deserialize)]
struct PinnedTable {
    name: String,
    location: String,
    /// A table that is dropped and created again reuses the names of its metadata files.
    identity: Identity,
    relocation: Option<Relocation>,
    guessed_file: Option<String>,
}

type Identity = (Option<String>, i64, Option<i64>);

fn identity(table: &LoadedTable) -> Identity {
    (table.metadata.uuid.clone(), table.last_updated_ms(), table.metadata.current_snapshot_id)
}

impl Request {
    /// `None` if `provider` is not ours.
    pub fn of(provider: &dyn TableProvider) -> Result<Option<Self>> {
        if let Some(CurrentRows { inserts, .. }) = provider.downcast_ref() {
            let table = PinnedTable::latest(inserts)?;
            return Ok(Some(Self { table, schema_id: inserts.schema_id(), changes: None }));
        }
        let Some(provider) = provider.downcast_ref::<ChangesTableProvider>() else {
            return Ok(None);
        };
        let changes = Some(Changes {
            bounds: provider.feed.bounds.clone(),
            options: provider.feed.options.clone(),
            moved: provider.moved.iter().map(encode_expr).try_collect()?,
            pushed: provider.pushed,
            is_named: provider.is_named,
        });
        Ok(Some(Self {
            table: PinnedTable::latest(provider)?,
            schema_id: provider.schema_id(),
            changes,
        }))
    }

    pub fn into_provider(self, context: &TaskContext) -> Result<Arc<dyn TableProvider>> {
        let session = SessionStateBuilder::new()
            .with_default_features()
            .with_config(context.session_config().clone())
            .with_runtime_env(context.runtime_env())
            .with_scalar_functions(context.scalar_functions().values().cloned().collect())
            .build();
        let table = self.table.load(session.clone())?;
        let source = TableSource::from(table.clone());
        let Some(Changes { bounds, options, moved, pushed, is_named }) = self.changes else {
            let mut rows = CurrentRows::with_schema(source, &table, self.schema_id)?;
            rows.inserts.is_distributed = true;
            return Ok(Arc::new(rows));
        };
        let schema_id = Some(self.schema_id);
        let feed = wait_for(async move {
            BoundFeed::bind(&session, source, &table, bounds, options, schema_id).await
        })?;
        Ok(Arc::new(ChangesTableProvider {
            moved: moved.iter().map(|expr| decode_expr(expr, context)).try_collect()?,
            pushed,
            is_named,
            is_distributed: true,
            was_analyzed_elsewhere: pushed == Rule::Plain,
            ..feed.into()
        }))
    }
}

impl PinnedTable {
    /// The table that a scan of `provider` would read now.
    fn latest(provider: &ChangesTableProvider) -> Result<Self> {
        let feed = &provider.feed;
        let table = load(feed.source.clone(), session_with(&feed.files)?)?;
        let pin = || {
            let (feed, latest) = (feed.clone(), table.clone());
            wait_for(async move { feed.window(&latest).await.map(drop) })?;
            let location = table.location.clone().ok_or_else(|| {
                Error::invalid("a table without a metadata file cannot be sent to another machine")
            })?;
            Ok(Self {
                name: table.name.clone(),
                location,
                identity: identity(&table),
                relocation: table.files.relocation.clone(),
                guessed_file: table.guessed_file.clone(),
            })
        };
        pin().map_err(|error: Error| error.in_table(table.name()))
    }

    fn load(self, session: SessionState) -> Result<LoadedTable> {
        let mut table = load(TableSource::path(&self.location).with_name(&self.name), session)?;
        if identity(&table) != self.identity {
            let problem = format!(
                "{} is not the file that the query was planned on; \
                 give every machine the same store, and run it again",
                self.location
            );
            return Err(Error::invalid(problem).in_table(&self.name));
        }
        (table.files.relocation, table.guessed_file) = (self.relocation, self.guessed_file);
        Ok(table)
    }
}

/// Encoders are given no session. This one has the stores and caches that `files` came from.
fn session_with(files: &Files) -> Result<SessionState> {
    let mut runtime = RuntimeEnvBuilder::new();
    if let Backend::Stores(stores) = &files.backend {
        runtime = runtime.with_object_store_registry(stores.clone());
    }
    let config = SessionConfig::new().with_extension(files.caches.clone());
    Ok(SessionStateBuilder::new()
        .with_config(config)
        .with_runtime_env(runtime.build_arc()?)
        .build())
}

fn load(source: TableSource, session: SessionState) -> Result<LoadedTable> {
    wait_for(async move { source.load(&session).await })
}
