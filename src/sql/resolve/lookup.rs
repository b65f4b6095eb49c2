//! Finds the table that a query names.

use std::sync::Arc;

use datafusion::catalog::{DynamicFileCatalog, MemoryCatalogProvider, Session, TableProvider};
use datafusion::common::{ResolvedTableReference, TableReference};
use datafusion::datasource::listing::ListingTable;
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::Ident;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use itertools::Itertools;

use super::catalog::{LazyCatalog, LocalFirst};
use crate::catalog::TableSource;
use crate::model::{Bound, Error, Policy, Result, one_of};
use crate::sql::access::{TableRequest, check_paths_allowed, hook_of, no_such_table, resolved};
use crate::sql::provider::{ChangesTableProvider, QueryTables, TableRowsProvider, with_origin};
use crate::table::LoadedTable;

/// How to call the table `name` in an error. A URL may hold credentials.
pub(crate) fn shown(name: &str) -> String {
    TableSource::path(name).name().to_owned()
}

/// Where and how one call looks for its table.
pub(crate) struct Lookup<'a> {
    pub state: &'a SessionState,
    pub tables: &'a QueryTables,
    pub guess_version: bool,
}

/// A table that may be read.
pub(crate) struct Found {
    pub request: TableRequest,
    pub source: TableSource,
    pub table: LoadedTable,
    pub policy: Option<Arc<Policy>>,
}

/// What a function's argument names.
pub(crate) enum Named {
    Table(Box<Found>),
    View(TableSource),
}

/// What a session has under a name.
pub(super) enum Entry {
    /// Its source is `None` if the session has nothing.
    Iceberg(TableRequest),
    Other(Arc<dyn TableProvider>),
}

impl Lookup<'_> {
    /// If there is neither, the error is that of the table.
    pub async fn find_table_or_view(&self, name: &str) -> Result<Named> {
        match self.find(name).await {
            Ok(found) => Ok(Named::Table(found.into())),
            Err(error) => self.find_view(name).await.ok().flatten().map(Named::View).ok_or(error),
        }
    }

    /// The table that `name` names in the session, or else as a path.
    pub async fn find(&self, name: &str) -> Result<Found> {
        let (written, folded) = parts_of(name);
        let path = match &written[..] {
            [only] => only,
            _ => name,
        };
        if hook_of(self.state).is_some() {
            return self.open(self.request_for_hook(name, &folded, path).await?, name).await;
        }
        let mut failure = None;
        for parts in [&written, &folded, &vec![name.to_owned()]].into_iter().unique() {
            let Some(place) = place_of(self.state, name, parts) else { continue };
            let request = match entry(self.state, &place, looks_like_path(path)).await? {
                Entry::Iceberg(TableRequest { source: None, .. }) => continue,
                Entry::Iceberg(request) => request,
                Entry::Other(provider) => {
                    TableRequest::new(place, Some(whole_table_of(&*provider)?))
                }
            };
            match self.open(request, name).await {
                Err(error @ Error::InvalidRequest(_)) => failure = failure.or(Some(error)),
                found => return found,
            }
        }
        let unknown = || failure.unwrap_or_else(|| unknown_table(self.state, name));
        if let Err(error) = check_paths_allowed(self.state) {
            return Err(if looks_like_path(path) { error } else { unknown() });
        }
        let request = TableRequest::of_path(TableSource::path(path), self.state);
        match self.open(request, &shown(path)).await {
            Err(Error::InvalidRequest(_))
                if !looks_like_path(path) && !std::path::Path::new(path).exists() =>
            {
                Err(unknown())
            }
            found => found,
        }
    }

    /// The view that `name` names in the session. A hook is asked about its tables, and not about it.
    async fn find_view(&self, name: &str) -> Result<Option<TableSource>> {
        let (written, folded) = parts_of(name);
        for place in
            [written, folded].iter().unique().filter_map(|parts| place_of(self.state, name, parts))
        {
            if let Entry::Other(provider) = entry(self.state, &place, looks_like_path(name)).await?
                && with_origin(&*provider, |_| ()).is_none()
                && let Some(plan) = provider.get_logical_plan()
            {
                return Ok(Some(TableSource::from(plan.into_owned()).with_name(name)));
            }
        }
        Ok(None)
    }

    /// A hook is asked about one reading of a name, which is SQL's.
    async fn request_for_hook(
        &self,
        name: &str,
        parts: &[String],
        path: &str,
    ) -> Result<TableRequest> {
        if let Some(place) = place_of(self.state, name, parts) {
            match entry(self.state, &place, looks_like_path(path)).await? {
                Entry::Iceberg(TableRequest { source: None, .. }) if looks_like_path(path) => {}
                Entry::Iceberg(request) => return Ok(request),
                Entry::Other(_) => return Ok(TableRequest::new(place, None)),
            }
        }
        check_paths_allowed(self.state)?;
        Ok(TableRequest::of_path(TableSource::path(path), self.state))
    }

    async fn open(&self, mut request: TableRequest, name: &str) -> Result<Found> {
        if self.guess_version && (request.is_path || hook_of(self.state).is_none()) {
            request.source = request.source.map(|source| source.with_guess_version(true));
        }
        open(request, &shown(name), self.state, self.tables).await
    }
}

