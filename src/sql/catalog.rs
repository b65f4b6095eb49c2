//! An Iceberg catalog in a session, which loads only the tables that a query names.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{CatalogProvider, SchemaProvider, TableProvider};
use datafusion::error::Result as DataFusionResult;
use datafusion::prelude::SessionContext;
use iceberg::{Catalog, ErrorKind, TableIdent};

use super::functions::Function;
use super::tables::CurrentRows;
use crate::catalog::{TableSource, catalog_failed};
use crate::model::{Error, Result};

/// Makes the tables of `catalog` available as `name.namespace.table`.
///
/// Nothing is listed or loaded until a query names a table. A nested namespace is
/// `name."a.b".table`, or `'name.a.b.table'` in a change function.
pub fn register_catalog(ctx: &SessionContext, name: &str, catalog: Arc<dyn Catalog>) {
    ctx.register_catalog(name, Arc::new(LazyCatalog(catalog)));
}

#[derive(Clone)]
pub(super) struct LazyCatalog(Arc<dyn Catalog>);

/// A catalog's own `Debug` may hold credentials.
impl fmt::Debug for LazyCatalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("LazyCatalog")
    }
}

impl LazyCatalog {
    pub fn source(&self, namespace: &str, table: &str) -> Result<TableSource> {
        Ok(TableSource::catalog(self.0.clone(), ident(namespace, table)?))
    }
}

fn ident(namespace: &str, table: &str) -> Result<TableIdent> {
    TableIdent::from_strs(namespace.split('.').chain([table]))
        .map_err(|error| Error::invalid(error.message()))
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
        let (catalog, ident, source) =
            (&self.catalog.0, ident(&self.name, name)?, self.catalog.source(&self.name, name)?);
        let loaded = match catalog.load_table(&ident).await {
            Ok(table) => source.adopt(&table, Arc::default()).await,
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::TableNotFound | ErrorKind::NamespaceNotFound
                ) =>
            {
                return Ok(None);
            }
            Err(error) => Err(catalog_failed(catalog.as_ref(), &ident, error).await),
        };
        let loaded = loaded.map_err(|error| error.in_table(source.name()))?;
        Ok(Some(Arc::new(CurrentRows::new(source, &loaded)?)))
    }

    fn table_exist(&self, _: &str) -> bool {
        false
    }
}
