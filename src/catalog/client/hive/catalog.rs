//! Looks tables up in a metastore. Methods and field ids are those of `hive_metastore.thrift`.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::runtime::SpawnedTask;
use iceberg::{NamespaceIdent, TableIdent};
use itertools::Itertools;
use parking_lot::Mutex;
use thrift::ApplicationErrorKind::UnknownMethod;
use url::Url;

use super::connection::Argument::{self, Struct, Text, Texts};
use super::connection::{Connection, Value};
use crate::catalog::client::metastore::{Parameters, is_iceberg, metadata_location};
use crate::catalog::client::settings::Settings;
use crate::catalog::locator::{Entry, Locator, catalog_backend};
use crate::model::{Error, Result};
use crate::storage::Backend;

const RESULT: i16 = 0;
const NO_SUCH_TABLE: i16 = 2;
const EXCEPTION_MESSAGE: i16 = 1;
/// Of `GetTableResult` and `GetTablesResult`.
const CONTENT: i16 = 1;
const TABLE_NAME: i16 = 1;
const TABLE_PARAMETERS: i16 = 9;

const DEFAULT_PORT: u16 = 9083;
const TABLES_PER_CALL: usize = 100;

pub(in crate::catalog) struct HiveCatalog {
    servers: Arc<Servers>,
    backend: Backend,
}

/// Metastores that serve the same catalog.
struct Servers {
    settings: Settings,
    addresses: Vec<String>,
    idle: Mutex<Option<Connection>>,
}

impl HiveCatalog {
    pub fn new(settings: Settings) -> Result<Self> {
        if settings.properties.flag("hive.kerberos-authentication") == Some(true) {
            return Err(Error::unsupported(settings.message(
                "Kerberos is not supported",
                "use the metastore's REST catalog, or name the table's metadata file",
            )));
        }
        let address = |uri: &str| {
            let url = Url::parse(uri.trim()).ok().filter(|url| url.scheme() == "thrift")?;
            Some(format!("{}:{}", url.host_str()?, url.port().unwrap_or(DEFAULT_PORT)))
        };
        let addresses = settings.required("uri")?.split(',').map(address).collect::<Option<_>>();
        let addresses =
            addresses.ok_or_else(|| settings.refused("`uri` is not like thrift://host:9083"))?;
        let backend = catalog_backend(&settings.properties);
        let servers = Arc::new(Servers { settings, addresses, idle: Mutex::default() });
        Ok(HiveCatalog { servers, backend })
    }

    async fn call(&self, method: &str, arguments: Vec<Argument>) -> Result<Option<Value>> {
        let (servers, method) = (self.servers.clone(), method.to_owned());
        let call = SpawnedTask::spawn_blocking(move || servers.call(&method, &arguments));
        let outcome = call.join_unwind().await;
        outcome
            .map_err(|error| Error::unavailable("the runtime is shutting down").caused_by(error))?
    }

    /// Calls `METHOD_req`, which Hive has since 2.3, or else `METHOD`, which it had until 4.0.0.
    /// The reply has the form of the latter.
    async fn request(&self, method: &str, arguments: Vec<Argument>) -> Result<Value> {
        let wrapped = vec![Struct(arguments.clone())];
        let Some(mut reply) = self.call(&format!("{method}_req"), wrapped).await? else {
            return self.call(method, arguments).await?.ok_or_else(|| self.unexpected());
        };
        if let Value::Struct(fields) = &mut reply
            && let Some(Value::Struct(mut result)) = fields.remove(&RESULT)
        {
            fields.extend(result.remove(&CONTENT).map(|content| (RESULT, content)));
        }
        Ok(reply)
    }

    async fn names(&self, method: &str, arguments: Vec<Argument>) -> Result<Vec<String>> {
        let reply = self.call(method, arguments).await?.ok_or_else(|| self.unexpected())?;
        let names = self.result(&reply)?.items().ok_or_else(|| self.unexpected())?;
        Ok(names.iter().filter_map(Value::text).collect())
    }