/// Loads the table of `request` under the name `name`, as far as the session's hook grants it.
pub(super) async fn open(
    request: TableRequest,
    name: &str,
    session: &dyn Session,
    tables: &QueryTables,
) -> Result<Found> {
    let (source, table, policy) = match hook_of(session) {
        Some(hook) => {
            let grant = hook.grant(&request, session).await?.ok_or_else(no_such_table)?;
            tables.load_granted(grant, name, session).await?
        }
        None => {
            let source = request.source.clone().ok_or_else(no_such_table)?.with_name(name);
            let table = tables.load(&source, session).await?;
            (source, table, None)
        }
    };
    Ok(Found { request, source, table, policy })
}

fn looks_like_path(name: &str) -> bool {
    name.contains('/') || name.ends_with(".json")
}

/// Each part of `name` as it is written, and as SQL would read it.
fn parts_of(name: &str) -> (Vec<String>, Vec<String>) {
    let idents = Parser::new(&GenericDialect)
        .try_with_sql(name)
        .and_then(|mut parser| parser.parse_multipart_identifier());
    let fold = |ident: &Ident| {
        ident.quote_style.map_or(ident.value.to_lowercase(), |_| ident.value.clone())
    };
    match idents {
        Ok(idents) => idents.iter().map(|ident| (ident.value.clone(), fold(ident))).unzip(),
        Err(_) if name.contains('/') => (vec![name.to_owned()], vec![name.to_owned()]),
        Err(_) => name.split('.').map(|part| (part.to_owned(), part.to_lowercase())).unzip(),
    }
}

/// The parts before the table's are a catalog and a namespace, or else a nested namespace.
fn place_of(state: &SessionState, name: &str, parts: &[String]) -> Option<ResolvedTableReference> {
    let (table, qualifiers) = parts.split_last().filter(|_| !name.contains("://"))?;
    let reference = match qualifiers {
        [] => TableReference::bare(table.as_str()),
        [catalog, namespace @ ..]
            if !namespace.is_empty() && state.catalog_list().catalog(catalog).is_some() =>
        {
            TableReference::full(catalog.as_str(), namespace.join("."), table.as_str())
        }
        namespace => TableReference::partial(namespace.join("."), table.as_str()),
    };
    Some(resolved(reference, state))
}

