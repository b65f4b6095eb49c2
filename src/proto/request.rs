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
use crate::model::{Bound, ChangesOptions, Error, Result};
use crate::request::{BoundFeed, Bounds, Rule};
use crate::sql::{
    ChangesTableProvider, CurrentRows, Listed, Listing, QueryTables, scalar_functions, wait_for,
};
use crate::storage::{Backend, Files, Relocation};
use crate::table::LoadedTable;

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    table: PinnedTable,
    wanted: Wanted,
}

#[derive(Serialize, Deserialize)]
enum Wanted {
    CurrentRows {
        schema_id: i32,
        #[serde(default)]
        at: Bound,
    },
    Changes(Changes),
    Steps(Changes),
    Snapshots,
}

#[derive(Serialize, Deserialize)]
struct Changes {
    schema_id: i32,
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

#[derive(PartialEq, Serialize, Deserialize)]
struct Identity {
    uuid: Option<String>,
    last_updated_ms: i64,
    current_snapshot_id: Option<i64>,
}

fn identity(table: &LoadedTable) -> Identity {
    Identity {
        uuid: table.metadata.uuid.clone(),
        last_updated_ms: table.last_updated_ms(),
        current_snapshot_id: table.metadata.current_snapshot_id,
    }
}

impl Request {
    /// `None` if `provider` is not ours.
    pub fn of(provider: &dyn TableProvider) -> Result<Option<Self>> {
        let (table, wanted) = if let Some(CurrentRows { inserts, .. }) = provider.downcast_ref() {
            let wanted = Wanted::CurrentRows {
                schema_id: inserts.schema_id(),
                at: inserts.feed.bounds.to.clone(),
            };
            (scanned_by(inserts, inserts.tables.clone())?, wanted)
        } else if let Some(feed) = provider.downcast_ref::<ChangesTableProvider>() {
            (scanned_by(feed, feed.tables.clone())?, Wanted::Changes(Changes::of(feed)?))
        } else if let Some(Listing { listed, tables, .. }) = provider.downcast_ref() {
            match listed {
                Listed::Steps(feed) => {
                    (scanned_by(feed, tables.clone())?, Wanted::Steps(Changes::of(feed)?))
                }
                Listed::Snapshots { source, files } => {
                    (load(source.clone(), session_with(files)?, tables.clone())?, Wanted::Snapshots)
                }
            }
        } else {
            return Ok(None);
        };
        Ok(Some(Self { table: PinnedTable::of(&table)?, wanted }))
    }

    pub fn into_provider(self, context: &TaskContext) -> Result<Arc<dyn TableProvider>> {
        let scalars = scalar_functions().chain(context.scalar_functions().values().cloned());
        let session = SessionStateBuilder::new()
            .with_default_features()
            .with_config(context.session_config().clone())
            .with_runtime_env(context.runtime_env())
            .with_scalar_functions(scalars.collect())
            .build();
        let table = self.table.load(session.clone())?;
        let listing = match self.wanted {
            Wanted::CurrentRows { schema_id, at } => {
                let mut rows =
                    CurrentRows::with_schema(table.clone().into(), &table, at, schema_id)?;
                rows.inserts.is_distributed = true;
                return Ok(Arc::new(rows));
            }
            Wanted::Changes(changes) => {
                return Ok(Arc::new(changes.bind(session, table, context)?));
            }
            Wanted::Steps(changes) => Listing::steps(changes.bind(session, table, context)?),
            Wanted::Snapshots => Listing::snapshots(table.clone().into(), &table),
        };
        // Its scan was named before it was sent.
        Ok(Arc::new(Listing { scan_name: None, ..listing }))
    }
}

impl Changes {
    fn of(provider: &ChangesTableProvider) -> Result<Self> {
        if provider.follow.is_some() {
            return Err(Error::invalid(
                "a feed that follows its table cannot be sent to another machine",
            ));
        }
        Ok(Self {
            schema_id: provider.schema_id(),
            bounds: provider.feed.bounds.clone(),
            options: provider.feed.options.clone(),
            moved: provider.moved.iter().map(encode_expr).try_collect()?,
            pushed: provider.pushed,
            is_named: provider.is_named,
        })
    }

    fn bind(
        self,
        session: SessionState,
        table: LoadedTable,
        context: &TaskContext,
    ) -> Result<ChangesTableProvider> {
        let Self { schema_id, bounds, options, moved, pushed, is_named } = self;
        let feed = wait_for(async move {
            let source = table.clone().into();
            BoundFeed::bind(&session, source, &table, bounds, options, Some(schema_id)).await
        })?;
        Ok(ChangesTableProvider {
            moved: moved.iter().map(|expr| decode_expr(expr, context)).try_collect()?,
            pushed,
            is_named,
            is_distributed: true,
            was_analyzed_elsewhere: pushed == Rule::Plain,
            ..feed.into()
        })
    }
}

/// The table that a scan of `provider` would read now, in the query that has `tables`.
fn scanned_by(
    provider: &ChangesTableProvider,
    tables: Option<Arc<QueryTables>>,
) -> Result<LoadedTable> {
    let feed = provider.feed.clone();
    let table = load(feed.source.clone(), session_with(&feed.files)?, tables)?;
    wait_for(async move {
        feed.window(&table).await?;
        Ok(table)
    })
}

impl PinnedTable {
    fn of(table: &LoadedTable) -> Result<Self> {
        let location = table.location.clone().ok_or_else(|| {
            Error::invalid("a table without a metadata file cannot be sent to another machine")
                .in_table(table.name())
        })?;
        Ok(Self {
            name: table.name.clone(),
            location,
            identity: identity(table),
            relocation: table.files.relocation.clone(),
            guessed_file: table.guessed_file.clone(),
        })
    }

    fn load(self, session: SessionState) -> Result<LoadedTable> {
        let mut table =
            load(TableSource::path(&self.location).with_name(&self.name), session, None)?;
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

fn load(
    source: TableSource,
    session: SessionState,
    tables: Option<Arc<QueryTables>>,
) -> Result<LoadedTable> {
    wait_for(async move { tables.unwrap_or_default().load(&source, &session).await })
}
