//! An open connection. It leaves nothing in its session, so that a pooler may share the server's.

use std::ops::Deref;
use std::time::Duration;

use datafusion::common::runtime::SpawnedTask;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, Row};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::driver::failure::DriverError;

/// How long a goodbye may take.
const PARTING: Duration = Duration::from_secs(1);

/// Dropping it closes the socket, and so rolls back.
pub(crate) struct PostgresClient {
    client: Client,
    tls: MakeRustlsConnect,
    socket: SpawnedTask<()>,
}

impl PostgresClient {
    pub(super) async fn connect(
        config: &Config,
        tls: MakeRustlsConnect,
    ) -> Result<Self, DriverError> {
        let (client, connection) = config.connect(tls.clone()).await?;
        let socket = SpawnedTask::spawn(async {
            // Whoever waits for an answer gets an error too.
            connection.await.ok();
        });
        Ok(PostgresClient { client, tls, socket })
    }

    /// Runs `query` in one round trip, with parameters that are all text.
    pub async fn select(&self, query: &str, parameters: &[&str]) -> Result<Vec<Row>, DriverError> {
        let typed: Vec<_> =
            parameters.iter().map(|text| (text as &(dyn ToSql + Sync), Type::TEXT)).collect();
        Ok(self.client.query_typed(query, &typed).await?)
    }

    /// Ends the running statement. The server does not notice a closed socket while it waits.
    pub fn cancel(&self) -> impl Future<Output = ()> + Send + use<> {
        let (token, tls) = (self.client.cancel_token(), self.tls.clone());
        async move { drop(tokio::time::timeout(PARTING, token.cancel_query(tls)).await) }
    }

    pub async fn close(self) {
        drop(self.client);
        tokio::time::timeout(PARTING, self.socket).await.ok();
    }
}

impl Deref for PostgresClient {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}
