//! Finds the table that a call names.

use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use itertools::Itertools;

use super::catalog::LazyCatalog;
use crate::catalog::TableSource;
use crate::model::{Error, Result, one_of};
use crate::sql::provider::CurrentRows;
use crate::sql::provider::QueryTables;
use crate::table::LoadedTable;

/// How to call the table `name` in an error. A URL may hold credentials.
pub(crate) fn shown(name: &str) -> String {
    TableSource::path(name).name().to_owned()
}

/// Where and how one call looks for its table.
pub(crate) struct Lookup<'a> {
    pub state: &'a SessionState,
    pub tables: &'a QueryTables,
    pub guess_version: bool,
}

impl Lookup<'_> {
    async fn load(&self, source: TableSource) -> Result<(TableSource, LoadedTable)> {
        let source = if self.guess_version { source.with_guess_version(true) } else { source };
        let table = self.tables.load(&source, self.state).await?;
        Ok((source, table))
    }

    /// The table that `name` names in the session, or else as a path.
    pub async fn find(&self, name: &str) -> Result<(TableSource, LoadedTable)> {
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
            if let Some(source) = in_session(self.state, name, parts).await? {
                match self.load(source).await {
                    Err(error @ Error::InvalidRequest(_)) => failure = failure.or(Some(error)),
                    found => return found,
                }
            }
        }
        let path = match &written[..] {
            [only] => only,
            _ => name,
        };
        let is_path =
            path.contains('/') || path.ends_with(".json") || std::path::Path::new(path).exists();
        match self.load(TableSource::path(path)).await {
            Err(Error::InvalidRequest(_)) if !is_path => {
                Err(failure.unwrap_or_else(|| unknown_table(self.state, name)))
            }
            found => found,
        }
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
