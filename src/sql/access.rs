//! Lets an engine decide who reads what.

use std::collections::hash_map::{Entry, HashMap};
use std::fmt::Debug;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{DynamicFileCatalog, Session};
use datafusion::common::{DFSchema, ResolvedTableReference, TableReference};
use datafusion::error::{DataFusionError, Result as DataFusionResult};
use datafusion::execution::SessionState;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::utils::split_conjunction_owned;
use tokio::sync::Mutex;

use crate::catalog::TableSource;
use crate::model::{Error, Policy, Result, arrow_schema};
use crate::request::{has_parameter, is_self_contained, prepare, unqualified};
use crate::table::LoadedTable;

/// An engine's say on each Iceberg table that a query reads. Give it to
/// [`ChangesExtension::with_access`](crate::ChangesExtension::with_access).
///
/// It is asked when a query names a table, in a function, in a clause or plainly, and again when the
/// query runs. So a view, a prepared statement or a cached plan shows what whoever runs it may see.
/// It runs in the caller's task, with its task-locals.
#[async_trait]
pub trait TableAccess: Debug + Send + Sync {
    /// What `session` may read under the name in `request`.
    ///
    /// `None` says that there is no such Iceberg table. It is the answer for a name that is not
    /// yours to judge, such as that of a view being created. An error refuses the statement.
    async fn grant(
        &self,
        request: &TableRequest,
        session: &dyn Session,
    ) -> DataFusionResult<Option<Grant>>;
}

/// A table that a query names.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TableRequest {
    /// Its name as SQL reads it, with the session's default catalog and schema filled in.
    pub name: ResolvedTableReference,
    /// The Iceberg table that the session has under that name, if any.
    pub source: Option<TableSource>,
    /// Whether `name.table` is a path or URL that the query gave, which `source` then reads.
    pub is_path: bool,
}

impl TableRequest {
    pub(crate) fn new(name: ResolvedTableReference, source: Option<TableSource>) -> Self {
        Self { name, source, is_path: false }
    }

    pub(crate) fn of_path(source: TableSource, session: &dyn Session) -> Self {
        let name = resolved(TableReference::bare(source.name()), session);
        Self { name, source: Some(source), is_path: true }
    }
}

pub(crate) fn resolved(name: TableReference, session: &dyn Session) -> ResolvedTableReference {
    let defaults = &session.config_options().catalog;
    name.resolve(&defaults.default_catalog, &defaults.default_schema)
}

/// A table, and the part of it that may be read.
///
/// ```
/// use datafusion::prelude::{col, lit};
/// use datafusion_iceberg_changes::{Grant, TableSource};
///
/// Grant::new(TableSource::path("s3://lake/shop/orders"))
///     .with_rows(col("tenant").eq(lit("acme")))
///     .with_columns(["id", "amount"]);
/// ```
#[derive(Clone, Debug)]
pub struct Grant {
    pub(crate) source: TableSource,
    rows: Vec<Expr>,
    columns: Option<Vec<String>>,
}

impl Grant {
    /// All of `source`.
    pub fn new(source: impl Into<TableSource>) -> Self {
        Self { source: source.into(), rows: vec![], columns: None }
    }

    /// Only the rows for which `predicate` is true, as well as any given before. It may read any of
    /// the table's current columns, hidden ones too, and takes no subquery or volatile call.
    pub fn with_rows(mut self, predicate: Expr) -> Self {
        self.rows.extend(split_conjunction_owned(predicate));
        self
    }

    /// Only the top-level columns that have exactly these names now.
    pub fn with_columns(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.columns = Some(columns.into_iter().map(Into::into).collect());
        self
    }

    /// What it hides of `table`, which its source gave.
    pub(crate) fn policy(
        &self,
        table: &LoadedTable,
        session: &dyn Session,
    ) -> Result<Option<Arc<Policy>>> {
        if self.rows.is_empty() && self.columns.is_none() {
            return Ok(None);
        }
        let policy = || {
            let schema = table.schema(table.current_schema_id())?;
            let columns = arrow_schema(schema.as_struct().fields());
            let mut rows = Vec::new();
            for expr in &self.rows {
                if !is_self_contained(expr) || has_parameter(expr) {
                    let problem = format!("the row policy `{expr}` must depend on the row alone");
                    return Err(Error::invalid(problem));
                }
                let prepared = prepare(session, expr, &columns)?;
                session.create_physical_expr(prepared, &DFSchema::try_from(columns.clone())?)?;
                rows.push(unqualified(expr.clone())?);
            }
            Ok(Some(Arc::new(Policy::new(&schema, rows, self.columns.as_deref()))))
        };
        policy().map_err(|error| error.concealed().in_table(table.name()))
    }
}

/// What an engine has chosen. It lies in the session's extensions, where `SET` cannot reach it.
#[derive(Clone, Debug, Default)]
pub(crate) struct AccessSettings {
    pub allows_paths: bool,
    pub hook: Option<Arc<dyn TableAccess>>,
}

pub(crate) fn hook_of(session: &dyn Session) -> Option<Arc<dyn TableAccess>> {
    session.config().get_extension::<AccessSettings>()?.hook.clone()
}

/// `state`, whose hook is asked about each name once. A live join and `information_schema` look
/// tables up as they run, in a task that lacks the caller's task-locals.
pub(crate) fn with_lasting_grants(state: &SessionState) -> SessionState {
    let mut state = state.clone();
    if let Some(settings) = state.config().get_extension::<AccessSettings>()
        && let Some(hook) = settings.hook.clone()
    {
        let hook = Some(Arc::new(AskedOnce { hook, grants: Mutex::default() }) as _);
        state.config_mut().set_extension(Arc::new(AccessSettings { hook, ..*settings }));
    }
    state
}

#[derive(Debug)]
struct AskedOnce {
    hook: Arc<dyn TableAccess>,
    grants: Mutex<HashMap<(ResolvedTableReference, bool), Answer>>,
}

type Answer = Result<Option<Grant>, Arc<DataFusionError>>;

#[async_trait]
impl TableAccess for AskedOnce {
    async fn grant(
        &self,
        request: &TableRequest,
        session: &dyn Session,
    ) -> DataFusionResult<Option<Grant>> {
        let (key, mut grants) = ((request.name.clone(), request.is_path), self.grants.lock().await);
        let answer = match grants.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(self.hook.grant(request, session).await.map_err(Arc::new))
            }
        };
        answer.clone().map_err(DataFusionError::Shared)
    }
}

/// Refuses a path or URL in SQL, unless the session has asked for them.
pub(crate) fn check_paths_allowed(session: &dyn Session) -> Result<()> {
    let settings = session.config().get_extension::<AccessSettings>();
    let state = session.as_any().downcast_ref::<SessionState>();
    if settings.is_some_and(|settings| settings.allows_paths)
        || state.is_some_and(|state| state.catalog_list().is::<DynamicFileCatalog>())
    {
        return Ok(());
    }
    Err(Error::invalid(
        "paths and URLs are off in this session's SQL; name a registered table, or turn them on \
         with `ChangesExtension::with_paths` or `SessionContext::enable_url_table`",
    ))
}

/// Says the same of a table that is hidden and of one that does not exist.
pub(crate) fn no_such_table() -> Error {
    Error::invalid("no such table, or it may not be read")
}
