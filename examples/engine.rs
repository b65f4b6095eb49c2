//! A small SQL server whose two tenants share one table, and each see their own part of it.
//!
//! ```sh
//! cargo run --example engine 127.0.0.1:5454 &
//! printf 'sweden-token\nSELECT * FROM changes(orders, NULL)\n' | nc -N 127.0.0.1 5454
//! ```
//!
//! A connection's first line is a tenant's token, and each further line is a query. Without an
//! address, it sends itself one query as each tenant, and ends.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::util::pretty::pretty_format_batches;
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::prelude::{SQLOptions, SessionConfig, SessionContext, col, lit};
use datafusion_iceberg_changes::{
    Caches, ChangesExtension, Grant, TableAccess, TableRequest, TableSource, sql_with_options,
};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

const TIME_LIMIT: Duration = Duration::from_secs(30);

/// Who a session is for.
#[derive(Debug)]
struct Tenant {
    country: &'static str,
    columns: &'static [&'static str],
}

/// Gives the name `orders` to the session's tenant's part of the table, and knows no other name.
#[derive(Debug)]
struct Orders(TableSource);

#[async_trait]
impl TableAccess for Orders {
    async fn grant(&self, request: &TableRequest, session: &dyn Session) -> Result<Option<Grant>> {
        let tenant = session.config().get_extension::<Tenant>();
        let is_orders = request.name.to_string() == "datafusion.public.orders";
        Ok(tenant.filter(|_| is_orders).map(|tenant| {
            Grant::new(self.0.clone())
                .with_rows(col("country").eq(lit(tenant.country)))
                .with_columns(tenant.columns.iter().copied())
        }))
    }
}

/// What all sessions share.
pub struct Engine {
    tenants: HashMap<&'static str, Arc<Tenant>>,
    extension: ChangesExtension,
    runtime: Arc<RuntimeEnv>,
    caches: Arc<Caches>,
}

impl Engine {
    /// Serves `orders`, which has the columns `id`, `name`, `country` and `amount`.
    pub fn new(orders: TableSource) -> Result<Self> {
        let sweden = Tenant { country: "SE", columns: &["id", "name", "country"] };
        let norway = Tenant { country: "NO", columns: &["id", "amount"] };
        let pool = Arc::new(FairSpillPool::new(256 << 20));
        Ok(Self {
            tenants: [("sweden-token", sweden.into()), ("norway-token", norway.into())].into(),
            extension: ChangesExtension::new().with_access(Arc::new(Orders(orders))),
            runtime: RuntimeEnvBuilder::new().with_memory_pool(pool).build_arc()?,
            caches: Arc::default(),
        })
    }

    fn session(&self, token: &str) -> Option<SessionContext> {
        let config = SessionConfig::new()
            .with_extension(self.tenants.get(token)?.clone())
            .with_extension(self.caches.clone());
        let builder = SessionStateBuilder::new_with_default_features()
            .with_config(config)
            .with_runtime_env(self.runtime.clone());
        Some(self.extension.clone().install(builder).build().into())
    }

    /// Answers the connections to `listener`, each in a task of its own.
    pub async fn serve(self, listener: TcpListener) -> std::io::Result<()> {
        let engine = Arc::new(self);
        loop {
            let (connection, engine) = (listener.accept().await?.0, engine.clone());
            tokio::spawn(async move { engine.converse(connection).await });
        }
    }

    /// An empty line ends each answer.
    async fn converse(&self, connection: TcpStream) -> std::io::Result<()> {
        let (reader, mut writer) = connection.into_split();
        let mut lines = BufReader::new(reader).lines();
        let Some(ctx) = self.session(&lines.next_line().await?.unwrap_or_default()) else {
            return writer.write_all(b"error: unknown token\n\n").await;
        };
        while let Some(query) = lines.next_line().await? {
            let answer = match timeout(TIME_LIMIT, answer(&ctx, &query)).await {
                Ok(Ok(table)) => table,
                Ok(Err(error)) => format!("error: {}", error.strip_backtrace().replace('\n', " ")),
                Err(_) => "error: the query took too long".to_owned(),
            };
            writer.write_all(format!("{answer}\n\n").as_bytes()).await?;
        }
        Ok(())
    }
}

async fn answer(ctx: &SessionContext, query: &str) -> Result<String> {
    // DataFusion's own statements could read the table's files as Parquet, or lift the memory limit.
    let read_only =
        SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
    let batches = sql_with_options(ctx, query, read_only).await?.collect().await?;
    Ok(pretty_format_batches(&batches)?.to_string())
}

#[tokio::main]
async fn main() -> Result<()> {
    let table = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tables/copy_on_write/table");
    let engine = Engine::new(TableSource::path(table))?;
    if let Some(address) = std::env::args().nth(1) {
        return Ok(engine.serve(TcpListener::bind(address).await?).await?);
    }
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(engine.serve(listener));
    for token in ["sweden-token", "norway-token"] {
        let query = "SELECT * FROM changes(orders, 'seq:2') ORDER BY _change_ordinal, _change_type";
        let (mut connection, mut answer) = (TcpStream::connect(address).await?, String::new());
        connection.write_all(format!("{token}\n{query}\n").as_bytes()).await?;
        connection.shutdown().await?;
        connection.read_to_string(&mut answer).await?;
        print!("{token}\n{answer}");
    }
    Ok(())
}
