//! A view that is given as SQL. It is planned again whenever its tables' columns change.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList,
    MemorySchemaProvider,
};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, TableScan};
use datafusion::prelude::{SQLOptions, SessionContext};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use itertools::Itertools;

use super::extension::register;
use super::provider::open_scans;
use super::resolve::register_table;
use super::statement::sql_with_options;
use super::workaround::with_rules;
#[cfg(feature = "lake-catalog")]
use crate::catalog::TableResolver;
use crate::catalog::TableSource;
use crate::model::Result;
use crate::view::{Definition, ScannedTable, definition_of, source_of};

#[derive(Default)]
struct QueryView {
    query: String,
    tables: Vec<(String, TableSource)>,
    /// `CREATE VIEW` statements that come before the query.
    views: Vec<String>,
    #[cfg(feature = "lake-catalog")]
    resolver: Option<Arc<TableResolver>>,
}

impl TableSource {
    /// The view whose rows are those of `query`, which reads `tables` under these names. Unlike a
    /// `DataFrame`, it is planned again when their columns change.
    ///
    /// ```
    /// use datafusion_iceberg_changes::TableSource;
    ///
    /// let orders = TableSource::path("s3://lake/shop/orders");
    /// TableSource::query("SELECT status, count(*) AS orders FROM orders GROUP BY 1", [("orders", orders)]);
    /// ```
    pub fn query(
        query: impl Into<String>,
        tables: impl IntoIterator<Item = (impl Into<String>, TableSource)>,
    ) -> Self {
        let tables = tables.into_iter().map(|(name, source)| (name.into(), source)).collect();
        source_of(QueryView { query: query.into(), tables, ..Default::default() })
    }
}

#[cfg(feature = "lake-catalog")]
impl TableResolver {
    /// As [`TableSource::query`], for a query that may also name this resolver's tables, and the
    /// views that the `CREATE VIEW` statements in `views` make.
    pub fn view(
        self: &Arc<Self>,
        query: &str,
        views: Vec<String>,
        tables: Vec<(String, TableSource)>,
    ) -> TableSource {
        source_of(QueryView {
            query: query.to_owned(),
            tables,
            views,
            resolver: Some(self.clone()),
        })
    }
}

/// `statement` without its comments and layout.
fn words(statement: &str) -> String {
    let tokens = Tokenizer::new(&GenericDialect, statement).with_unescape(false).tokenize();
    let is_word = |token: &&Token| !matches!(token, Token::Whitespace(_) | Token::SemiColon);
    tokens.map_or_else(|_| statement.to_owned(), |tokens| tokens.iter().filter(is_word).join(" "))
}

#[async_trait]
impl Definition for QueryView {
    fn text(&self) -> String {
        let inner = self.tables.iter().filter_map(|(name, source)| {
            Some(format!("{name} {}", definition_of(source).ok()?.text()))
        });
        inner
            .sorted()
            .chain(self.views.iter().chain([&self.query]).map(|statement| words(statement)))
            .join(";")
    }

    async fn plan(&self, state: &SessionState) -> Result<(LogicalPlan, SessionState)> {
        let (mut own, defaults) = (state.clone(), &state.config_options().catalog);
        let (catalogs, catalog) = (MemoryCatalogProviderList::new(), MemoryCatalogProvider::new());
        catalog.register_schema(&defaults.default_schema, Arc::new(MemorySchemaProvider::new()))?;
        catalogs.register_catalog(defaults.default_catalog.clone(), Arc::new(catalog));
        own.register_catalog_list(Arc::new(catalogs));
        let ctx = SessionContext::new_with_state(own);
        if with_rules(state).is_none() {
            register(&ctx)?;
        }
        for (name, source) in &self.tables {
            register_table(&ctx, name, source.clone()).await?;
        }
        #[cfg(feature = "lake-catalog")]
        if let Some(resolver) = &self.resolver {
            resolver.register_for(&ctx, &self.views.iter().chain([&self.query]).join(";")).await?;
        }
        let only_ddl = SQLOptions::new().with_allow_dml(false).with_allow_statements(false);
        for view in &self.views {
            sql_with_options(&ctx, view, only_ddl).await?;
        }
        let (state, plan) =
            sql_with_options(&ctx, &self.query, only_ddl.with_allow_ddl(false)).await?.into_parts();
        Ok((plan, state))
    }

    async fn open(
        &self,
        scans: &[TableScan],
        state: &SessionState,
    ) -> Result<Vec<Option<ScannedTable>>> {
        open_scans(scans, state).await
    }
}
