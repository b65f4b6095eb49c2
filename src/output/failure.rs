//! A failed write, with its `io::Error` as the direct cause, whichever encoder met it.

use std::io;

use arrow::error::ArrowError;
use parquet::errors::ParquetError;

use crate::model::Error;

pub(crate) fn cannot_write(error: io::Error) -> Error {
    Error::destination(format!("cannot write the output: {error}")).caused_by(error)
}

pub(super) fn arrow_failed(error: ArrowError) -> Error {
    match error {
        ArrowError::IoError(_, error) => cannot_write(error),
        error => error.into(),
    }
}

pub(super) fn parquet_failed(error: ParquetError) -> Error {
    let error = match error {
        ParquetError::External(cause) => match cause.downcast::<io::Error>() {
            Ok(error) => return cannot_write(*error),
            Err(cause) => ParquetError::External(cause),
        },
        error => error,
    };
    Error::destination(format!("cannot write Parquet: {error}")).caused_by(error)
}
