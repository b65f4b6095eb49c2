//! Why a command did not finish: one plain message, and an exit code.

use std::any::Any;
use std::io;

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use datafusion_iceberg_changes::{Detail, Error, Remedy};

use crate::cli::logging::print_error;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Failure {
    Error(String),
    WrongFlags(String),
    NeedsFullReload(String),
    SchemaChanged(String),
    /// The reader of stdout has gone, as `head` does.
    ClosedPipe,
    /// `diff --exit-code` found a difference.
    Differs,
    /// An error of `diff --exit-code`, which must not pass for a difference.
    Fatal(String),
}

impl Failure {
    pub fn from_panic(panic: Box<dyn Any + Send>) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Failure::Error(format!("internal error ({text}); please report it"))
    }

    pub fn message(&self) -> &str {
        match self {
            Failure::Error(message)
            | Failure::Fatal(message)
            | Failure::WrongFlags(message)
            | Failure::NeedsFullReload(message)
            | Failure::SchemaChanged(message) => message,
            Failure::ClosedPipe => "stdout was closed",
            Failure::Differs => "they differ",
        }
    }

    /// Prints the message, and returns the exit code.
    pub fn report(self) -> u8 {
        let (code, message) = match self {
            Failure::ClosedPipe | Failure::Differs => return 1,
            Failure::Error(message) => (1, message),
            Failure::WrongFlags(message) => (2, message),
            Failure::NeedsFullReload(message) => (3, message),
            Failure::SchemaChanged(message) => (4, message),
            Failure::Fatal(message) => (128, message),
        };
        print_error(&message);
        code
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::NeedsFullReload(detail) => Failure::NeedsFullReload(with_flag(&detail)),
            Error::SchemaChanged { detail, .. } => Failure::SchemaChanged(detail.to_string()),
            Error::Destination(_) if is_closed_pipe(&error) => Failure::ClosedPipe,
            Error::InvalidRequest(detail) | Error::Destination(detail) => {
                Failure::Error(with_flag(&detail))
            }
            Error::Engine(error) => Failure::Error(plain_message(&error)),
            error => Failure::Error(error.to_string()),
        }
    }
}

/// The library's message, and the flag for the remedy that it recommends.
fn with_flag(detail: &Detail) -> String {
    let flag = match detail.remedy() {
        None => return detail.to_string(),
        Some(Remedy::GuessVersion) => "--guess-version",
        Some(Remedy::DefineCatalog) => "--catalog NAME --property uri=…",
        Some(Remedy::ChooseCatalog) => "--catalog NAME",
        Some(Remedy::Adopt) => "--adopt",
        Some(Remedy::Reload) => "--reload",
    };
    format!("{detail}\nFor that, run again with {flag}.")
}

fn is_closed_pipe(error: &Error) -> bool {
    let cause =
        std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

fn plain_message(error: &DataFusionError) -> String {
    match error.find_root() {
        DataFusionError::Plan(message) | DataFusionError::Execution(message) => message.clone(),
        DataFusionError::SQL(error, _) => error.to_string(),
        root => root.strip_backtrace(),
    }
}

impl From<DataFusionError> for Failure {
    fn from(error: DataFusionError) -> Self {
        Error::from(error).into()
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Failure::Error(error.to_string())
    }
}

impl From<ArrowError> for Failure {
    fn from(error: ArrowError) -> Self {
        Error::from(error).into()
    }
}
