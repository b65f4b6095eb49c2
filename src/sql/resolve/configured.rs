//! Gives a session the tables and catalogs of a [`TableResolver`] that a query may name.

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{CatalogProvider, SchemaProvider, TableProvider};
use datafusion::error::Result as DataFusionResult;
use datafusion::prelude::SessionContext;
use itertools::Itertools;

use super::catalog::{LocalFirst, register_catalog};
use super::table::register_table;
use crate::catalog::{GuessVersions, TableResolver};
use crate::model::{Error, Result};
use crate::sql::provider::TableRowsProvider;

impl TableResolver {
    /// Registers the tables and catalogs that `query` may name. No catalog is contacted.
    ///
    /// `NAMESPACE.TABLE` then means a table of the session, or else one of the default catalog.
    /// Call it before each query of a session.
    pub async fn register_for(&self, ctx: &SessionContext, query: &str) -> Result<()> {
        if self.guesses_versions() {
            ctx.state_ref().write().config_mut().set_extension(Arc::new(GuessVersions));
        }
        let session_catalog = ctx.copied_config().options().catalog.default_catalog.clone();
        let earlier = ctx.catalog(&session_catalog);
        let earlier = earlier.as_ref().and_then(|catalog| catalog.downcast_ref::<LocalFirst>());
        if let Some(both) = earlier {
            ctx.register_catalog(session_catalog, both.local.clone());
        }
        let in_query = words_of(query);
        self.register_tables(ctx, &in_query).await?;
        // The name of a catalog's table always has a dot.
        let lists_tables = in_query.contains("show") && in_query.contains("tables");
        if self.chosen_catalog().is_some() || query.contains('.') || lists_tables {
            self.register_catalogs(ctx, query)?;
        }
        Ok(())
    }

    async fn register_tables(
        &self,
        ctx: &SessionContext,
        in_query: &HashSet<String>,
    ) -> Result<()> {
        let (mentioned, others): (Vec<_>, Vec<_>) =
            self.named_tables().partition(|table| words_of(table.name()).is_subset(in_query));
        // A query that mentions none has a typo, and its error should list them all.
        let is_mentioned = !mentioned.is_empty();
        for table in if is_mentioned { mentioned } else { others } {
            match ctx.table_provider(table.name()).await {
                // Its columns may have changed since an earlier query.
                Ok(earlier) if earlier.is::<TableRowsProvider>() && is_mentioned => {
                    drop(ctx.deregister_table(table.name())?)
                }
                Ok(_) => continue,
                Err(_) => {}
            }
            register_table(ctx, table.name(), table.clone()).await?;
        }
        Ok(())
    }

    fn register_catalogs(&self, ctx: &SessionContext, query: &str) -> Result<()> {
        let (configured, default) = (self.configured_catalogs()?, self.default_catalog()?);
        let qualifiers = first_parts_of_long_names(query);
        let spellings = |name: &str| {
            let name = name.to_lowercase();
            qualifiers.iter().filter(move |spelling| spelling.to_lowercase() == name)
        };
        let named = configured.iter().copied().filter(|name| spellings(name).next().is_some());
        let with_own = self.chosen_catalog().or(named.exactly_one().ok()).unwrap_or(default);
        let with_own_key = with_own.to_lowercase();

        let others = configured.iter().copied().filter(|name| *name != with_own_key);
        for name in others.chain([with_own]) {
            match self.open(name, name == with_own)? {
                Some(catalog) => {
                    register_catalog(ctx, &name.to_lowercase(), catalog.clone());
                    for spelling in spellings(name) {
                        register_catalog(ctx, spelling, catalog.clone());
                    }
                }
                None if self.chosen_catalog().is_some() => return Err(self.unknown_catalog(name)),
                None => {}
            }
        }

        let lake = ctx.catalog(&default.to_lowercase());
        for name in qualifiers.iter().filter(|name| self.is_slip_for_a_catalog(name)) {
            if ctx.catalog(&name.to_lowercase()).is_none() {
                let (namespace, error) = (name.clone(), self.unknown_catalog(name));
                let misspelt = Arc::new(Misspelt { default: lake.clone(), namespace, error });
                ctx.register_catalog(name.to_lowercase(), misspelt);
            }
        }
        let session_catalog = ctx.copied_config().options().catalog.default_catalog.clone();
        if let (Some(local), Some(lake)) = (ctx.catalog(&session_catalog), lake) {
            let lake_name = default.to_lowercase();
            ctx.register_catalog(session_catalog, Arc::new(LocalFirst { local, lake, lake_name }));
        }
        Ok(())
    }
}

fn words_of(text: &str) -> HashSet<String> {
    let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    words.filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

/// The `a` of each `a.b.c` in `query`, as it is written: all that could be a catalog's name.
fn first_parts_of_long_names(query: &str) -> Vec<String> {
    let unquoted = query.replace(['"', '`'], "");
    let names = unquoted.split(|c: char| !c.is_alphanumeric() && !"_-.".contains(c));
    let long = names.filter_map(|name| name.split_once('.')).filter(|(_, rest)| rest.contains('.'));
    long.map(|(first, _)| first.to_owned()).unique().collect()
}

/// Stands under a near miss of a catalog's name. Unless that begins a nested namespace of the
/// default catalog, looking a table up in it is an error that suggests the right name.
#[derive(Clone, Debug)]
struct Misspelt {
    default: Option<Arc<dyn CatalogProvider>>,
    namespace: String,
    error: Error,
}

impl CatalogProvider for Misspelt {
    fn schema_names(&self) -> Vec<String> {
        vec![]
    }

    fn schema(&self, name: &str) -> Option<Arc<dyn SchemaProvider>> {
        Some(Arc::new(Misspelt { namespace: format!("{}.{name}", self.namespace), ..self.clone() }))
    }
}

#[async_trait]
impl SchemaProvider for Misspelt {
    fn table_names(&self) -> Vec<String> {
        vec![]
    }

    async fn table(&self, name: &str) -> DataFusionResult<Option<Arc<dyn TableProvider>>> {
        if let Some(nested) = self.default.as_ref().and_then(|lake| lake.schema(&self.namespace))
            && let Some(table) = nested.table(name).await?
        {
            return Ok(Some(table));
        }
        Err(self.error.clone().into())
    }

    fn table_exist(&self, _: &str) -> bool {
        false
    }
}
