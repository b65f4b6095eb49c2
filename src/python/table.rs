//! A table and its feed options, as Python names them.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use datafusion_iceberg_changes::{
    ChangesOptions, ExternalTable, LoadedTable, Result, Shape, TableLocation, TableSource,
};
use iceberg::TableIdent;
use pyo3::prelude::*;

use crate::errors::{from_python, invalid};
use crate::session::Session;

pub fn poll_interval(seconds: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|error| invalid(format!("poll_interval: {error}")))
}

#[derive(FromPyObject)]
pub enum Table {
    /// A path, a URL, or a name in a catalog.
    Named(String),
    /// `locate()` gives its metadata file, its stores' properties, and those of a catalog that vended them.
    External {
        catalog: String,
        parts: Vec<String>,
        name: String,
        locate: Py<PyAny>,
    },
    View {
        query: String,
        tables: BTreeMap<String, Table>,
    },
}

/// A table's current version, as a source and as itself; or a view, which only its bounds can pin.
pub type Frozen = (TableSource, Option<LoadedTable>);

impl Table {
    /// Poll its loads within `wait`: an external table calls Python on the thread that polls.
    pub fn source(self, session: &Session) -> Result<TableSource> {
        match self {
            Table::Named(name) => session.resolver.get()?.source(&name),
            Table::External { catalog, parts, name, locate } => {
                let unnamed = |error| invalid("the table has no namespace").caused_by(error);
                let ident = TableIdent::from_strs(parts).map_err(unnamed)?;
                Ok(TableSource::external(&catalog, ident, Locate(locate)).with_name(name))
            }
            Table::View { query, tables } => {
                let tables =
                    tables.into_iter().map(|(name, table)| Ok((name, table.source(session)?)));
                Ok(session.resolver.get()?.view(&query, vec![], tables.collect::<Result<_>>()?))
            }
        }
    }

    /// A source whose loads never call Python, so that any thread can make them.
    pub async fn source_for_any_thread(self, session: &Session) -> Result<TableSource> {
        match self {
            Table::Named(_) => self.source(session),
            Table::External { .. } => Ok(self.load(session).await?.into()),
            Table::View { query, tables } => {
                let mut sources = Vec::new();
                for (name, table) in tables {
                    sources.push((name, Box::pin(table.source_for_any_thread(session)).await?));
                }
                Ok(session.resolver.get()?.view(&query, vec![], sources))
            }
        }
    }

    pub async fn frozen(self, session: &Session) -> Result<Frozen> {
        match self {
            Table::View { .. } => Ok((self.source_for_any_thread(session).await?, None)),
            _ => self.load(session).await.map(|table| (table.clone().into(), Some(table))),
        }
    }

    /// Its current version, which any thread can read.
    pub async fn load(self, session: &Session) -> Result<LoadedTable> {
        self.source(session)?.load(&session.ctx.get()?.state()).await
    }
}

type Properties = BTreeMap<String, String>;

struct Locate(Py<PyAny>);

#[async_trait]
impl ExternalTable for Locate {
    async fn locate(&self) -> Result<TableLocation> {
        Python::attach(|py| {
            let found = self.0.bind(py).call0().and_then(|found| found.extract());
            let (file, properties, vendor): (String, Properties, Option<Properties>) =
                found.map_err(|exception| from_python(py, exception))?;
            let location = TableLocation::new(file, properties);
            Ok(match vendor {
                Some(catalog) => location.vended_by(catalog),
                None => location,
            })
        })
    }
}

/// Column names: a list, or one text as SQL takes it.
#[derive(FromPyObject)]
pub enum Names {
    Text(String),
    List(Vec<String>),
}

impl Names {
    pub fn split(self) -> Result<Vec<String>> {
        match self {
            Names::Text(text) => ChangesOptions::split_names(&text),
            Names::List(names) => Ok(names),
        }
    }
}

#[derive(FromPyObject)]
pub struct Options {
    events: bool,
    key: Option<Names>,
    updates: Option<bool>,
    net: bool,
    columns: Option<Names>,
    filter: Option<String>,
    deletes: String,
    dialect: String,
    steps: String,
    compactions: String,
}

impl Options {
    pub fn parse(self) -> Result<ChangesOptions> {
        let mut options = ChangesOptions::new()
            .with_shape(if self.events { Shape::Events } else { Shape::Rows })
            .with_net(self.net)
            .with_deletes(self.deletes.parse()?)
            .with_dialect(self.dialect.parse()?)
            .with_steps(self.steps.parse()?)
            .with_compactions(self.compactions.parse()?);
        options.key = self.key.map(Names::split).transpose()?;
        options.columns = self.columns.map(Names::split).transpose()?;
        options.updates = self.updates;
        options.filter = self.filter;
        Ok(options)
    }
}
