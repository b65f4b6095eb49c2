//! The engine's errors as the exceptions of `iceberg_changes._errors`, and back.

use datafusion::error::DataFusionError;
use datafusion_iceberg_changes::{Error, Result, escape_controls};
use pyo3::prelude::*;

const MODULE: &str = "iceberg_changes._errors";

pub fn invalid(message: impl Into<String>) -> Error {
    Error::InvalidRequest(message.into().into())
}

/// `outcome`, for a function that Python calls.
pub fn raised<T>(py: Python<'_>, outcome: Result<T>) -> PyResult<T> {
    outcome.map_err(|error| to_python(py, error))
}

pub fn to_python(py: Python<'_>, error: Error) -> PyErr {
    let source = std::error::Error::source(&error);
    if let Some(original) = source.and_then(|cause| cause.downcast_ref::<PyErr>()) {
        return original.clone_ref(py);
    }
    exception(py, &error).map_or_else(|failure| failure, PyErr::from_value)
}

/// Carries an exception through the engine, which retries it if it is `Unavailable`.
pub fn from_python(py: Python<'_>, exception: PyErr) -> Error {
    let class = py.import(MODULE).and_then(|module| module.getattr("Unavailable"));
    let detail = exception.value(py).to_string().into();
    if class.is_ok_and(|class| exception.is_instance(py, &class)) {
        Error::Unavailable(detail).caused_by(exception)
    } else {
        Error::InvalidRequest(detail).caused_by(exception)
    }
}

fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let (module, message) = (py.import(MODULE)?, message_of(error));
    let class = match error {
        Error::SchemaChanged { schema_id, changes, .. } => {
            let changes = raised(py, to_json(serde_json::to_string(&**changes)))?;
            return module.call_method1("schema_changed", (message, schema_id, changes));
        }
        Error::InvalidRequest(_) => "InvalidRequest",
        Error::NeedsFullReload(_) => "NeedsFullReload",
        Error::Unavailable(_) => "Unavailable",
        Error::Damaged(_) => "Damaged",
        Error::Unsupported(_) => "Unsupported",
        Error::Destination(_) => "DestinationError",
        Error::Engine(error) if is_wrong_query(error) => "InvalidRequest",
        _ => "EngineError",
    };
    module.call_method1(class, (message,))
}

fn is_wrong_query(error: &DataFusionError) -> bool {
    use DataFusionError::{Plan, SQL, SchemaError};
    matches!(error.find_root(), Plan(_) | SQL(..) | SchemaError(..))
}

/// It has no NUL, which the C stream interface cannot carry.
pub fn message_of(error: &Error) -> String {
    let message = match error {
        Error::Engine(error) => match error.find_root() {
            DataFusionError::Plan(message) | DataFusionError::Execution(message) => message.clone(),
            DataFusionError::SQL(error, _) => error.to_string(),
            root => root.strip_backtrace(),
        },
        error => error.to_string(),
    };
    escape_controls(&message, &['\n']).into_owned()
}

/// The outcome of writing a value as JSON.
pub fn to_json(written: serde_json::Result<String>) -> Result<String> {
    written.map_err(|error| DataFusionError::External(error.into()).into())
}
