//! Runs a catalog's queries, whose parameters and columns are all text.

use std::collections::HashMap;

use tokio::sync::Mutex;

use crate::catalog::client::settings::Settings;
use crate::driver::{
    Address, DriverError, PostgresClient, PostgresServer, SqliteFile, bound_statement,
};
use crate::model::{Result, blocking};

/// The text values of a row that are not NULL, by column name in lower case.
pub(super) type TextRow = HashMap<String, String>;

pub(super) struct Database {
    settings: Settings,
    address: Address,
    /// The one connection to Postgres, between queries. A query that is dropped takes it along.
    idle: Mutex<Option<PostgresClient>>,
}

impl Database {
    pub fn new(settings: Settings) -> Result<Self> {
        let address = Address::parse(settings.required("uri")?, &settings.properties);
        let address =
            address.map_err(|problem| settings.refused(format!("`uri` is unusable: {problem}")))?;
        Ok(Database { settings, address, idle: Mutex::default() })
    }

    pub async fn select(&self, query: &str, parameters: &[&str]) -> Result<Vec<TextRow>> {
        let rows = match &self.address {
            Address::Sqlite(file) => {
                let (file, query) = (file.clone(), query.to_owned());
                let parameters: Vec<_> = parameters.iter().map(ToString::to_string).collect();
                blocking(move || Ok(select_in_sqlite(&file, &query, &parameters))).await?
            }
            Address::Postgres(server) => self.select_in_postgres(server, query, parameters).await,
        };
        rows.map_err(|error| {
            if error.is_lasting() {
                self.settings.refused(&error).caused_by(error)
            } else {
                self.settings.transient(&error).caused_by(error)
            }
        })
    }

    /// The values of a query of one column.
    pub async fn column(&self, query: &str, parameters: &[&str]) -> Result<Vec<String>> {
        Ok(self
            .select(query, parameters)
            .await?
            .into_iter()
            .flat_map(TextRow::into_values)
            .collect())
    }

    async fn select_in_postgres(
        &self,
        server: &PostgresServer,
        query: &str,
        parameters: &[&str],
    ) -> Result<Vec<TextRow>, DriverError> {
        let mut idle = self.idle.lock().await;
        let mut answered = None;
        // The server may have closed it meanwhile.
        if let Some(client) = idle.take() {
            answered = client.select(query, parameters).await.ok().zip(Some(client));
        }
        let (rows, client) = match answered {
            Some(answered) => answered,
            None => {
                let client = server.connect().await?;
                (client.select(query, parameters).await?, client)
            }
        };
        *idle = Some(client);
        let text_row = |row: &tokio_postgres::Row| {
            let names = row.columns().iter().map(|column| column.name());
            text_row(names, |at| row.try_get(at).ok())
        };
        Ok(rows.iter().map(text_row).collect())
    }
}

/// Opens the file for each query, so that one that was put in its place is seen.
fn select_in_sqlite(
    file: &SqliteFile,
    query: &str,
    parameters: &[String],
) -> Result<Vec<TextRow>, DriverError> {
    let connection = file.open_to_read()?;
    let mut statement = bound_statement(&connection, query, parameters)?;
    let rows = statement
        .raw_query()
        .mapped(|row| Ok(text_row(row.as_ref().column_names(), |at| row.get(at).ok())));
    Ok(rows.collect::<Result<_, _>>()?)
}

fn text_row<'a>(
    names: impl IntoIterator<Item = &'a str>,
    value: impl Fn(usize) -> Option<String>,
) -> TextRow {
    let text = |(at, name): (usize, &str)| Some((name.to_lowercase(), value(at)?));
    names.into_iter().enumerate().filter_map(text).collect()
}
