//! A catalog's name and properties, and errors that name the one and hide the other's secrets.

use std::fmt::Display;
use std::time::Duration;

use crate::model::{Error, Result};
use crate::storage::Properties;

const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(in crate::catalog) struct Settings {
    pub name: String,
    pub properties: Properties,
}

impl Settings {
    #[cfg(any(feature = "rest-catalog", feature = "sql-catalog", feature = "hive-catalog"))]
    pub fn required(&self, key: &str) -> Result<&str> {
        self.properties
            .get(key)
            .ok_or_else(|| self.refused(format!("the property `{key}` is not set")))
    }

    /// The settings or permissions are wrong.
    pub fn refused(&self, problem: impl Display) -> Error {
        Error::invalid(self.message(problem, "check its properties and your permissions"))
    }

    /// The call may succeed later.
    pub fn transient(&self, problem: impl Display) -> Error {
        Error::unavailable(self.message(problem, "check its `uri`, or try again"))
    }

    /// Bounds a wait that no timeout for a stall does, as in a queue of callers who each fail slowly.
    pub async fn in_time<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        let outcome = tokio::time::timeout(PATIENCE, wait).await;
        outcome.map_err(|_| self.transient(format!("no answer in {} s", PATIENCE.as_secs())))
    }

    pub fn message(&self, problem: impl Display, remedy: &str) -> String {
        format!(
            "catalog `{}`: {}; {remedy}",
            self.name,
            self.properties.redact(&problem.to_string())
        )
    }
}
