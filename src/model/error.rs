//! Errors, sorted by what the caller must do about them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;

use super::schema_change::SchemaChange;
use super::text::printable;

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a feed could not be produced. A feed is exact, or it ends in one of these.
///
/// DataFusion's APIs return it wrapped; [`Error::find`] gets it back.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The call is wrong: fix an argument, option or setting.
    #[error(transparent)]
    InvalidRequest(Detail),
    /// The table no longer holds the start of the window: rebuild the replica.
    #[error(transparent)]
    NeedsFullReload(Detail),
    /// The next step has a schema that the replica is not ready for: change the replica, and
    /// accept the schema. Every step before it has been delivered.
    #[error("{detail}")]
    #[non_exhaustive]
    SchemaChanged {
        /// The message.
        detail: Detail,
        /// The schema of the next step.
        schema_id: i32,
        /// How it differs from that of the step before.
        changes: Arc<[SchemaChange]>,
    },
    /// A store, catalog or destination failed in a way that may pass: retry.
    #[error(transparent)]
    Unavailable(Detail),
    /// A file of the table is missing, cut short or corrupt: repair the table.
    #[error(transparent)]
    Damaged(Detail),
    /// The table uses something that this crate cannot read.
    #[error(transparent)]
    Unsupported(Detail),
    /// The output or a sink failed, or refused the rows: repair the destination.
    #[error(transparent)]
    Destination(Detail),
    /// DataFusion failed, for instance on its memory limit or in a filter's arithmetic.
    #[error(transparent)]
    Engine(Arc<DataFusionError>),
}

/// What went wrong, and in which table.
#[derive(Clone, Debug)]
pub struct Detail {
    table: Option<String>,
    message: String,
    cause: Option<Arc<dyn std::error::Error + Send + Sync>>,
    remedy: Option<Remedy>,
    retry_after_seconds: Option<u16>,
}

/// A setting that a message recommends in plain words, so that the command can name its flag.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    GuessVersion,
    DefineCatalog,
    ChooseCatalog,
    Adopt,
    Reload,
}

impl Detail {
    /// The table's name, if the error concerns one.
    pub fn table(&self) -> Option<&str> {
        self.table.as_deref()
    }

    /// The problem and its remedy, without the table's name.
    pub fn message(&self) -> &str {
        &self.message
    }

    #[doc(hidden)]
    pub fn remedy(&self) -> Option<Remedy> {
        self.remedy
    }
}

impl From<String> for Detail {
    fn from(message: String) -> Self {
        Detail {
            table: None,
            message: printable(&message),
            cause: None,
            remedy: None,
            retry_after_seconds: None,
        }
    }
}

impl fmt::Display for Detail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.table {
            Some(table) => write!(f, "{table}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl std::error::Error for Detail {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.as_deref().map(|cause| cause as _)
    }
}

impl Error {
    /// The feed error inside `error`, however deeply DataFusion wrapped it.
    pub fn find(error: &DataFusionError) -> Option<&Error> {
        std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source())
            .find_map(|error| error.downcast_ref())
    }

    /// Whether the same call may succeed later.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Error::Unavailable(_))
    }

    /// How long the server asked to be left alone, by `Retry-After`.
    pub fn retry_after(&self) -> Option<Duration> {
        let Error::Unavailable(detail) = self else { return None };
        detail.retry_after_seconds.map(|seconds| Duration::from_secs(seconds.into()))
    }

    /// The wait before a retry: `backoff`, unless the server asked for more.
    pub(crate) fn retry_delay(&self, backoff: Duration) -> Duration {
        backoff.max(self.retry_after().unwrap_or_default())
    }

    /// Notes the wait that a server asked for, up to an hour.
    #[cfg_attr(not(feature = "lakes"), allow(dead_code))]
    pub(crate) fn with_retry_after(mut self, wait: Option<Duration>) -> Self {
        if let Some(detail) = self.detail_mut() {
            detail.retry_after_seconds =
                wait.map(|wait| wait.as_secs_f64().ceil().min(3600.0) as u16);
        }
        self
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Error::InvalidRequest(message.into().into())
    }

    pub(crate) fn needs_full_reload(cause: impl fmt::Display) -> Self {
        let message = format!(
            "needs full reload: {cause}; check the table and the id, \
             else reload from NULL with `net => true`"
        );
        Error::NeedsFullReload(message.into())
    }

    pub(crate) fn schema_changed(
        message: String,
        schema_id: i32,
        changes: &[SchemaChange],
    ) -> Self {
        Error::SchemaChanged { detail: message.into(), schema_id, changes: changes.into() }
    }

    pub(crate) fn destination(message: impl Into<String>) -> Self {
        Error::Destination(message.into().into())
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Error::Unavailable(message.into().into())
    }

    /// The file at `location` cannot be decoded.
    pub(crate) fn corrupt(location: &str, problem: impl fmt::Display) -> Self {
        let message = format!(
            "{location} is cut short or corrupt ({problem}); \
             restore the file, or choose a window that does not need it"
        );
        Error::Damaged(message.into())
    }

    pub(crate) fn unsupported(message: impl Into<String>) -> Self {
        Error::Unsupported(message.into().into())
    }

    /// An invariant of this crate does not hold.
    pub(crate) fn bug(message: impl Into<String>) -> Self {
        let message = format!("{} (in datafusion-iceberg-changes)", message.into());
        DataFusionError::Internal(message).into()
    }

    /// Names the table, unless the error already does.
    pub(crate) fn in_table(mut self, table: &str) -> Self {
        if let Some(detail) = self.detail_mut() {
            detail.table.get_or_insert_with(|| printable(table));
        }
        self
    }

    pub(crate) fn with_remedy(mut self, remedy: Remedy) -> Self {
        if let Some(detail) = self.detail_mut() {
            detail.remedy = Some(remedy);
        }
        self
    }

    /// Keeps `cause` as the error's source.
    pub fn caused_by(mut self, cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        if let Some(detail) = self.detail_mut() {
            detail.cause = Some(Arc::new(cause));
        }
        self
    }

    fn detail_mut(&mut self) -> Option<&mut Detail> {
        match self {
            Error::InvalidRequest(detail)
            | Error::NeedsFullReload(detail)
            | Error::SchemaChanged { detail, .. }
            | Error::Unavailable(detail)
            | Error::Destination(detail)
            | Error::Damaged(detail)
            | Error::Unsupported(detail) => Some(detail),
            Error::Engine(_) => None,
        }
    }
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        Error::find(&error).cloned().unwrap_or_else(|| Error::Engine(Arc::new(error)))
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        DataFusionError::from(error).into()
    }
}

impl From<Error> for object_store::Error {
    fn from(error: Error) -> Self {
        object_store::Error::Generic { store: "lake", source: Box::new(error) }
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        match error {
            Error::Engine(error) => Arc::try_unwrap(error).unwrap_or_else(DataFusionError::Shared),
            error => DataFusionError::External(Box::new(error)),
        }
    }
}
