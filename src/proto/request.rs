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
use crate::request::{BoundFeed, Bounds};
use crate::sql::{
    ChangesTableProvider, Filtering, Listed, Listing, Origin, TableRowsProvider, scalar_functions,
    wait_for,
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
    Rows { schema_id: i32, at: Bound },
    Changes { feed: Feed, moved: Vec<Bytes>, filtering: Filtering, is_named: bool },
    Steps(Feed),
    Snapshots,
}

#[derive(Serialize, Deserialize)]
struct Feed {
    schema_id: i32,
    bounds: Bounds,
    options: ChangesOptions,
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
        let (table, wanted) = if let Some(TableRowsProvider { feed, origin, .. }) =
            provider.downcast_ref()
        {
            let (schema_id, at) = (feed.schema_id(), feed.bounds.to.clone());
            (scanned_by(feed, origin)?, Wanted::Rows { schema_id, at })
        } else if let Some(changes) = provider.downcast_ref::<ChangesTableProvider>() {
            (scanned_by(&changes.feed, &changes.origin)?, Wanted::of_changes(changes)?)
        } else if let Some(Listing { listed, origin, .. }) = provider.downcast_ref() {
            match listed {
                Listed::Steps(feed) => (scanned_by(feed, origin)?, Wanted::Steps(Feed::of(feed))),
                Listed::Snapshots { source, policy, files } => {
                    (load(source, files, origin, policy.is_some())?, Wanted::Snapshots)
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
        let table = self.table.load(&session)?;
        let source = TableSource::from(table.clone());
        let mut listing = match self.wanted {
            Wanted::Rows { schema_id, at } => {
                let feed = BoundFeed::whole_table(source, &table, at, schema_id, None)?;
                let mut rows = TableRowsProvider::of(feed, Origin::default());
                rows.is_distributed = true;
                return Ok(Arc::new(rows));
            }
            Wanted::Changes { feed, moved, filtering, is_named } => {
                let changes = ChangesTableProvider {
                    moved: moved.iter().map(|expr| decode_expr(expr, context)).try_collect()?,
                    filtering,
                    is_named,
                    is_distributed: true,
                    ..feed.bind(&session, &table)?.into()
                };
                return Ok(Arc::new(changes.marked_anew()));
            }
            Wanted::Steps(feed) => {
                Listing::steps(Arc::new(feed.bind(&session, &table)?), Origin::default())?
            }
            Wanted::Snapshots => Listing::snapshots(source, &table, None, Origin::default()),
        };
        // Its scan was named before it was sent.
        listing.scan_name = None;
        Ok(Arc::new(listing))
    }
}

impl Wanted {
    fn of_changes(provider: &ChangesTableProvider) -> Result<Self> {
        if provider.follow.is_some() {
            return Err(Error::invalid(
                "a feed that follows its table cannot be sent to another machine",
            ));
        }
        let is_settled =
            provider.filtering != Filtering::Plain && provider.mark.was_found_wrapped();
        Ok(Self::Changes {
            feed: Feed::of(&provider.feed),
            moved: provider.moved.iter().map(encode_expr).try_collect()?,
            filtering: if is_settled { Filtering::Settled } else { provider.filtering },
            is_named: provider.is_named,
        })
    }
}

impl Feed {
    fn of(feed: &BoundFeed) -> Self {
        Self {
            schema_id: feed.schema_id(),
            bounds: feed.bounds.clone(),
            options: feed.options.clone(),
        }
    }

    fn bind(self, session: &SessionState, table: &LoadedTable) -> Result<BoundFeed> {
        let (source, options) = (table.clone().into(), self.options);
        wait_for(BoundFeed::bind(
            session,
            source,
            table,
            self.bounds,
            options,
            Some(self.schema_id),
        ))
    }
}

/// The table that a scan of `feed` would read now.
fn scanned_by(feed: &BoundFeed, origin: &Origin) -> Result<LoadedTable> {
    if feed.source.is_view() {
        let problem = "a view's feed plans as it runs, so it cannot be sent to another machine";
        return Err(Error::invalid(problem).in_table(feed.source.name()));
    }
    let table = load(&feed.source, &feed.files, origin, feed.options.policy.is_some())?;
    wait_for(feed.window(&table))?;
    Ok(table)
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

    fn load(self, session: &SessionState) -> Result<LoadedTable> {
        let mut table =
            wait_for(TableSource::path(&self.location).with_name(&self.name).load(session))?;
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

/// The version of `source` that all providers of one plan are sent with.
fn load(
    source: &TableSource,
    files: &Files,
    origin: &Origin,
    has_policy: bool,
) -> Result<LoadedTable> {
    if origin.parameters.is_some() {
        let problem =
            "a bound that is a parameter cannot be sent to another machine; write its value";
        return Err(Error::invalid(problem).in_table(source.name()));
    }
    if origin.needs_grant || has_policy {
        let problem = "the access hook is asked when a scan is planned, so send the physical plan";
        return Err(Error::invalid(problem).in_table(source.name()));
    }
    wait_for(origin.plan.clone().unwrap_or_default().load(source, &session_with(files)?))
}
