//! What was asked of a table, and of the run that it is part of.

use std::time::Duration;

use datafusion::prelude::SessionContext;
use futures::future::BoxFuture;

use crate::catalog::{TablePattern, TableSource};
use crate::model::{Bound, Compactions, Error, Result, default_retries};
use crate::sink::database::pool::{Database, IfMissing};
use crate::sink::database::position::Request;
use crate::sink::database::replica::{POSITIONS, TargetName};
use crate::sink::database::verify::{Verification, verify};
use crate::sink::delivery::CommitReport;

pub(super) struct TableSpec {
    pub source: TableSource,
    pub into: Option<String>,
    pub schema: Option<String>,
    /// Without the names of the source and the branch.
    pub request: Request,
    pub compactions: Compactions,
    pub to: Bound,
    pub retries: Option<usize>,
    pub may_adopt: bool,
    pub must_reload: bool,
    pub report: Box<dyn FnMut(&CommitReport) + Send>,
    pub report_idle: Box<dyn FnMut() + Send>,
}

pub(super) struct PatternSpec {
    pub pattern: TablePattern,
    pub spec_of: Box<dyn FnMut(TableSource) -> Result<TableSpec> + Send>,
}

/// It is given the names of the tables that failed together.
pub(super) type ReportFailure = Box<dyn FnMut(&[&str], &Error) + Send>;

pub(super) struct RunSpec {
    pub database: Database,
    pub patterns: Vec<PatternSpec>,
    pub poll_interval: Option<Duration>,
    pub is_atomic: bool,
    /// For the patterns, and for the tables that have none of their own.
    pub retries: Option<usize>,
    pub stop: Option<BoxFuture<'static, ()>>,
    pub report_failure: ReportFailure,
}

impl RunSpec {
    pub fn new(database: &Database) -> Self {
        RunSpec {
            database: database.clone(),
            patterns: Vec::new(),
            poll_interval: None,
            is_atomic: false,
            retries: None,
            stop: None,
            report_failure: Box::new(|_, error| tracing::warn!("{error}")),
        }
    }
}

impl TableSpec {
    pub fn new(source: TableSource) -> Self {
        TableSpec {
            source,
            into: None,
            schema: None,
            request: Request::default(),
            compactions: Compactions::default(),
            to: Bound::Open,
            retries: None,
            may_adopt: false,
            must_reload: false,
            report: Box::new(|_| {}),
            report_idle: Box::new(|| {}),
        }
    }

    pub fn target_name(&self) -> Result<TargetName> {
        let mut name = match &self.into {
            Some(into) => TargetName::parse(into)?,
            None if self.source.is_unnamed_view() => {
                return Err(Error::invalid("the replica of a query needs a name"));
            }
            None => TargetName { schema: None, table: self.source.short_name()? },
        };
        if name.table.to_lowercase().starts_with(POSITIONS) {
            return Err(Error::invalid(format!(
                "a replica's name cannot start with `{POSITIONS}`"
            )));
        }
        name.schema = name.schema.or(self.schema.clone());
        if name.schema.as_ref().is_some_and(String::is_empty) {
            return Err(Error::invalid("the name of the schema is empty"));
        }
        Ok(name)
    }

    pub fn full_request(&self) -> Result<Request> {
        let branch = match &self.to {
            Bound::Named(branch) => Some(branch.clone()),
            _ => None,
        };
        let source =
            if self.source.is_view() { "a query".to_owned() } else { self.source.full_name()? };
        Ok(Request { source, branch, ..self.request.clone() })
    }

    pub async fn verify(self, database: &Database, ctx: &SessionContext) -> Result<Verification> {
        let (table, name) = (self.source.name().to_owned(), self.target_name());
        let (source, request) = (self.source, self.request);
        let retries = self.retries.unwrap_or(default_retries(false));
        let comparing = async {
            let (name, _turn) = (name?, database.turn(ctx).await?);
            let mut connection = database.connect(IfMissing::Fail).await?;
            let target = connection.resolve(&name).await?;
            let found = verify(ctx, &mut *connection, &target, source, &request, retries).await;
            connection.release(found.is_ok()).await;
            found
        };
        comparing.await.map_err(|error| error.in_table(&table))
    }
}
