//! Iceberg tables in a session: registering them, and finding the one that a call names.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{MemoryCatalogProvider, MemorySchemaProvider, Session, TableProvider};
use datafusion::common::TableReference;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use itertools::Itertools;

use super::ChangesTableProvider;
use super::catalog::LazyCatalog;
use crate::catalog::TableSource;
use crate::model::{Error, Result, arrow_schema, one_of};
use crate::request::BoundFeed;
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

/// A table's current rows: the inserts of one step from the empty table.
#[derive(Debug)]
pub(crate) struct CurrentRows {
    pub inserts: ChangesTableProvider,
    schema: SchemaRef,
}

impl CurrentRows {
    pub fn new(source: TableSource, table: &LoadedTable) -> Result<Self> {
        Self::with_schema(source, table, table.current_schema_id())
    }

    pub fn with_schema(source: TableSource, table: &LoadedTable, schema_id: i32) -> Result<Self> {
        let inserts = ChangesTableProvider::from(BoundFeed::whole_table(source, table, schema_id)?);
        Ok(Self { schema: arrow_schema(&inserts.output().columns), inserts })
    }
}

#[async_trait]
impl TableProvider for CurrentRows {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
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
        let all = (0..self.schema.fields().len()).collect();
        self.inserts.scan(session, projection.or(Some(&all)), filters, limit).await
    }
}

/// How to call the table `name` in an error. A URL may hold credentials.
pub(super) fn shown(name: &str) -> String {
    TableSource::path(name).name().to_owned()
}

/// The table that `name` names in the session, or else as a path.
pub(super) async fn find(state: &SessionState, name: &str) -> Result<(TableSource, LoadedTable)> {
    let load = async |source: TableSource| Ok((source.clone(), source.load(state).await?));
    let idents = Parser::new(&GenericDialect)
        .try_with_sql(name)
        .and_then(|mut parser| parser.parse_multipart_identifier());
    // Each part as it is written, and as SQL would read it.
    let (written, folded): (Vec<String>, Vec<String>) = match idents {
        Ok(idents) => {
            let fold = |ident: &datafusion::sql::sqlparser::ast::Ident| {
                ident.quote_style.map_or(ident.value.to_lowercase(), |_| ident.value.clone())
            };
            idents.iter().map(|ident| (ident.value.clone(), fold(ident))).unzip()
        }
        Err(_) if name.contains('/') => (vec![name.to_owned()], vec![name.to_owned()]),
        Err(_) => name.split('.').map(|part| (part.to_owned(), part.to_lowercase())).unzip(),
    };
    let mut failure = None;
    for parts in [&written, &folded, &vec![name.to_owned()]].into_iter().unique() {
        if let Some(source) = in_session(state, name, parts).await? {
            match load(source).await {
                Err(error @ Error::InvalidRequest(_)) => failure = failure.or(Some(error)),
                found => return found,
            }
        }
    }
    let path = match &written[..] {
        [only] => only,
        _ => name,
    };
    match load(TableSource::path(path)).await {
        Err(Error::InvalidRequest(_)) if !path.contains('/') && !path.ends_with(".json") => {
            Err(failure.unwrap_or_else(|| unknown_table(state, name)))
        }
        found => found,
    }
}

async fn in_session(
    state: &SessionState,
    name: &str,
    parts: &[String],
) -> Result<Option<TableSource>> {
    let defaults = &state.config_options().catalog;
    let catalogs = state.catalog_list();
    let Some((table, qualifiers)) = parts.split_last().filter(|_| !name.contains("://")) else {
        return Ok(None);
    };
    let (catalog, namespace) = match qualifiers {
        [] => (
            catalogs.catalog(&defaults.default_catalog),
            std::slice::from_ref(&defaults.default_schema),
        ),
        [catalog, namespace @ ..]
            if !namespace.is_empty()
                && let Some(catalog) = catalogs.catalog(catalog) =>
        {
            (Some(catalog), namespace)
        }
        namespace => (catalogs.catalog(&defaults.default_catalog), namespace),
    };
    let Some(catalog) = catalog else { return Ok(None) };
    let namespace = namespace.join(".");
    if let Some(lazy) = catalog.downcast_ref::<LazyCatalog>() {
        return Ok((!table.contains('/'))
            .then(|| lazy.source(&namespace, table))
            .transpose()?
            .map(|source| source.with_name(name)));
    }
    let Some(schema) = catalog.schema(&namespace) else { return Ok(None) };
    let Some(provider) = schema.table(table).await? else { return Ok(None) };
    let feed = provider
        .downcast_ref::<CurrentRows>()
        .map(|rows| &rows.inserts)
        .or(provider.downcast_ref());
    let source = feed.map(|feed| feed.feed.source.clone().with_name(name));
    #[cfg(feature = "iceberg-datafusion")]
    let source = source.or_else(|| TableSource::provider(name, provider));
    source.map(Some).ok_or_else(|| {
        let mut message =
            "this is not an Iceberg table; register one with `register_table`".to_owned();
        if cfg!(not(feature = "iceberg-datafusion")) {
            message += ", or turn on the `iceberg-datafusion` feature for that crate's tables";
        }
        Error::invalid(message)
    })
}

fn unknown_table(state: &SessionState, name: &str) -> Error {
    let defaults = &state.config_options().catalog;
    let mut known = Vec::new();
    for catalog_name in state.catalog_list().catalog_names() {
        let Some(catalog) = state.catalog_list().catalog(&catalog_name) else { continue };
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
    Error::invalid(format!(
        "no such table or path; name a table's folder, or a table of the session ({})",
        one_of(name, known)
    ))
}
