//! A read-only catalog that connects on first use, and again when its token has expired.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use iceberg::table::Table;
use iceberg::{
    Catalog, ErrorKind, Namespace, NamespaceIdent, TableCommit, TableCreation, TableIdent,
};
use tokio::sync::Mutex;

use crate::model::{Error, one_of};
use crate::storage::Properties;

pub(super) type Result<T, E = iceberg::Error> = std::result::Result<T, E>;

/// The longest that one call may take, with connecting and reading the table's metadata.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);

/// A REST or SQL catalog for reading, whose tables are read through [`LakeStores`](crate::LakeStores).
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
    name: String,
    properties: Properties,
    connection: Mutex<Option<Arc<dyn Connection>>>,
}

/// An open catalog of one kind.
#[async_trait]
pub(super) trait Connection: Send + Sync {
    fn catalog(&self) -> &dyn Catalog;

    async fn load_table(&self, table: &TableIdent) -> Result<Table> {
        self.catalog().load_table(table).await
    }

    /// What `error`, from any call on this connection, means to the caller.
    fn diagnose(&self, error: &iceberg::Error) -> Failure;
}

/// Why a call on a catalog failed.
pub(super) enum Failure {
    /// The catalog does not accept the token. A new one may do.
    Unauthenticated(String),
    /// The settings or permissions are wrong.
    Refused(String),
    /// The table's metadata cannot be parsed.
    Unreadable(String),
    Transient(String),
}

impl LakeCatalog {
    /// The catalog that `properties` describe. A SQL catalog keeps its tables under `name`.
    pub fn new(
        name: impl Into<String>,
        properties: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let properties = properties.into_iter().collect();
        LakeCatalog { name: name.into(), properties, connection: Mutex::default() }
    }

    async fn connect(&self, renew_token: bool) -> Result<Arc<dyn Connection>, Failure> {
        let mut connection = self.connection.lock().await;
        if let Some(connection) = connection.as_ref().filter(|_| !renew_token) {
            return Ok(connection.clone());
        }
        let mut properties = self.properties.clone();
        if renew_token && properties.get("credential").is_some() {
            properties = properties.iter().filter(|(key, _)| *key != "token").collect();
        }
        let uri = properties.get("uri");
        let inferred = uri.map(|uri| if uri.starts_with("http") { "rest" } else { "sql" });
        let kind = properties.get("type").or(inferred).unwrap_or("rest").to_lowercase();
        let uri = uri.ok_or_else(|| Failure::Refused("the property `uri` is not set".to_owned()));
        let opened: Arc<dyn Connection> = match kind.as_str() {
            #[cfg(feature = "rest-catalog")]
            "rest" => Arc::new(super::rest::Rest::open(&self.name, uri?, &properties).await?),
            #[cfg(feature = "sql-catalog")]
            "sql" | "jdbc" => Arc::new(super::sql::Sql::open(&self.name, uri?, &properties).await?),
            _ => {
                let built = [
                    cfg!(feature = "rest-catalog").then_some("rest"),
                    cfg!(feature = "sql-catalog").then_some("sql"),
                ];
                let valid = one_of(&kind, built.into_iter().flatten());
                return Err(Failure::Refused(format!("type '{kind}' is not supported; {valid}")));
            }
        };
        Ok(connection.insert(opened).clone())
    }

