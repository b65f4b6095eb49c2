//! Iceberg catalogs in a session, which load only the tables that a query names.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{CatalogProvider, SchemaProvider, TableProvider};
use datafusion::error::Result as DataFusionResult;
use datafusion::prelude::SessionContext;
use iceberg::TableIdent;

use crate::catalog::{CatalogRef, TableSource};
use crate::model::{Error, Result};
use crate::sql::function_names::Function;
use crate::sql::provider::CurrentRows;

/// Makes the tables of `catalog` available as `name.namespace.table`.
///
/// Nothing is listed or loaded until a query names a table. A nested namespace is
/// `name."a.b".table`, or `'name.a.b.table'` in a change function.
pub fn register_catalog(ctx: &SessionContext, name: &str, catalog: impl Into<CatalogRef>) {
    let catalog = Arc::new(LazyCatalog(catalog.into()));
    let replaced = ctx.register_catalog(name, catalog.clone());
    // SQL reads a name without quotes in lower case, so that is taken too, unless it is another's.
    let is_replaced = |other| replaced.is_some_and(|replaced| Arc::ptr_eq(&replaced, &other));
    if ctx.catalog(&name.to_lowercase()).is_none_or(is_replaced) {
        ctx.register_catalog(name.to_lowercase(), catalog);
    }
}

#[derive(Clone, Debug)]
pub(crate) struct LazyCatalog(pub CatalogRef);

impl LazyCatalog {
    pub fn source(&self, namespace: &str, table: &str) -> Result<TableSource> {
        let ident = TableIdent::from_strs(namespace.split('.').chain([table]));
        let ident = ident.map_err(|error| Error::invalid(error.message()))?;
        Ok(TableSource::catalog(self.0.clone(), ident))
    }
}

impl CatalogProvider for LazyCatalog {
    fn schema_names(&self) -> Vec<String> {
        vec![]
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        Some(Arc::new(LazyNamespace { catalog: self.clone(), name: name.to_owned() }))
    }
}

#[derive(Debug)]
struct LazyNamespace {
    catalog: LazyCatalog,
    name: String,
}

#[async_trait]
impl SchemaProvider for LazyNamespace {
    fn table_names(&self) -> Vec<String> {
        vec![]
    }

    async fn table(&self, name: &str) -> DataFusionResult<Option<Arc<dyn TableProvider>>> {
        // DataFusion also looks up the names of table functions, in the default namespace.
        if Function::ALL.iter().any(|function| function.name() == name) && self.name == "public" {
            return Ok(None);
        }
        let source = self.catalog.source(&self.name, name)?;
        let Some(loaded) = source.load_if_in_catalog().await? else { return Ok(None) };
        Ok(Some(Arc::new(CurrentRows::new(source, &loaded)?)))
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