    fn result<'a>(&self, reply: &'a Value) -> Result<&'a Value> {
        if let Some(result) = reply.field(RESULT) {
            return Ok(result);
        }
        // A `MetaException` may be a lost database connection as well as a refusal.
        let message = (1..=3).find_map(|id| reply.field(id)?.field(EXCEPTION_MESSAGE)?.text());
        let message = message.ok_or_else(|| self.unexpected())?;
        Err(self.servers.settings.transient(format!("it answered: {message}")))
    }

    fn unexpected(&self) -> Error {
        self.servers.settings.refused("its answer is not that of a Hive metastore")
    }
}

impl Servers {
    /// `None` if the server has no such method.
    fn call(&self, method: &str, arguments: &[Argument]) -> Result<Option<Value>> {
        // The server may have closed the idle connection, so a new one to each address follows it.
        let idle = self.idle.lock().take();
        let fresh = self.addresses.iter().map(|address| self.connect(address));
        let mut last_error = None;
        for connection in idle.map(Ok).into_iter().chain(fresh) {
            let outcome = connection.and_then(|mut connection| {
                let reply = match connection.call(method, arguments) {
                    Err(thrift::Error::Application(error)) if error.kind == UnknownMethod => None,
                    reply => Some(reply?),
                };
                *self.idle.lock() = Some(connection);
                Ok(reply)
            });
            match outcome {
                Ok(reply) => return Ok(reply),
                Err(error) => last_error = Some(error),
            }
        }
        Err(last_error.map_or_else(|| Error::bug("no metastore"), |error| self.failed(error)))
    }

    fn connect(&self, address: &str) -> thrift::Result<Connection> {
        let mut connection = Connection::open(address)?;
        let mut ugi =
            self.settings.properties.get("ugi").into_iter().flat_map(|ugi| ugi.split(':'));
        if let Some(user) = ugi.next() {
            connection.call("set_ugi", &[Text(user.into()), Texts(ugi.map_into().collect())])?;
        }
        Ok(connection)
    }

    fn failed(&self, error: thrift::Error) -> Error {
        use thrift::TransportErrorKind::EndOfFile;
        const SECURED: &str = "a metastore that needs Kerberos or TLS is not supported";
        let failure = match &error {
            thrift::Error::Transport(error) if error.kind == EndOfFile => {
                self.settings.transient(format!("it closed the connection ({SECURED})"))
            }
            thrift::Error::Transport(error) => self.settings.transient(&error.message),
            thrift::Error::Application(error) => self.settings.transient(&error.message),
            _ => self.settings.refused(format!("its answer is not plain Thrift ({SECURED})")),
        };
        failure.caused_by(error)
    }
}

fn parameters(table: &Value) -> Parameters {
    let Some(Value::Map(entries)) = table.field(TABLE_PARAMETERS) else { return Parameters::new() };
    entries.iter().filter_map(|(key, value)| key.text().zip(value.text())).collect()
}

#[async_trait]
impl Locator for HiveCatalog {
    async fn locate(&self, table: &TableIdent, _: Option<&Entry>) -> Result<Option<Entry>> {
        let name = vec![Text(table.namespace().join(".")), Text(table.name().to_owned())];
        let reply = self.request("get_table", name).await?;
        if reply.field(NO_SUCH_TABLE).is_some() {
            return Ok(None);
        }
        let location = metadata_location(table, &parameters(self.result(&reply)?))?;
        Ok(Some(Entry::of_file(location, &self.backend)))
    }

    async fn tables(&self, namespace: &NamespaceIdent) -> Result<Vec<String>> {
        let database = Text(namespace.join("."));
        let all = self.names("get_all_tables", vec![database.clone()]).await?;
        let mut names = Vec::new();
        for some in all.chunks(TABLES_PER_CALL) {
            let arguments = vec![database.clone(), Texts(some.to_vec())];
            let reply = self.request("get_table_objects_by_name", arguments).await?;
            let tables = self.result(&reply)?.items().ok_or_else(|| self.unexpected())?;
            let ours = tables.iter().filter(|table| is_iceberg(&parameters(table)));
            names.extend(ours.filter_map(|table| table.field(TABLE_NAME)?.text()));
        }
        Ok(names)
    }

    async fn namespaces(&self, parent: Option<&NamespaceIdent>) -> Result<Vec<NamespaceIdent>> {
        if parent.is_some() {
            return Ok(Vec::new());
        }
        let databases = self.names("get_all_databases", Vec::new()).await?;
        Ok(databases.into_iter().map(NamespaceIdent::new).collect())
    }
}