/// It loads no table of a catalog. A name that `is_path` must have been registered as it stands.
pub(super) async fn entry(
    state: &SessionState,
    place: &ResolvedTableReference,
    is_path: bool,
) -> Result<Entry> {
    let named = |source| Ok(Entry::Iceberg(TableRequest::new(place.clone(), source)));
    let Some(catalog) = state.catalog_list().catalog(&place.catalog) else { return named(None) };
    if let Some(lazy) = catalog.downcast_ref::<LazyCatalog>() {
        let source = (!place.table.contains('/')).then(|| lazy.source(&place.schema, &place.table));
        return named(source.transpose()?);
    }
    let Some(schema) = catalog.schema(&place.schema) else { return named(None) };
    // With `enable_url_table`, DataFusion takes a table's folder for a list of files.
    let may_be_files =
        state.catalog_list().is::<DynamicFileCatalog>() && !schema.table_exist(&place.table);
    if may_be_files && is_path {
        return named(None);
    }
    let Some(provider) = schema.table(&place.table).await? else { return named(None) };
    if may_be_files && provider.is::<ListingTable>() {
        return named(None);
    }
    if let Some(rows) = provider.downcast_ref::<TableRowsProvider>()
        && rows.feed.bounds.to == Bound::Open
        && (rows.feed.options.policy.is_none() || hook_of(state).is_some())
    {
        return match rows.origin.request.as_ref().filter(|request| request.is_path) {
            Some(request) => Ok(Entry::Iceberg(request.clone())),
            None => named(Some(rows.source().clone())),
        };
    }
    #[cfg(feature = "iceberg-datafusion")]
    if let Some(source) = TableSource::provider(&place.table, provider.clone()) {
        return named(Some(source));
    }
    Ok(Entry::Other(provider))
}

/// The table of a provider that an engine registered, if it shows all that the functions would.
fn whole_table_of(provider: &dyn TableProvider) -> Result<TableSource> {
    let Some(feed) = provider.downcast_ref::<ChangesTableProvider>() else {
        let mut message =
            "this is not an Iceberg table; register one with `register_table`".to_owned();
        if cfg!(not(feature = "iceberg-datafusion")) {
            message += ", or turn on the `iceberg-datafusion` feature for that crate's tables";
        }
        return Err(Error::invalid(message));
    };
    let options = feed.options();
    let hides_some =
        options.filter.is_some() || options.columns.is_some() || options.policy.is_some();
    if hides_some || options.net || feed.bounds() != (&Bound::Open, &Bound::Open) {
        return Err(Error::invalid(
            "this is a feed of part of a table, which a function would read past; select from it \
             as it is, or register the table with `register_table`",
        ));
    }
    Ok(feed.source().clone())
}

/// It suggests only names that lie in memory, since another catalog's list may take a request.
fn unknown_table(state: &SessionState, name: &str) -> Error {
    let defaults = &state.config_options().catalog;
    let mut known = Vec::new();
    for catalog_name in state.catalog_list().catalog_names() {
        let catalog = state.catalog_list().catalog(&catalog_name);
        let Some(catalog) =
            catalog.filter(|c| c.is::<MemoryCatalogProvider>() || c.is::<LocalFirst>())
        else {
            continue;
        };
        for schema_name in catalog.schema_names() {
            let prefix = match (
                catalog_name == defaults.default_catalog,
                schema_name == defaults.default_schema,
            ) {
                (true, true) => String::new(),
                (true, false) => format!("{schema_name}."),
                (false, _) => format!("{catalog_name}.{schema_name}."),
            };
            let tables =
                catalog.schema(&schema_name).into_iter().flat_map(|schema| schema.table_names());
            known.extend(tables.map(|table| format!("{prefix}{table}")));
        }
    }
    known.sort();
    let advice =
        if known.is_empty() { String::new() } else { format!(" ({})", one_of(name, known)) };
    Error::invalid(match check_paths_allowed(state) {
        Ok(()) => format!(
            "no such table or path; name a table's folder, or a table of the session{advice}"
        ),
        Err(_) => format!("no such table; name a table of the session{advice}"),
    })
}
