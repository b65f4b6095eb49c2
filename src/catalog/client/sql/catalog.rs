//! Looks tables up in `iceberg_tables`.

use async_trait::async_trait;
use iceberg::{NamespaceIdent, TableIdent};
use itertools::Itertools;

use super::database::{Database, TextRow};
use crate::catalog::client::settings::Settings;
use crate::catalog::locator::{Entry, Locator, catalog_backend};
use crate::model::{Result, one_of};
use crate::storage::Backend;

pub(in crate::catalog) struct SqlCatalog {
    database: Database,
    /// As the database spells it.
    name: String,
    backend: Backend,
}

impl SqlCatalog {
    pub async fn connect(settings: Settings) -> Result<Self> {
        let database = Database::new(settings.clone())?;
        let query = "SELECT DISTINCT catalog_name FROM iceberg_tables ORDER BY 1";
        let name = stored_name(&settings, database.column(query, &[]).await?)?;
        let backend = catalog_backend(&settings.properties);
        Ok(SqlCatalog { database, name, backend })
    }
}

/// The one of `stored` that is the catalog's name. Letter case counts only between several.
fn stored_name(settings: &Settings, stored: Vec<String>) -> Result<String> {
    let name = &settings.name;
    if stored.contains(name) {
        return Ok(name.clone());
    }
    let alike = stored.iter().filter(|other| other.to_lowercase() == name.to_lowercase());
    match alike.collect_vec()[..] {
        [only] => Ok(only.clone()),
        [] => Err(settings.refused(format!(
            "its database has no table under the catalog name `{name}` ({})",
            one_of(name, &stored)
        ))),
        ref several => Err(settings.refused(format!(
            "its database has the catalogs {}, so spell the name as one of those",
            several.iter().join(" and ")
        ))),
    }
}

#[async_trait]
impl Locator for SqlCatalog {
    async fn locate(&self, table: &TableIdent, _: Option<&Entry>) -> Result<Option<Entry>> {
        let query = "SELECT * FROM iceberg_tables \
                     WHERE catalog_name = $1 AND table_namespace = $2 AND table_name = $3";
        let namespace = table.namespace().join(".");
        let rows = self.database.select(query, &[&self.name, &namespace, table.name()]).await?;
        let location =
            rows.into_iter().filter(is_table).find_map(|mut row| row.remove("metadata_location"));
        Ok(location.map(|location| Entry::of_file(location, &self.backend)))
    }

    async fn tables(&self, namespace: &NamespaceIdent) -> Result<Vec<String>> {
        let query = "SELECT * FROM iceberg_tables \
                     WHERE catalog_name = $1 AND table_namespace = $2 ORDER BY table_name";
        let rows = self.database.select(query, &[&self.name, &namespace.join(".")]).await?;
        Ok(rows
            .into_iter()
            .filter(is_table)
            .filter_map(|mut row| row.remove("table_name"))
            .collect())
    }

    async fn namespaces(&self, parent: Option<&NamespaceIdent>) -> Result<Vec<NamespaceIdent>> {
        if parent.is_some() {
            return Ok(Vec::new());
        }
        let query = "SELECT DISTINCT table_namespace FROM iceberg_tables WHERE catalog_name = $1 ORDER BY 1";
        let names = self.database.column(query, &[&self.name]).await?;
        Ok(names.into_iter().map(NamespaceIdent::new).collect())
    }
}

/// Only catalogs that can hold views have the column `iceberg_type`, so no query names it.
fn is_table(row: &TextRow) -> bool {
    row.get("iceberg_type").is_none_or(|kind| kind == "TABLE")
}