    async fn call<T, F>(&self, request: impl Fn(Arc<dyn Connection>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let attempt = |renew_token| {
            let request = &request;
            async move {
                let connection = self.connect(renew_token).await?;
                match request(connection.clone()).await {
                    Err(error) if !speaks_for_itself(&error) => Err(connection.diagnose(&error)),
                    outcome => Ok(outcome),
                }
            }
        };
        let attempts = async {
            match attempt(false).await {
                Err(Failure::Unauthenticated(_)) => attempt(true).await,
                outcome => outcome,
            }
        };
        let outcome = tokio::time::timeout(CALL_TIMEOUT, attempts).await;
        let silent = || Failure::Transient(format!("no answer in {} s", CALL_TIMEOUT.as_secs()));
        outcome.unwrap_or_else(|_| Err(silent())).map_err(|failure| wrap(self.explain(failure)))?
    }

    /// The underlying errors quote response bodies and URIs, so none is kept as a source.
    fn explain(&self, failure: Failure) -> Error {
        let message = |problem: &str, remedy: &str| {
            format!("catalog `{}`: {}; {remedy}", self.name, self.properties.redact(problem))
        };
        match failure {
            Failure::Unauthenticated(problem) => {
                Error::invalid(message(&problem, "check its `token` or `credential`"))
            }
            Failure::Refused(problem) => {
                Error::invalid(message(&problem, "check its properties and your permissions"))
            }
            Failure::Unreadable(problem) => {
                Error::unsupported(message(&problem, "try opening the table by its path"))
            }
            Failure::Transient(problem) => {
                Error::unavailable(message(&problem, "check its `uri`, or try again"))
            }
        }
    }
}

/// Whether `error` is about a missing name or comes from our own `FileIO`.
fn speaks_for_itself(error: &iceberg::Error) -> bool {
    matches!(error.kind(), ErrorKind::TableNotFound | ErrorKind::NamespaceNotFound)
        || causes(error).any(|cause| cause.is::<Error>() || cause.is::<object_store::Error>())
}

pub(super) fn causes(
    error: &dyn std::error::Error,
) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(error.source(), |cause| cause.source())
}

/// Carries `error` through an interface of the `iceberg` crate.
pub(super) fn wrap(error: Error) -> iceberg::Error {
    let retryable = error.is_retryable();
    iceberg::Error::new(ErrorKind::Unexpected, "").with_retryable(retryable).with_source(error)
}

pub(super) fn read_only<T>() -> Result<T> {
    Err(iceberg::Error::new(ErrorKind::FeatureUnsupported, "a LakeCatalog is read-only"))
}

impl fmt::Debug for LakeCatalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LakeCatalog").field("name", &self.name).finish_non_exhaustive()
    }
}

#[async_trait]
impl Catalog for LakeCatalog {
    async fn load_table(&self, table: &TableIdent) -> Result<Table> {
        self.call(|open| async move { open.load_table(table).await }).await
    }

    async fn table_exists(&self, table: &TableIdent) -> Result<bool> {
        self.call(|open| async move { open.catalog().table_exists(table).await }).await
    }

    async fn list_tables(&self, namespace: &NamespaceIdent) -> Result<Vec<TableIdent>> {
        self.call(|open| async move { open.catalog().list_tables(namespace).await }).await
    }

    async fn list_namespaces(
        &self,
        parent: Option<&NamespaceIdent>,
    ) -> Result<Vec<NamespaceIdent>> {
        self.call(|open| async move { open.catalog().list_namespaces(parent).await }).await
    }

    async fn get_namespace(&self, namespace: &NamespaceIdent) -> Result<Namespace> {
        self.call(|open| async move { open.catalog().get_namespace(namespace).await }).await
    }

    async fn namespace_exists(&self, namespace: &NamespaceIdent) -> Result<bool> {
        self.call(|open| async move { open.catalog().namespace_exists(namespace).await }).await
    }

    async fn create_namespace(
        &self,
        _: &NamespaceIdent,
        _: HashMap<String, String>,
    ) -> Result<Namespace> {
        read_only()
    }

    async fn update_namespace(&self, _: &NamespaceIdent, _: HashMap<String, String>) -> Result<()> {
        read_only()
    }

    async fn drop_namespace(&self, _: &NamespaceIdent) -> Result<()> {
        read_only()
    }

    async fn create_table(&self, _: &NamespaceIdent, _: TableCreation) -> Result<Table> {
        read_only()
    }

    async fn drop_table(&self, _: &TableIdent) -> Result<()> {
        read_only()
    }

    async fn purge_table(&self, _: &TableIdent) -> Result<()> {
        read_only()
    }

    async fn rename_table(&self, _: &TableIdent, _: &TableIdent) -> Result<()> {
        read_only()
    }

    async fn register_table(&self, _: &TableIdent, _: String) -> Result<Table> {
        read_only()
    }

    async fn update_table(&self, _: TableCommit) -> Result<Table> {
        read_only()
    }
}
