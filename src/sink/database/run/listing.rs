//! Finds the tables of a pattern, at first and again.

use super::spec::{PatternSpec, TableSpec};
use crate::catalog::{TablePattern, TableSource};
use crate::model::{Error, FIRST_RETRY_DELAY, Result, printable, retry_delays};
use crate::sink::database::pool::Database;

pub(super) struct Listing {
    spec: PatternSpec,
    is_asking: bool,
    has_answered: bool,
}

pub(super) struct Question {
    pattern: TablePattern,
    is_first: bool,
    retries: usize,
}

impl Listing {
    pub fn new(spec: PatternSpec) -> Self {
        Listing { spec, is_asking: false, has_answered: false }
    }

    pub fn has_answered(&self) -> bool {
        self.has_answered
    }

    /// `None` while the last question is still open.
    pub fn ask(&mut self, retries: usize) -> Option<Question> {
        let was_asking = std::mem::replace(&mut self.is_asking, true);
        (!was_asking).then(|| Question {
            pattern: self.spec.pattern.clone(),
            is_first: !self.has_answered,
            retries,
        })
    }

    /// The tables that there are now. Only a first listing can fail; after that, `None` keeps the last.
    pub fn answer(
        &mut self,
        tables: Result<Vec<TableSource>>,
        follows: bool,
    ) -> Result<Option<Vec<TableSource>>> {
        let is_first = !std::mem::replace(&mut self.has_answered, true);
        self.is_asking = false;
        match tables {
            Ok(tables) if tables.is_empty() && is_first && !follows => {
                return Err(no_match(&self.spec.pattern));
            }
            Ok(tables) if tables.is_empty() && is_first => {
                tracing::warn!("{}", no_match(&self.spec.pattern))
            }
            Ok(tables) => return Ok(Some(tables)),
            Err(error) if is_first => return Err(error),
            Err(error) => tracing::warn!("cannot look for new tables: {error}"),
        }
        Ok(None)
    }

    pub fn spec_of(&mut self, table: TableSource) -> Result<TableSpec> {
        (self.spec.spec_of)(table)
    }
}

pub(super) fn no_match(pattern: &TablePattern) -> Error {
    Error::invalid("the catalog has no such table; check the namespace").in_table(pattern.name())
}

/// At first, it also warns of the replicas whose tables left the catalog before the run.
pub(super) async fn list(
    Question { pattern, is_first, retries }: Question,
    database: &Database,
) -> Result<Vec<TableSource>> {
    // A follower asks again anyway.
    let mut delays = retry_delays(FIRST_RETRY_DELAY, if is_first { retries } else { 0 });
    let tables = loop {
        let error = match pattern.tables().await {
            Err(error) if error.is_retryable() => error,
            outcome => break outcome?,
        };
        let Some(delay) = delays.next().map(|delay| error.retry_delay(delay)) else {
            return Err(error);
        };
        tracing::warn!("retrying in {delay:.1?}: {error}");
        tokio::time::sleep(delay).await;
    };
    // Whatever is wrong with the database, the first transaction will say so.
    if is_first && let Ok((replicas, _)) = database.readable_replicas().await {
        let names: Vec<_> = tables.iter().filter_map(|table| table.full_name().ok()).collect();
        for replica in replicas {
            if pattern.covers(&replica.source) && !names.contains(&replica.source) {
                warn_of_leaving(&replica.source);
            }
        }
    }
    Ok(tables)
}

pub(super) fn warn_of_leaving(table: &str) {
    tracing::warn!("{} has left the catalog; its replica stays as it is", printable(table));
}
