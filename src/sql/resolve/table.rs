//! Gives an Iceberg table a name in a session.

use std::sync::Arc;

use datafusion::catalog::{MemoryCatalogProvider, MemorySchemaProvider, TableProvider};
use datafusion::datasource::ViewTable;
use datafusion::prelude::SessionContext;

use crate::catalog::TableSource;
use crate::model::Result;
use crate::sql::access::resolved;
use crate::sql::provider::TableRowsProvider;
use crate::view::definition_of;

/// Gives an Iceberg table a name in the session, for the change functions and for plain queries.
///
/// The functions see its latest commit and columns. `SELECT * FROM name` sees the latest
/// commit, with the columns that the table has now. A schema or catalog in `name` is created
/// if the session lacks it.
pub async fn register_table(
    ctx: &SessionContext,
    name: &str,
    source: impl Into<TableSource>,
) -> Result<()> {
    let state = ctx.state();
    let source = source.into().with_name(name);
    let table: Arc<dyn TableProvider> = match definition_of(&source) {
        Ok(view) => Arc::new(ViewTable::new(view.plan(&state).await?.0, None)),
        Err(_) => Arc::new(TableRowsProvider::try_new(&state, source).await?),
    };
    let place = resolved(name.into(), &state);
    let catalog = ctx.catalog(&place.catalog).unwrap_or_else(|| {
        let catalog = Arc::new(MemoryCatalogProvider::new());
        ctx.register_catalog(&*place.catalog, catalog.clone());
        catalog
    });
    if catalog.schema(&place.schema).is_none() {
        catalog.register_schema(&place.schema, Arc::new(MemorySchemaProvider::new()))?;
    }
    ctx.register_table(name, table)?;
    Ok(())
}
