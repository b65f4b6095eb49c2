//! A read-only catalog of the kind that its properties describe, which connects on first use.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use iceberg::{NamespaceIdent, TableIdent};
use tokio::sync::OnceCell;

use super::settings::Settings;
use crate::catalog::locator::{CatalogRef, Entry, Locator};
use crate::model::{Result, one_of};

/// A REST, SQL, Glue or Hive catalog for reading, whose tables are read through
/// [`LakeStores`](crate::LakeStores).
///
/// It takes PyIceberg's properties, renews an expired OAuth token, and uses vended credentials.
/// Wrong properties are an error of the first call.
///
/// ```
/// use std::sync::Arc;
///
/// use datafusion::prelude::SessionContext;
/// use datafusion_iceberg_changes::{LakeCatalog, register_catalog};
///
/// let catalog = LakeCatalog::new("prod", [("uri", "sqlite:///catalog.db")]);
/// register_catalog(&SessionContext::new(), "prod", Arc::new(catalog));
/// ```
pub struct LakeCatalog {
    settings: Settings,
    connection: OnceCell<Box<dyn Locator>>,
}

impl LakeCatalog {
    /// The catalog that `properties` describe. A SQL catalog keeps its tables under `name`.
    pub fn new(
        name: impl Into<String>,
        properties: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let settings = Settings { name: name.into(), properties: properties.into_iter().collect() };
        LakeCatalog { settings, connection: OnceCell::new() }
    }

    async fn connection(&self) -> Result<&dyn Locator> {
        let connection = self.connection.get_or_try_init(|| connect(self.settings.clone()));
        Ok(self.settings.in_time(connection).await??.as_ref())
    }

    /// The other kinds notice a stall themselves, so a slow answer of theirs may take any time.
    async fn in_time<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        match kind_of(&self.settings).as_str() {
            "sql" | "jdbc" => self.settings.in_time(call).await?,
            _ => call.await,
        }
    }
}

fn kind_of(settings: &Settings) -> String {
    match (settings.properties.get("type"), settings.properties.get("uri")) {
        (Some(kind), _) => kind.to_lowercase(),
        (None, Some(uri)) if uri.starts_with("thrift") => "hive".to_owned(),
        (None, Some(uri)) if !uri.starts_with("http") => "sql".to_owned(),
        (None, _) => "rest".to_owned(),
    }
}

async fn connect(settings: Settings) -> Result<Box<dyn Locator>> {
    let kind = kind_of(&settings);
    match kind.as_str() {
        #[cfg(feature = "rest-catalog")]
        "rest" => Ok(Box::new(super::rest::RestCatalog::connect(settings).await?)),
        #[cfg(feature = "sql-catalog")]
        "sql" | "jdbc" => Ok(Box::new(super::sql::SqlCatalog::connect(settings).await?)),
        #[cfg(feature = "glue-catalog")]
        "glue" => Ok(Box::new(super::glue::GlueCatalog::connect(settings).await?)),
        #[cfg(feature = "hive-catalog")]
        "hive" => Ok(Box::new(super::hive::HiveCatalog::new(settings)?)),
        _ => Err(settings.refused(format!(
            "type '{kind}' is not supported, or its cargo feature is off; {}",
            one_of(&kind, ["rest", "sql", "glue", "hive"])
        ))),
    }
}

#[async_trait]
impl Locator for LakeCatalog {
    async fn locate(&self, table: &TableIdent, last: Option<&Entry>) -> Result<Option<Entry>> {
        self.in_time(async { self.connection().await?.locate(table, last).await }).await
    }

    async fn tables(&self, namespace: &NamespaceIdent) -> Result<Vec<String>> {
        self.in_time(async { self.connection().await?.tables(namespace).await }).await
    }

    async fn namespaces(&self, parent: Option<&NamespaceIdent>) -> Result<Vec<NamespaceIdent>> {
        self.in_time(async { self.connection().await?.namespaces(parent).await }).await
    }
}

impl From<Arc<LakeCatalog>> for CatalogRef {
    fn from(catalog: Arc<LakeCatalog>) -> Self {
        CatalogRef { address: Arc::as_ptr(&catalog).addr(), locator: catalog }
    }
}

impl fmt::Debug for LakeCatalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LakeCatalog").field("name", &self.settings.name).finish_non_exhaustive()
    }
}
