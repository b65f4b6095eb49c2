//! The one version of each table that a query sees, however often it scans it.

use std::fmt;
use std::sync::Arc;

use datafusion::catalog::Session;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::catalog::TableSource;
use crate::model::{Error, Metrics, Policy, Result};
use crate::sql::access::{Grant, no_such_table};
use crate::storage::Caches;
use crate::table::LoadedTable;

tokio::task_local! {
    static PLANNING: Arc<QueryTables>;
}

/// The tables that one query has loaded. In a session's config, those that its planning loaded,
/// which its first run takes over.
#[derive(Default)]
pub(crate) struct QueryTables(Mutex<Vec<(TableSource, Arc<OnceCell<LoadedTable>>)>>);

impl QueryTables {
    /// Runs `planning`, and keeps the tables that it loads.
    pub async fn during<T>(self: Arc<Self>, planning: impl Future<Output = T>) -> T {
        PLANNING.scope(self, planning).await
    }

    /// Those of the query that this task plans, or else new ones.
    pub fn planning() -> Arc<Self> {
        PLANNING.try_with(Arc::clone).unwrap_or_default()
    }

    /// Takes `table` as the version of `source`, unless there is one.
    pub fn offer(&self, source: &TableSource, table: &LoadedTable) {
        self.version_of(source).set(table.clone()).ok();
    }

    /// The query's version of `source`, with counters of its own.
    pub async fn load(&self, source: &TableSource, session: &dyn Session) -> Result<LoadedTable> {
        if let Some(planned) = session.config().get_extension::<Self>() {
            self.0.lock().append(&mut planned.0.lock());
        }
        let version = self.version_of(source);
        let mut table = version.get_or_try_init(|| source.load(session)).await?.clone();
        table.name = source.name().to_owned();
        table.files.metrics = Metrics::default();
        // A catalog's table is loaded without a session while a query is planned.
        if let Some(caches) = session.config().get_extension::<Caches>() {
            table.files.caches = caches;
        }
        Ok(table)
    }

    /// The source of `grant` under the name `name`, the query's version of it, and what it hides.
    pub async fn load_granted(
        &self,
        grant: Grant,
        name: &str,
        session: &dyn Session,
    ) -> Result<(TableSource, LoadedTable, Option<Arc<Policy>>)> {
        let source = grant.source.clone().with_name(name);
        // A catalog's error for a missing table lists its neighbours.
        let table = self.load(&source, session).await.map_err(|error| match error.concealed() {
            Error::InvalidRequest(_) => no_such_table().in_table(name),
            other => other.in_table(name),
        })?;
        let policy = grant.policy(&table, session)?;
        Ok((source, table, policy))
    }

    fn version_of(&self, source: &TableSource) -> Arc<OnceCell<LoadedTable>> {
        let mut tables = self.0.lock();
        if let Some((_, version)) = tables.iter().find(|(other, _)| other.is_same_table(source)) {
            return version.clone();
        }
        let version = Arc::<OnceCell<_>>::default();
        tables.push((source.clone(), version.clone()));
        version
    }
}

impl fmt::Debug for QueryTables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("QueryTables")
    }
}
