//! Looks tables up in a metastore. Methods and field ids are those of `hive_metastore.thrift`.

use std::io;

use async_trait::async_trait;
use iceberg::{NamespaceIdent, TableIdent};
use parking_lot::Mutex;
use url::Url;

use super::connection::Argument::{self, Numbers, Struct, Text, Texts};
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

/// Unless a request declares this capability, one such table among those it names fails it.
const INSERT_ONLY_TABLES: i32 = 2;

const DEFAULT_PORT: u16 = 9083;
const TABLES_PER_CALL: usize = 100;

pub(in crate::catalog) struct HiveCatalog {
    settings: Settings,
    /// Of metastores that serve the same catalog.
    addresses: Vec<String>,
    idle: Mutex<Option<Connection>>,
    backend: Backend,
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
        Ok(HiveCatalog { settings, addresses, idle: Mutex::default(), backend })
    }

    /// `None` if the server has no such method.
    async fn call(&self, method: &str, arguments: Vec<Argument>) -> Result<Option<Value>> {
        let call_on = async |mut connection: Connection| {
            let reply = connection.call(method, &arguments).await?;
            *self.idle.lock() = Some(connection);
            io::Result::Ok(reply)
        };
        // The server may have closed the idle connection, so a new one to each address follows it.
        let idle = self.idle.lock().take();
        let mut outcome = match idle {
            Some(connection) => call_on(connection).await,
            None => Err(io::ErrorKind::NotConnected.into()),
        };
        for address in &self.addresses {
            if outcome.is_err() {
                outcome = async { call_on(self.connect(address).await?).await }.await;
            }
        }
        outcome.map_err(|error| self.failed(error))
    }

    async fn connect(&self, address: &str) -> io::Result<Connection> {
        let mut connection = Connection::open(address).await?;
        if let Some(ugi) = self.settings.properties.get("ugi") {
            let mut names = ugi.split(':').map(str::to_owned);
            let arguments = [Text(names.next().unwrap_or_default()), Texts(names.collect())];
            connection.call("set_ugi", &arguments).await?;
        }
        Ok(connection)
    }

    /// Calls `METHOD_req`, which Hive has since 2.3, or else `METHOD`, which it had until 4.0.0.
    /// The reply has the form of the latter.
    async fn request(&self, method: &str, arguments: Vec<Argument>) -> Result<Value> {
        let capabilities = Struct(vec![Numbers(vec![INSERT_ONLY_TABLES])]);
        let wrapped = vec![Struct([arguments.clone(), vec![capabilities]].concat())];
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
        Err(self.settings.transient(format!("it answered: {message}")))
    }

    fn unexpected(&self) -> Error {
        self.settings.refused("its answer is not that of a Hive metastore")
    }

    fn failed(&self, error: io::Error) -> Error {
        const SECURED: &str = "a metastore that needs Kerberos or TLS is not supported";
        let failure = match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                self.settings.transient(format!("it closed the connection ({SECURED})"))
            }
            io::ErrorKind::InvalidData => {
                self.settings.refused(format!("its answer is not plain Thrift ({SECURED})"))
            }
            _ => self.settings.transient(&error),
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
