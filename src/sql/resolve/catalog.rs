//! Iceberg catalogs in a session, which load only the tables that a query names.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{CatalogProvider, SchemaProvider, TableProvider};
use datafusion::common::ResolvedTableReference;
use datafusion::error::Result as DataFusionResult;
use datafusion::logical_expr::TableType;
use datafusion::prelude::SessionContext;
use iceberg::TableIdent;

use super::blocking::wait_for;
use crate::catalog::{CatalogRef, TableSource};
use crate::model::{Error, Result};
use crate::sql::access::TableRequest;
use crate::sql::function_names::Function;
use crate::sql::provider::{QueryTables, TableRowsProvider};

/// Makes the tables of `catalog` available as `name.namespace.table`.
///
/// Nothing is listed or loaded until a query names a table or reads `information_schema`. A nested
/// namespace is `name."a.b".table`, or `'name.a.b.table'` in a change function.
pub fn register_catalog(ctx: &SessionContext, name: &str, catalog: impl Into<CatalogRef>) {
    let catalog = catalog.into();
    let register = |name: &str| {
        ctx.register_catalog(
            name,
            Arc::new(LazyCatalog { name: name.to_owned(), catalog: catalog.clone() }),
        )
    };
    let replaced = register(name);
    // SQL reads a name without quotes in lower case, so that is taken too, unless it is another's.
    let lake = |catalog: &Arc<dyn CatalogProvider>| {
        Some(catalog.downcast_ref::<LazyCatalog>()?.catalog.clone())
    };
    let is_replaced = |other| {
        let both = replaced.as_ref().and_then(lake).zip(lake(&other));
        both.is_some_and(|(replaced, other)| replaced.is_same_as(&other))
    };
    if ctx.catalog(&name.to_lowercase()).is_none_or(is_replaced) {
        register(&name.to_lowercase());
    }
}

#[derive(Clone, Debug)]
pub(crate) struct LazyCatalog {
    name: String,
    pub catalog: CatalogRef,
}

impl LazyCatalog {
    pub fn source(&self, namespace: &str, table: &str) -> Result<TableSource> {
        let ident = TableIdent::from_strs(namespace.split('.').chain([table]));
        let ident = ident.map_err(|error| Error::invalid(error.message()))?;
        Ok(TableSource::catalog(self.catalog.clone(), ident))
    }

    /// DataFusion can neither wait for a list nor take an error. This crate's `sql` does both first.
    fn listed(&self, list: impl Future<Output = Result<Vec<String>>>) -> Vec<String> {
        wait_for(list).unwrap_or_else(|error| {
            tracing::warn!("the catalog {} cannot be listed: {error}", self.name);
            vec![]
        })
    }
}

impl CatalogProvider for LazyCatalog {
    fn schema_names(&self) -> Vec<String> {
        self.listed(self.catalog.namespaces())
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        Some(Arc::new(LazyNamespace { lake: self.clone(), name: name.to_owned() }))
    }
}

#[derive(Debug)]
struct LazyNamespace {
    lake: LazyCatalog,
    name: String,
}

#[async_trait]
impl SchemaProvider for LazyNamespace {
    fn table_names(&self) -> Vec<String> {
        self.lake.listed(self.lake.catalog.tables(&self.name))
    }

    async fn table(&self, name: &str) -> DataFusionResult<Option<Arc<dyn TableProvider>>> {
        // DataFusion also looks up the names of table functions, in the default namespace.
        if Function::ALL.iter().any(|function| function.name() == name) && self.name == "public" {
            return Ok(None);
        }
        let source = self.lake.source(&self.name, name)?;
        let Some(loaded) = source.load_if_in_catalog().await? else { return Ok(None) };
        QueryTables::planning().offer(&source, &loaded);
        let (catalog, schema) = (self.lake.name.as_str().into(), self.name.as_str().into());
        let place = ResolvedTableReference { catalog, schema, table: name.into() };
        let request = TableRequest::new(place, Some(source.clone()));
        Ok(Some(Arc::new(TableRowsProvider::current(request, source, &loaded, None)?)))
    }

    /// It is asked only of the listed names, and need not load them.
    async fn table_type(&self, _: &str) -> DataFusionResult<Option<TableType>> {
        Ok(Some(TableType::Base))
    }

    fn table_exist(&self, _: &str) -> bool {
        false
    }
}

/// The session's own schemas, then the default catalog's namespaces.
#[derive(Debug)]
#[cfg_attr(not(feature = "lake-catalog"), allow(dead_code))]
pub(crate) struct LocalFirst {
    pub local: Arc<dyn CatalogProvider>,
    pub lake: Arc<dyn CatalogProvider>,
    pub lake_name: String,
}

impl CatalogProvider for LocalFirst {
    fn schema_names(&self) -> Vec<String> {
        self.local.schema_names()
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        self.local.schema(name).or_else(|| self.lake.schema(name))
    }
}
