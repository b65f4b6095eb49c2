//! `CREATE EXTERNAL TABLE name STORED AS ICEBERG LOCATION 'path'`.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider, TableProviderFactory};
use datafusion::error::Result as DataFusionResult;
use datafusion::logical_expr::CreateExternalTable;

use super::lookup::{Found, open};
use crate::catalog::TableSource;
use crate::model::{Error, Result};
use crate::sql::access::{TableRequest, check_paths_allowed};
use crate::sql::provider::{QueryTables, TableRowsProvider};

#[derive(Debug)]
pub(crate) struct IcebergFactory;

#[async_trait]
impl TableProviderFactory for IcebergFactory {
    async fn create(
        &self,
        session: &dyn Session,
        statement: &CreateExternalTable,
    ) -> DataFusionResult<Arc<dyn TableProvider>> {
        let name = statement.name.to_string();
        let rows = create(session, statement, &name).await;
        Ok(Arc::new(rows.map_err(|error| error.in_table(&name))?))
    }
}

async fn create(
    session: &dyn Session,
    statement: &CreateExternalTable,
    name: &str,
) -> Result<TableRowsProvider> {
    check_paths_allowed(session)?;
    if !statement.schema.fields().is_empty()
        || !statement.table_partition_cols.is_empty()
        || !statement.order_exprs.is_empty()
        || statement.unbounded
    {
        return Err(Error::invalid(
            "an Iceberg table describes itself; drop the columns, PARTITIONED BY, WITH ORDER and UNBOUNDED",
        ));
    }
    let mut source = TableSource::path(&statement.location);
    for (key, value) in &statement.options {
        // DataFusion puts this before a key without a dot.
        source = match (key.trim_start_matches("format."), value.to_lowercase().parse()) {
            ("guess_version", Ok(guess_version)) => source.with_guess_version(guess_version),
            _ => return Err(Error::invalid("the only option is 'guess_version', true or false")),
        };
    }
    // The hook is asked for the path at each use, whatever name the statement gives it.
    let request = TableRequest::of_path(source, session);
    let Found { request, source, table, policy } =
        open(request, name, session, &QueryTables::default()).await?;
    TableRowsProvider::current(request, source, &table, policy)
}
