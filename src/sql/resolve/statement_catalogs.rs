//! A session's catalogs as one statement sees them: through the access hook, and with their lists
//! fetched, for which `information_schema` cannot wait.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{CatalogProvider, CatalogProviderList, SchemaProvider, TableProvider};
use datafusion::common::{ResolvedTableReference, TableReference};
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::SessionState;
use datafusion::logical_expr::TableType;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast;
use itertools::Itertools;

use super::lists::{granted_among, namespaces_of, tables_of};
use super::lookup::{Entry, entry};
use crate::model::Result;
use crate::sql::access::{hook_of, resolved, with_lasting_grants};
use crate::sql::provider::{QueryTables, TableRowsProvider};

/// The tables of each namespace.
type Lists = BTreeMap<String, Vec<String>>;

struct Shared {
    /// With the session's own catalogs.
    state: SessionState,
    tables: Arc<QueryTables>,
    lists: HashMap<String, Lists>,
}

/// `None` if `statement` can be planned with the session's own catalogs.
pub(crate) async fn catalogs_for(
    state: &SessionState,
    statement: &Statement,
    tables: &Arc<QueryTables>,
) -> Result<Option<Arc<dyn CatalogProviderList>>> {
    let references = state.resolve_table_references(statement)?;
    let named = references.into_iter().map(|name| resolved(name, state)).collect_vec();
    let lists_tables = state.config().information_schema()
        && named.iter().any(|name| {
            &*name.schema == "information_schema"
                && ["tables", "columns", "views", "schemata"].contains(&&*name.table)
        });
    if !lists_tables && hook_of(state).is_none() {
        return Ok(None);
    }
    let (state, mut lists) = (with_lasting_grants(state), HashMap::new());
    for name in state.catalog_list().catalog_names().into_iter().filter(|_| lists_tables) {
        let Some(catalog) = state.catalog_list().catalog(&name) else { continue };
        let mut listed = Lists::new();
        if shows_only_what_it_names(statement) {
            for table in named.iter().filter(|table| *table.catalog == name) {
                listed.entry(table.schema.to_string()).or_default().push(table.table.to_string());
            }
            listed.remove("information_schema");
        } else {
            for namespace in namespaces_of(catalog.as_ref()).await? {
                listed.insert(namespace.clone(), tables_of(catalog.as_ref(), &namespace).await?);
            }
        }
        for (namespace, tables) in &mut listed {
            *tables = granted_among(&state, &name, namespace, std::mem::take(tables)).await?;
        }
        lists.insert(name, listed);
    }
    let shared = Shared { state, tables: tables.clone(), lists };
    Ok(Some(Arc::new(Catalogs(Arc::new(shared)))))
}

/// DataFusion answers these from `information_schema` too.
fn shows_only_what_it_names(statement: &Statement) -> bool {
    use ast::Statement::{ShowColumns, ShowCreate, ShowFunctions, ShowVariable};
    matches!(statement, Statement::Statement(statement) if matches!(
        **statement,
        ShowColumns { .. } | ShowCreate { .. } | ShowFunctions { .. } | ShowVariable { .. }
    ))
}

/// A session's own `Debug` may hold credentials.
impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.lists.keys()).finish()
    }
}

#[derive(Debug)]
struct Catalogs(Arc<Shared>);

impl CatalogProviderList for Catalogs {
    fn register_catalog(
        &self,
        name: String,
        catalog: Arc<dyn CatalogProvider>,
    ) -> Option<Arc<dyn CatalogProvider>> {
        self.0.state.catalog_list().register_catalog(name, catalog)
    }

    fn catalog_names(&self) -> Vec<String> {
        self.0.state.catalog_list().catalog_names()
    }

    /// The hook may know a name whose catalog or schema the session lacks.
    fn catalog(&self, name: &str) -> Option<Arc<dyn CatalogProvider>> {
        let own = self.0.state.catalog_list().catalog(name);
        Some(Arc::new(Catalog { shared: self.0.clone(), name: name.to_owned(), own }))
    }
}

#[derive(Clone, Debug)]
struct Catalog {
    shared: Arc<Shared>,
    name: String,
    own: Option<Arc<dyn CatalogProvider>>,
}

impl CatalogProvider for Catalog {
    fn schema_names(&self) -> Vec<String> {
        match self.shared.lists.get(&self.name) {
            Some(lists) => lists.keys().cloned().collect(),
            None => self.own.iter().flat_map(|own| own.schema_names()).collect(),
        }
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        let own = self.own.as_ref().and_then(|own| own.schema(name));
        Some(Arc::new(Namespace { catalog: self.clone(), name: name.to_owned(), own }))
    }
}

#[derive(Debug)]
struct Namespace {
    catalog: Catalog,
    name: String,
    own: Option<Arc<dyn SchemaProvider>>,
}

impl Namespace {
    fn place(&self, table: &str) -> ResolvedTableReference {
        let name = TableReference::full(self.catalog.name.as_str(), self.name.as_str(), table);
        resolved(name, &self.catalog.shared.state)
    }
}

#[async_trait]
impl SchemaProvider for Namespace {
    fn owner_name(&self) -> Option<&str> {
        self.own.as_ref()?.owner_name()
    }

    fn table_names(&self) -> Vec<String> {
        match self.catalog.shared.lists.get(&self.catalog.name) {
            Some(lists) => lists.get(&self.name).cloned().unwrap_or_default(),
            None => self.own.iter().flat_map(|own| own.table_names()).collect(),
        }
    }

    async fn table(&self, name: &str) -> DataFusionResult<Option<Arc<dyn TableProvider>>> {
        let (Shared { state, tables, .. }, place) = (&*self.catalog.shared, self.place(name));
        let Some(hook) = hook_of(state) else {
            let Some(own) = &self.own else { return Ok(None) };
            return own.table(name).await;
        };
        let request = match entry(state, &place, false).await? {
            Entry::Iceberg(request) => request,
            Entry::Other(provider) => return Ok(Some(provider)),
        };
        // DataFusion also looks up the names of table functions.
        let is_function = state.table_functions().contains_key(name)
            && place == resolved(TableReference::bare(name), state)
            && !self.table_exist(name);
        if is_function {
            return Ok(None);
        }
        let Some(grant) = hook.grant(&request, state).await? else { return Ok(None) };
        let (source, table, policy) = tables.load_granted(grant, name, state).await?;
        Ok(Some(Arc::new(TableRowsProvider::current(request, source, &table, policy)?)))
    }

    async fn table_type(&self, name: &str) -> DataFusionResult<Option<TableType>> {
        let Some(own) = &self.own else { return Ok(None) };
        own.table_type(name).await
    }

    fn table_exist(&self, name: &str) -> bool {
        self.own.as_ref().is_some_and(|own| own.table_exist(name))
    }
}
