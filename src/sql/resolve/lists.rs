//! A catalog's namespaces and tables, without blocking, and as far as the access hook shows them.

use datafusion::catalog::CatalogProvider;
use datafusion::common::TableReference;
use datafusion::execution::SessionState;
use itertools::Itertools;

use super::catalog::LazyCatalog;
use super::lookup::{Entry, entry};
use crate::model::Result;
use crate::sql::access::{hook_of, resolved};

pub(crate) async fn namespaces_of(catalog: &dyn CatalogProvider) -> Result<Vec<String>> {
    match catalog.downcast_ref::<LazyCatalog>() {
        Some(lake) => lake.catalog.namespaces().await,
        None => Ok(catalog.schema_names().into_iter().sorted().collect()),
    }
}

pub(crate) async fn tables_of(
    catalog: &dyn CatalogProvider,
    namespace: &str,
) -> Result<Vec<String>> {
    match catalog.downcast_ref::<LazyCatalog>() {
        Some(lake) => lake.catalog.tables(namespace).await,
        None => {
            Ok(catalog.schema(namespace).iter().flat_map(|s| s.table_names()).sorted().collect())
        }
    }
}

/// `tables`, less the Iceberg tables that the hook does not grant.
pub(crate) async fn granted_among(
    state: &SessionState,
    catalog: &str,
    namespace: &str,
    tables: Vec<String>,
) -> Result<Vec<String>> {
    let Some(hook) = hook_of(state) else { return Ok(tables) };
    let mut granted = Vec::new();
    for table in tables {
        let place = resolved(TableReference::full(catalog, namespace, table.as_str()), state);
        let is_granted = match entry(state, &place, false).await? {
            Entry::Iceberg(request) => matches!(hook.grant(&request, state).await, Ok(Some(_))),
            Entry::Other(_) => true,
        };
        granted.extend(is_granted.then_some(table));
    }
    Ok(granted)
}
