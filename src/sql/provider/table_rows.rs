//! Iceberg tables in a session, and their rows now or at a bound.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{MemoryCatalogProvider, MemorySchemaProvider, Session, TableProvider};
use datafusion::common::TableReference;
use datafusion::datasource::provider_as_source;
use datafusion::error::Result as DataFusionResult;
use datafusion::logical_expr::{
    Expr, LogicalPlan, TableProviderFilterPushDown, TableScan, TableType,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;

use super::changes::ChangesTableProvider;
use super::query_tables::QueryTables;
use crate::catalog::TableSource;
use crate::model::{Bound, ChangesOptions, Error, Result, arrow_schema, printable};
use crate::request::{BoundFeed, Bounds, Window};
use crate::sql::marks::Mark;
use crate::table::LoadedTable;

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
    let (state, source) = (ctx.state(), source.into().with_name(name));
    let table = CurrentRows::new(source.clone(), &source.load(&state).await?)?;
    let defaults = &state.config_options().catalog;
    let place =
        TableReference::from(name).resolve(&defaults.default_catalog, &defaults.default_schema);
    let catalog = ctx.catalog(&place.catalog).unwrap_or_else(|| {
        let catalog = Arc::new(MemoryCatalogProvider::new());
        ctx.register_catalog(&*place.catalog, catalog.clone());
        catalog
    });
    if catalog.schema(&place.schema).is_none() {
        catalog.register_schema(&place.schema, Arc::new(MemorySchemaProvider::new()))?;
    }
    ctx.register_table(name, Arc::new(table))?;
    Ok(())
}

/// A table's rows, now or at a bound: the inserts of one step from the empty table.
#[derive(Clone, Debug)]
pub(crate) struct CurrentRows {
    pub inserts: ChangesTableProvider,
    mark: Arc<Mark>,
    /// Whether it needs a scan of its own name. DataFusion compares scans by name, and would
    /// otherwise answer two `table_at()` in one query with the same rows.
    needs_name: bool,
}

impl CurrentRows {
    /// `table` was loaded from `source` just now, so a query that is being planned need not again.
    pub fn new(source: TableSource, table: &LoadedTable) -> Result<Self> {
        QueryTables::planning().offer(&source, table);
        Self::with_schema(source, table, Bound::Open, table.current_schema_id())
    }

    /// The rows at `bound`, with the columns of a feed to it. Spark's `AS OF` takes no other name
    /// than a ref's, and no time before the first snapshot: it says that a snapshot `must_exist`.
    pub async fn at(
        source: TableSource,
        table: &LoadedTable,
        bound: Bound,
        must_exist: bool,
    ) -> Result<Self> {
        let bounds = Bounds { from: Bound::Open, to: bound.clone(), may_rewind: false };
        let window = Window::resolve(table, &bounds, &ChangesOptions::new().with_net(true)).await?;
        match &bound {
            Bound::Named(name) if must_exist && table.refs().all(|(other, _)| other != name) => {
                return Err(Error::invalid(format!(
                    "the version {bound} is no snapshot id, branch or tag; table_at() takes any bound"
                )));
            }
            _ if must_exist && window.to.is_none() => {
                return Err(Error::invalid(format!("the table had no snapshot as of {bound}")));
            }
            _ => {}
        }
        Ok(Self { needs_name: true, ..Self::with_schema(source, table, bound, window.schema_id)? })
    }

    pub fn with_schema(
        source: TableSource,
        table: &LoadedTable,
        at: Bound,
        schema_id: i32,
    ) -> Result<Self> {
        let inserts =
            ChangesTableProvider::from(BoundFeed::whole_table(source, table, at, schema_id)?);
        Ok(Self {
            mark: Mark::of_table(&arrow_schema(&inserts.output().columns)),
            inserts,
            needs_name: false,
        })
    }
}

#[async_trait]
impl TableProvider for CurrentRows {
    fn schema(&self) -> SchemaRef {
        self.mark.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        if !self.needs_name {
            return None;
        }
        let name = TableReference::bare(printable(&format!("rows of {}", self.inserts.feed.name)));
        let source = provider_as_source(Arc::new(Self { needs_name: false, ..self.clone() }));
        let scan = TableScan::try_new(name, source, None, vec![], None).ok()?;
        Some(Cow::Owned(LogicalPlan::TableScan(scan)))
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> DataFusionResult<Vec<TableProviderFilterPushDown>> {
        // A column that shares its name with a change column is ambiguous to the feed.
        match self.inserts.output().check_names() {
            Ok(()) => self.inserts.supports_filters_pushdown(filters),
            Err(_) => Ok(vec![TableProviderFilterPushDown::Unsupported; filters.len()]),
        }
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        let all = (0..self.mark.schema.fields().len()).collect();
        self.inserts.scan(session, projection.or(Some(&all)), filters, limit).await
    }
}
