//! Runs a catalog's queries, whose parameters and columns are all text.

use std::collections::HashMap;

use parking_lot::Mutex;
use sqlx::postgres::{PgConnectOptions, PgConnection};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{Column, ColumnIndex, ConnectOptions, Connection, Decode, Row, Type};

use super::failure::{DatabaseKind, is_lasting};
use super::uri::Address;
use crate::catalog::client::settings::Settings;
use crate::model::{Error, Result};

/// The text values of a row that are not NULL, by column name in lower case.
pub(super) type TextRow = HashMap<String, String>;

pub(super) struct Database {
    settings: Settings,
    address: Address,
    /// The Postgres connection, between queries. A query that is dropped takes it along.
    idle: Mutex<Option<PgConnection>>,
}

impl Database {
    pub fn new(settings: Settings) -> Result<Self> {
        let address = Address::parse(settings.required("uri")?, &settings.properties);
        let address = address.map_err(|problem| settings.refused(problem))?;
        Ok(Database { settings, address, idle: Mutex::default() })
    }

    pub async fn select(&self, query: &str, parameters: &[&str]) -> Result<Vec<TextRow>> {
        let rows = match &self.address {
            Address::Sqlite(options) => select_in_sqlite(options, query, parameters).await,
            Address::Postgres(options) => self.select_in_postgres(options, query, parameters).await,
        };
        rows.map_err(|error| self.failed(error))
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
        options: &PgConnectOptions,
        query: &str,
        parameters: &[&str],
    ) -> sqlx::Result<Vec<TextRow>> {
        let idle = self.idle.lock().take();
        // The server may have closed it meanwhile.
        if let Some(idle) = idle
            && let Ok(rows) = self.select_on(idle, query, parameters).await
        {
            return Ok(rows);
        }
        self.select_on(options.connect().await?, query, parameters).await
    }

    async fn select_on(
        &self,
        mut connection: PgConnection,
        query: &str,
        parameters: &[&str],
    ) -> sqlx::Result<Vec<TextRow>> {
        let query = parameters.iter().fold(sqlx::query(query), |query, value| query.bind(*value));
        let rows = query.fetch_all(&mut connection).await?;
        *self.idle.lock() = Some(connection);
        Ok(rows.iter().map(text_row).collect())
    }

    fn failed(&self, error: sqlx::Error) -> Error {
        let kind = match self.address {
            Address::Postgres(_) => DatabaseKind::Postgres,
            Address::Sqlite(_) => DatabaseKind::Sqlite,
        };
        if is_lasting(kind, &error) {
            self.settings.refused(&error).caused_by(error)
        } else {
            self.settings.transient(&error).caused_by(error)
        }
    }
}

/// Opens the file for each query, so that one that was put in its place is seen.
async fn select_in_sqlite(
    options: &SqliteConnectOptions,
    query: &str,
    parameters: &[&str],
) -> sqlx::Result<Vec<TextRow>> {
    let mut connection = options.connect().await?;
    let query = parameters.iter().fold(sqlx::query(query), |query, value| query.bind(*value));
    let rows = query.fetch_all(&mut connection).await?.iter().map(text_row).collect();
    connection.close().await?;
    Ok(rows)
}

fn text_row<R: Row>(row: &R) -> TextRow
where
    usize: ColumnIndex<R>,
    String: Type<R::Database> + for<'r> Decode<'r, R::Database>,
{
    let text = |column: &<R::Database as sqlx::Database>::Column| {
        let value: Option<String> = row.try_get(column.ordinal()).ok()?;
        Some((column.name().to_lowercase(), value?))
    };
    row.columns().iter().filter_map(text).collect()
}
